"""An agent that is driven by messages, over the real tcp transport."""

import asyncio

import numpy as np
import pytest

from disagg_worker.kv_transfer.agent import HostMemory, LocalAgent
from disagg_worker.kv_transfer.remote_agent import AgentServer, RemoteAgent
from disagg_worker.kv_transfer.transport import open_transport
from disagg_worker.kv_transfer.transport.interface import LinkError, UnsafeBuffersError
from disagg_worker.utils.tasks import Background

WHOLE_POOL = np.array([[0, 8]])


class Follower:
    def __init__(self, pool, transport):
        self.pool, self.crashes = pool, []
        self.hears, self.given_up = True, asyncio.Event()
        soon = asyncio.get_running_loop().call_soon
        self.agent = RemoteAgent(
            lambda call: self.hears and soon(self.server.take, call), 0.05, self.given_up.set
        )
        self.server = AgentServer(
            LocalAgent(HostMemory(memoryview(pool)), transport),
            lambda reply: soon(self.agent.answered, reply),
            Background(self.crashes.append),
        )


@pytest.fixture
async def followers():
    transport = await open_transport("tcp", "127.0.0.1")
    both = Follower(bytearray(b"abcdefgh"), transport), Follower(bytearray(8), transport)
    yield both
    await transport.close()
    assert not any(follower.crashes for follower in both)


async def links_between(sender, receiver):
    out, into = sender.agent.new_link(), receiver.agent.new_link()
    handshake = await out.offer()
    await asyncio.gather(out.accept(), into.connect(handshake))
    return out, into


@pytest.mark.parametrize("packed", [False, True])
async def test_trials_and_spans_go_from_pool_to_pool(followers, packed):
    out, into = await links_between(*followers)
    assert (await asyncio.gather(out.send_trial(b"hi"), into.receive_trial(2)))[1] == b"hi"
    await asyncio.gather(
        out.send(np.array([[0, 2], [5, 3]]), packed=packed),
        into.receive(np.array([[6, 2], [1, 3]]), packed=packed),
    )
    assert followers[1].pool == b"\0fgh\0\0ab"
    await out.close()
    with pytest.raises(LinkError):
        await into.receive_trial(1)


async def test_nothing_lands_once_a_cancelled_receive_is_closed(followers):
    out, into = await links_between(*followers)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(into.receive(WHOLE_POOL, packed=False), 0.01)
    await asyncio.gather(into.close(), into.close())

    async def keep_sending():
        while True:
            await out.send(WHOLE_POOL, packed=False)

    with pytest.raises(LinkError):
        await keep_sending()
    assert followers[1].pool == bytes(8)


@pytest.mark.parametrize("turns", range(12))
async def test_a_connection_that_is_cancelled_at_any_moment_leaves_no_link(followers, turns):
    sender, receiver = followers
    out, into = sender.agent.new_link(), receiver.agent.new_link()
    handshake = await out.offer()
    calls = [asyncio.create_task(call) for call in (out.accept(), into.connect(handshake))]
    for _ in range(turns):
        await asyncio.sleep(0)
    for call in calls:
        call.cancel()
    await asyncio.gather(*calls, return_exceptions=True)
    await asyncio.gather(out.close(), into.close())
    while sender.agent._replies or receiver.agent._replies:
        await asyncio.sleep(0)
    assert not any(each.server._links for each in followers)


async def test_a_close_that_is_not_confirmed_never_frees_the_blocks(followers):
    _, into = await links_between(*followers)
    receiver = followers[1]
    receiver.hears = False
    closing = asyncio.create_task(into.close())
    await receiver.given_up.wait()
    assert not closing.done()
    receiver.agent.lose("gone")
    with pytest.raises(UnsafeBuffersError):
        await closing
    with pytest.raises(LinkError, match="gone"):
        await receiver.agent.new_link().offer()
