import random

from disagg_worker.core.request import Request, RequestSet


def test_it_stays_oldest_first_in_whatever_order_requests_come_and_go():
    requests, arrivals = [Request([1], number=number) for number in range(12)], RequestSet()
    for request in random.Random(0).choices(requests, k=200):
        expected = sorted({*arrivals} ^ {request}, key=requests.index)
        if request in arrivals:
            del arrivals[request]
        else:
            arrivals.add(request)
        assert list(arrivals) == expected
