"""A transport that takes every liberty that the interface gives it.

It reads and writes buffers late and in pieces, as a network card would, even while their process
is frozen. A call that failed or was cancelled goes on, and at the last instant of `close` it reads
what is left of a sender's buffers, or fills a receiver's with rubbish.
"""

import asyncio
from collections import deque

from disagg_worker.kv_transfer.transport.interface import LinkError
from tests.simulation.events import Fault, Path
from tests.simulation.loop import resolve


class Fabric:
    """What all transports of a run share."""

    def __init__(self, world):
        self.world = world
        self.handshakes = {}
        self.open_links = {}
        self.invited = 0

    def reset(self, process):
        for link in [link for link in self.open_links if link.process is process]:
            link.shut()
        for text in [
            text for text, it in self.handshakes.items() if it.transport.process is process
        ]:
            del self.handshakes[text]


class Transport:
    name = "simulated"

    def __init__(self, fabric, process, on_touch):
        """`on_touch(buffers, writing)` hears of each access, and says if it was to the pool."""
        self.fabric = fabric
        self.process = process
        self.on_touch = on_touch

    def new_handshake(self):
        self.fabric.invited += 1
        handshake = _Handshake(self, b"%d" % self.fabric.invited)
        self.fabric.handshakes[handshake.text] = handshake
        return handshake

    async def connect(self, handshake):
        await asyncio.sleep(self.fabric.world.random.random() * 0.002)
        inviter = self.fabric.handshakes.pop(handshake, None)
        if inviter is None:
            raise LinkError("nobody expects this connection")
        ours, theirs = _Link(self), _Link(inviter.transport)
        ours.peer, theirs.peer = theirs, ours
        inviter.link = theirs
        inviter.connected.set()
        return ours


class _Handshake:
    def __init__(self, transport, text):
        self.transport = transport
        self.text = text
        self.link = None
        self.connected = asyncio.Event()

    async def accepted(self):
        await self.connected.wait()
        link, self.link = self.link, None
        return link

    async def withdraw(self):
        self.transport.fabric.handshakes.pop(self.text, None)
        if self.link is not None:
            await self.link.close()


class _Link:
    def __init__(self, transport):
        self.process = transport.process
        self.peer = None
        self._transport = transport
        self._world = transport.fabric.world
        self._arrived = deque()
        self._broken = None
        self._black_hole = False
        # The call under way: the buffers that are left, its direction, and who waits for it.
        self._buffers = deque()
        self._writing = False
        self._done = None
        self._swapping = False
        self._waits_for_receiver = False
        transport.fabric.open_links[self] = None

    async def send(self, messages):
        self._waits_for_receiver = self._world.chance(0.5)
        await self._call(messages, writing=False)

    async def receive(self, messages):
        await self._call(messages, writing=True)

    async def close(self):
        if self in self._transport.fabric.open_links:
            await asyncio.sleep(self._pause_s())
            self._last_touch()
            self.shut()

    def shut(self):
        self._transport.fabric.open_links.pop(self, None)
        self._buffers.clear()
        self._break("the link is closed")
        # As with UCX, the peer may never hear of it.
        if self._world.chance(0.7):
            self._world.loop.after(self._pause_s(), self.peer._break, "the peer closed the link")

    async def _call(self, messages, writing):
        assert not self._buffers, "a link takes one call at a time, and none after a failed one"
        if self._broken and not self._arrived:
            raise LinkError(self._broken)
        self._buffers, self._writing = deque(messages), writing
        self._done = self._world.loop.create_future()
        self._keep_moving()
        self.peer._keep_moving()
        await self._done
        if self._buffers or (self._broken and not writing):
            raise LinkError(self._broken)

    def _keep_moving(self):
        if self._buffers and not self._swapping:
            self._swapping = True
            self._world.loop.after(self._pause_s(), self._move)

    def _move(self):
        self._swapping = False
        if not self._buffers or self._black_hole or not self.process.alive:
            return
        if self._world.strikes(Fault.BLACK_HOLE):
            self._black_hole = True
        elif self._world.strikes(Fault.CUT_LINK):
            self._arrived.clear()
            self._break("the link was cut")
            self.peer._break("the link was cut")
        elif self._writing and self._arrived:
            self._write(self._some(min(len(self._arrived), len(self._buffers))))
        elif self._broken:
            resolve(self._done)
        elif not self._writing and (self.peer._buffers or not self._waits_for_receiver):
            self._read(self._some(len(self._buffers)))

    def _some(self, most):
        return most if self._world.chance(0.6) else self._world.random.randint(1, most)

    def _read(self, count):
        buffers = [self._buffers.popleft() for _ in range(count)]
        in_pool = self._transport.on_touch(buffers, False)
        self.peer._arrived.extend(map(bytes, buffers))
        self.peer._keep_moving()
        self._go_on()
        return in_pool

    def _write(self, count):
        self._transport.on_touch(list(self._buffers)[:count], True)
        for _ in range(count):
            if len(self._arrived[0]) != len(self._buffers[0]):
                self._arrived.clear()
                self._break("a message has the wrong size")
                return
            self._buffers.popleft()[:] = self._arrived.popleft()
        self._go_on()

    def _go_on(self):
        if self._buffers:
            self._keep_moving()
        else:
            resolve(self._done)

    def _last_touch(self):
        if self._buffers and self._writing:
            if self._transport.on_touch(self._buffers, True):
                self._world.hit(Path.LATE_WRITE)
            for buffer in self._buffers:
                buffer[:] = b"?" * len(buffer)
        elif self._buffers and self._read(len(self._buffers)):
            self._world.hit(Path.LATE_READ)

    def _break(self, reason):
        self._broken = self._broken or reason
        if self._arrived:
            self._keep_moving()
        else:
            resolve(self._done)

    def _pause_s(self):
        if self._world.strikes(Fault.SLOW_LINK):
            return self._world.span_s(0.005, 1.0)
        return self._world.random.random() * 0.003
