import random

from disagg_worker.core.request import Request
from disagg_worker.core.roster import Roster


def test_it_stays_oldest_first_in_whatever_order_requests_come_and_go():
    requests, roster = [Request([1], number=number) for number in range(12)], Roster()
    for request in random.Random(0).choices(requests, k=200):
        expected = sorted({*roster} ^ {request}, key=requests.index)
        if request in roster:
            del roster[request]
        else:
            roster.add(request)
        assert list(roster) == expected
