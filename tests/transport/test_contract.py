"""What every transport promises, checked between real processes."""

import ipaddress
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from disagg_worker.kv_transfer.transport.interface import LinkError
from disagg_worker.kv_transfer.transport.rendezvous import MAX_UNAUTHENTICATED, Ticket
from tests.support.ports import listening
from tests.transport.peer import (
    BLOCK_BYTES,
    VARIANTS,
    CallCancelledError,
    Peer,
    assert_carries,
    open_link,
    storm,
    wait_until,
)

pytestmark = pytest.mark.timeout(120)

# More than the kernel's socket buffers hold.
LONG = [BLOCK_BYTES] * 128


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request):
    return VARIANTS[request.param]


@pytest.fixture(scope="module")
def pair(variant):
    with Peer(*variant, host="127.0.3.7") as sender, Peer(*variant) as receiver:
        yield sender, receiver
        assert (sender.exit(), receiver.exit()) == (0, 0)
        said = (sender.output() + receiver.output()).splitlines()
        assert [line for line in said if " over TCP (tcp/" not in line] == []


@pytest.fixture
def sender(pair):
    yield pair[0]
    pair[0].thaw()


@pytest.fixture
def receiver(pair):
    yield pair[1]
    pair[1].thaw()


@pytest.fixture
def link(sender, receiver):
    link = open_link(sender, receiver)
    yield link
    for peer, end in ((sender, "send"), (receiver, "receive")):
        peer.thaw()
        peer.do("forget", link=link, end=end)


def stop_midway(sender, receiver, link, frozen):
    """Starts a long transfer, and returns its two calls once `frozen` is frozen part-way."""
    sending = sender.start("send", link=link, sizes=LONG)
    receiving = receiver.start("receive", link=link, sizes=LONG, freeze_midway=True)
    receiver.wait_until_frozen()
    if frozen is sender:
        sender.freeze()
        receiver.thaw()
    return sending, receiving


def test_one_link_carries_call_after_call_of_any_shape(sender, receiver, link):
    shapes = [[1], [], [0, 5, 0], [1024] * 1500, [BLOCK_BYTES] * 30, [3, 20_000_001, 8191, 8193]]
    for seed, sizes in enumerate(shapes):
        assert_carries(sender, receiver, link, sizes, seed)


def test_a_receive_may_be_posted_before_its_send(sender, receiver, link):
    receiving = receiver.start("receive", link=link, sizes=[BLOCK_BYTES])
    receiver.do("usage")
    assert sender.do("send", link=link, sizes=[BLOCK_BYTES]) == receiver.finish(receiving)


def test_a_hundred_links_at_once_keep_their_messages_apart(sender, receiver):
    links = [open_link(sender, receiver) for _ in range(100)]
    sizes = [50_000, 1024]
    sending = [sender.start("send", link=x, sizes=sizes, seed=i) for i, x in enumerate(links)]
    receiving = [receiver.start("receive", link=x, sizes=sizes) for x in reversed(links)]
    sent = [sender.finish(call) for call in sending]
    assert [receiver.finish(call) for call in reversed(receiving)] == sent
    assert len(set(sent)) == len(links)
    for link in links:
        sender.do("forget", link=link, end="send")
        receiver.do("forget", link=link, end="receive")


@pytest.mark.parametrize("expected", [[100, 199], [100, 201], [200, 100], [300], [100, 200, 1]])
def test_a_size_mismatch_is_a_link_error(sender, receiver, link, expected):
    sender.start("send", link=link, sizes=[100, 200])
    with pytest.raises(LinkError, match="sizes differ: the peer sends 300 bytes in 2 messages"):
        receiver.do("receive", link=link, sizes=expected)


def test_a_sender_frozen_mid_transfer_never_writes_into_reused_blocks(sender, receiver, link):
    bystander = open_link(sender, receiver)
    sending, receiving = stop_midway(sender, receiver, link, frozen=sender)
    receiver.do("cancel", call=receiving)
    with pytest.raises(CallCancelledError):
        receiver.finish(receiving)
    receiver.do("close_and_paint", link=link, end="receive")
    sender.thaw()
    with pytest.raises(LinkError):
        sender.finish(sending)
    assert_carries(sender, receiver, bystander)
    assert receiver.do("paint_is_whole", link=link, end="receive")


def test_a_receiver_frozen_mid_transfer_never_accepts_reused_blocks(sender, receiver, link):
    bystander = open_link(sender, receiver)
    sending, receiving = stop_midway(sender, receiver, link, frozen=receiver)
    sender.do("close_and_paint", link=link, end="send")
    with pytest.raises(LinkError, match="closed"):
        sender.finish(sending)
    receiver.thaw()
    with pytest.raises(LinkError):
        receiver.finish(receiving)
    assert_carries(sender, receiver, bystander)
    assert sender.do("paint_is_whole", link=link, end="send")


@pytest.mark.parametrize("frozen_end", ["send", "receive"])
def test_a_closed_link_to_a_frozen_peer_holds_up_no_new_one(sender, receiver, link, frozen_end):
    frozen = sender if frozen_end == "send" else receiver
    sending, receiving = stop_midway(sender, receiver, link, frozen)
    survivor, end, call, frozen_call = (
        (receiver, "receive", receiving, sending)
        if frozen is sender
        else (sender, "send", sending, receiving)
    )
    survivor.do("cancel", call=call)
    with pytest.raises(CallCancelledError):
        survivor.finish(call)
    survivor.do("forget", link=link, end=end)

    # Where a library has to destroy the old link, a new one waits for that.
    assert_carries(survivor, survivor, open_link(survivor, survivor))
    frozen.thaw()
    with pytest.raises(LinkError):
        frozen.finish(frozen_call)


@pytest.mark.parametrize("killed", ["sender", "receiver"])
def test_a_peer_killed_mid_transfer_fails_its_own_links_and_no_others(
    variant, sender, receiver, link, killed
):
    with Peer(*variant) as victim:
        ends = (victim, receiver) if killed == "sender" else (sender, victim)
        busy, unused = open_link(*ends), open_link(*ends)
        sending, receiving = stop_midway(*ends, busy, frozen=victim)
        victim.kill()
    survivor, end, call = (
        (receiver, "receive", receiving) if killed == "sender" else (sender, "send", sending)
    )
    with pytest.raises(LinkError):
        survivor.finish(call)
    with pytest.raises(LinkError):
        survivor.do(end, link=unused, sizes=LONG)
    for broken in (busy, unused):
        survivor.do("forget", link=broken, end=end)
    assert_carries(sender, receiver, link)


def test_closing_a_link_leaves_a_transfer_in_flight_on_another_alone(sender, receiver, link):
    doomed = open_link(sender, receiver)
    sender.start("send", link=doomed, sizes=[BLOCK_BYTES] * 4, seed=9)
    sending, receiving = stop_midway(sender, receiver, link, frozen=receiver)
    sender.do("forget", link=doomed, end="send")
    receiver.start("forget", link=doomed, end="receive")
    receiver.thaw()
    assert receiver.finish(receiving) == sender.finish(sending)


def test_the_messages_of_a_closed_link_never_reach_a_new_one(sender, receiver, link):
    sender.start("send", link=link, sizes=[BLOCK_BYTES, 1024], seed=9)
    sender.do("close", link=link, end="send")
    receiver.do("close", link=link, end="receive")
    assert_carries(sender, receiver, open_link(sender, receiver))


def test_a_closed_link_may_be_closed_again_and_refuses_calls(sender, receiver, link):
    for peer, end in ((sender, "send"), (receiver, "receive")):
        peer.do("close", link=link, end=end)
        peer.do("close", link=link, end=end)
        with pytest.raises(LinkError, match="the link is closed"):
            peer.do(end, link=link, sizes=[1])


@pytest.mark.parametrize(("to_itself", "rounds"), [(False, 30), (True, 8)])
def test_a_storm_of_cancelled_links_leaks_nothing(sender, receiver, to_itself, rounds):
    peers = (sender, sender if to_itself else receiver)
    before = [peer.do("usage") for peer in peers]
    assert 0 < storm(*peers, rounds, seed=rounds) < 10 * rounds
    for peer, usage in zip(peers, before, strict=True):
        assert_returns_to(peer, usage)


def assert_returns_to(peer, usage):
    counts = ("fds", "tasks", "segments")
    wait_until(lambda: all(peer.do("usage")[count] <= usage[count] for count in counts))
    assert peer.do("usage")["rss_bytes"] < usage["rss_bytes"] + (48 << 20)


def test_connecting_to_a_frozen_peer_can_be_cancelled_and_leaks_nothing(sender, receiver):
    before = sender.do("usage"), receiver.do("usage")
    link = sender.do("new_handshake")
    sender.freeze()
    connecting = receiver.start("connect", link=link)
    wait_until(lambda: receiver.do("usage")["fds"] > before[1]["fds"])
    receiver.do("cancel", call=connecting)
    with pytest.raises(CallCancelledError):
        receiver.finish(connecting)
    sender.thaw()
    sender.do("withdraw", link=link)
    assert_returns_to(sender, before[0])
    assert_returns_to(receiver, before[1])


def test_withdrawing_closes_a_link_that_was_never_accepted(sender, receiver):
    link = sender.do("new_handshake")
    receiver.do("connect", link=link)
    sender.do("withdraw", link=link)
    with pytest.raises(LinkError):
        receiver.do("receive", link=link, sizes=[1])
    receiver.do("forget", link=link, end="receive")


def test_a_used_withdrawn_or_wrong_handshake_admits_no_one(sender, receiver):
    used, withdrawn = sender.do("new_handshake"), sender.do("new_handshake")
    receiver.do("connect", link=used)
    sender.do("withdraw", link=withdrawn)
    wrong = Ticket.decode(used.encode())._replace(secret=bytes(16)).encode().decode()
    for text in (used, withdrawn, wrong):
        with pytest.raises(LinkError, match="refused the handshake"):
            receiver.do("connect", link=text)
    sender.do("accept", link=used)
    assert_carries(sender, receiver, used)


def test_garbage_and_silent_strangers_keep_no_one_out(sender, receiver):
    before = sender.do("usage")
    link = sender.do("new_handshake")
    ticket = Ticket.decode(link.encode())
    with ExitStack() as stack:
        strangers = [
            stack.enter_context(socket.create_connection((ticket.host, ticket.port)))
            for _ in range(MAX_UNAUTHENTICATED + 10)
        ]
        assert strangers[0].recv(1) == b""
        strangers[-1].sendall(b"GET / HTTP/1.1\r\n")
        assert strangers[-1].recv(1) == b""
        receiver.do("connect", link=link)
        sender.do("accept", link=link)
        assert_carries(sender, receiver, link)
    sender.do("forget", link=link, end="send")
    assert_returns_to(sender, before)


def test_neither_an_idle_link_nor_a_wait_for_a_frozen_peer_spins(sender, receiver, link):
    assert_carries(sender, receiver, open_link(sender, receiver))
    for frozen, waiting in ((receiver, sender), (sender, receiver)):
        sending, receiving = stop_midway(sender, receiver, link, frozen)
        wait_until(lambda waiting=waiting: busy_share(waiting) < 0.05)
        frozen.thaw()
        assert receiver.finish(receiving) == sender.finish(sending)


def busy_share(peer, window_s=0.25):
    before_s = sum(peer.process.cpu_times()[:2])
    time.sleep(window_s)
    return (sum(peer.process.cpu_times()[:2]) - before_s) / window_s


def test_nothing_listens_beyond_loopback(sender, receiver, link):
    assert_carries(sender, receiver, link)
    hosts = {address.ip for address in listening(sender.process)}
    assert "127.0.3.7" in hosts
    assert all(ipaddress.ip_address(host).is_loopback for host in hosts)


def test_a_process_exits_cleanly_and_in_silence_while_its_peer_is_frozen(variant, receiver):
    with Peer(*variant) as leaver:
        link = open_link(leaver, receiver)
        leaver.do("new_handshake")
        _, receiving = stop_midway(leaver, receiver, link, frozen=receiver)
        assert leaver.exit() == 0
        assert leaver.output() == ""
    receiver.thaw()
    with pytest.raises(LinkError):
        receiver.finish(receiving)


def test_running_out_of_fds_is_a_link_error_and_passes(sender, receiver, link):
    # Until its first transfer, a link may still need an fd for UCX's own connection.
    assert_carries(sender, receiver, link)
    limits = receiver.process.rlimit(psutil.RLIMIT_NOFILE)
    taken = {int(fd.name) for fd in Path(f"/proc/{receiver.process.pid}/fd").iterdir()}
    free = [fd for fd in range(max(taken) + 200) if fd not in taken]
    for spare in range(100):
        receiver.process.rlimit(psutil.RLIMIT_NOFILE, (free[spare], limits[1]))
        handshake = sender.do("new_handshake")
        try:
            receiver.do("connect", link=handshake)
            break
        except LinkError:
            continue
        finally:
            sender.do("withdraw", link=handshake)
            receiver.process.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert 0 < spare < 99
    wait_until(lambda: not receiver.do("is_setting_up"))
    assert_carries(sender, receiver, link)


@pytest.mark.parametrize("name", ["ucx", "nixl"])
def test_the_watchdog_is_told_of_each_end_of_a_link_made_and_destroyed(name):
    with Peer(*VARIANTS[name]) as peer:
        link = open_link(peer, peer)
        assert peer.do("setups_ended") == 2
        for end in ("send", "receive"):
            peer.do("forget", link=link, end=end)
        wait_until(lambda: peer.do("setups_ended") == 4)


def test_ucx_that_had_no_fd_for_a_connection_says_that_it_is_broken():
    with Peer(*VARIANTS["ucx-over-tcp"]) as sender, Peer(*VARIANTS["ucx-over-tcp"]) as receiver:
        receiver.do("new_handshake")
        rendezvous = listening(receiver.process)
        link = open_link(sender, receiver)
        assert_carries(sender, receiver, link)
        (address,) = listening(receiver.process) - rendezvous

        limits = receiver.process.rlimit(psutil.RLIMIT_NOFILE)
        receiver.process.rlimit(psutil.RLIMIT_NOFILE, (0, limits[1]))
        with socket.socket() as caller:
            caller.connect_ex(address)
            wait_until(lambda: address not in listening(receiver.process))
        receiver.process.rlimit(psutil.RLIMIT_NOFILE, limits)
        receiver.do("forget", link=link, end="receive")
        wait_until(lambda: not receiver.do("is_setting_up"))

        for _ in range(2):
            with pytest.raises(LinkError, match="once ran out of open files"):
                open_link(sender, receiver)
            assert receiver.do("is_setting_up")
