"""NIXL is never given TCP, on which a peer that leaves would end the process."""

import pytest

from disagg_worker.kv_transfer.transport.nixl_library import without_tcp
from tests.transport.peer import Peer, assert_carries, open_link


@pytest.mark.parametrize(
    ("given", "kept"),
    [("^posix", "^posix,tcp"), ("^tcp", "^tcp"), ("all", "^tcp"), ("rc,tcp,sm", "rc,sm")],
)
def test_tcp_is_taken_out_of_ucx_tls(given, kept):
    assert without_tcp(given) == kept


@pytest.mark.parametrize(("theirs", "warnings"), [("sysv,tcp", 0), ("posix,tcp", 1)])
def test_peers_that_share_only_tcp_still_hand_off_and_say_so_once(theirs, warnings):
    with Peer("nixl", {"UCX_TLS": theirs}) as sender, Peer("nixl", {"UCX_TLS": "sysv,tcp"}) as ours:
        for _ in range(2):
            assert_carries(sender, ours, open_link(sender, ours))
        assert ours.output().count("neither shared memory nor RDMA") == warnings
