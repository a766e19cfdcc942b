"""How many messages a link keeps in flight: several, and no more than its limit."""

import pytest

from disagg_worker.kv_transfer.transport.tcp import BATCH_BYTES, HEADER
from tests.transport.peer import VARIANTS, Peer, assert_carries, open_link, wait_until


@pytest.mark.parametrize("variant", ["ucx", "ucx-over-tcp"])
def test_both_ends_of_a_ucx_link_post_16_mib_or_64_messages_ahead(variant):
    with Peer(*VARIANTS[variant]) as sender, Peer(*VARIANTS[variant]) as receiver:
        link = open_link(sender, receiver)
        assert_carries(sender, receiver, link)
        for sizes, limit in (([10 * BATCH_BYTES], 4), ([1000] * 320, 64)):
            sender.do("watch_in_flight", link=link, end="send")
            receiver.do("watch_in_flight", link=link, end="receive")

            def most(peer, link=link):
                return peer.do("most_in_flight", link=link)

            sending = sender.start("send", link=link, sizes=sizes)
            wait_until(lambda limit=limit: most(sender) >= limit)
            sender.freeze()
            receiving = receiver.start("receive", link=link, sizes=sizes)
            wait_until(lambda limit=limit: most(receiver) >= limit)
            sender.thaw()
            assert receiver.finish(receiving) == sender.finish(sending)
            assert (most(sender), most(receiver)) == (limit, limit)


def test_a_nixl_link_fills_and_reads_three_batches_at_once():
    sizes = [10 * BATCH_BYTES + 5]
    with Peer(*VARIANTS["nixl"]) as sender, Peer(*VARIANTS["nixl"]) as receiver:
        link = open_link(sender, receiver)
        receiver.do("watch_in_flight", link=link, end="receive")
        sending = sender.start("send", link=link, sizes=sizes)
        wait_until(lambda: receiver.do("unread", link=link) == HEADER.size + 3)
        assert receiver.do("receive", link=link, sizes=sizes) == sender.finish(sending)
        assert receiver.do("most_in_flight", link=link) == 3


def test_nixl_ends_that_differ_in_their_slots_use_the_fewer():
    sizes = [4 * BATCH_BYTES + 5]
    with Peer(*VARIANTS["nixl"]) as three, Peer("nixl", {}) as one:
        for sender, receiver in ((three, one), (one, three)):
            link = open_link(sender, receiver)
            sending = sender.start("send", link=link, sizes=sizes)
            assert receiver.do("receive", link=link, sizes=sizes) == sender.finish(sending)
