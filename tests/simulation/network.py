"""Streams that behave as gRPC's do: ordered, delayed, and ended by a reset or by keepalive."""

import asyncio
from collections import deque

from disagg_api import rpc
from disagg_api.streams import StreamEndedError
from tests.simulation.events import Fault, Path
from tests.simulation.loop import resolve
from tests.simulation.world import Check

KEEPALIVE_S = (rpc.PING_TIMEOUT_MS / 1000, (rpc.PING_TIMEOUT_MS + rpc.PING_INTERVAL_MS) / 1000)


class Network:
    def __init__(self, world, tamper):
        """`tamper(end, message)` gives the messages that travel in place of the one written."""
        self.world = world
        self.tamper = tamper
        # By address: something with a `process` and a `service`.
        self.listeners = {}
        # Those of which an end is still open.
        self.streams = {}
        self.unclosed_calls = {}
        self._opened = 0

    def open(self, caller, method, address):
        self._opened += 1
        stream = _Stream(self, f"{method}#{self._opened}", method, caller)
        self.streams[stream] = self.unclosed_calls[stream.client] = None
        stream.client.send(stream.accept, address)
        return stream.client

    def fell_silent(self, process):
        """Keepalive ends the process's streams, unless it answers again in time."""
        for stream in self.streams:
            if process in (stream.client.process, stream.server.process):
                stream.ping(process)

    def reset(self, process):
        """What the kernel does for a process that has exited."""
        for stream in list(self.streams):
            for end in (stream.client, stream.server):
                if end.process is process:
                    end.hang_up("connection reset")


class Dialer:
    def __init__(self, network, process):
        self._network = network
        self._process = process

    def session(self, address):
        return self._network.open(self._process, "session", address)

    def prefill(self, address):
        return self._network.open(self._process, "prefill", address)


class _Stream:
    def __init__(self, network, name, method, caller):
        self.network = network
        self.name = name
        self.method = method
        self.client = _End(self, caller)
        self.server = _End(self, None)
        self.client.peer, self.server.peer = self.server, self.client

    def accept(self, address):
        listener = self.network.listeners.get(address)
        if listener is None or self.server.ended:
            self.server.hang_up("connection refused")
            return
        process = self.server.process = listener.process
        self.server.handler = process.start(getattr(listener.service, self.method)(self.server))
        self.server.handler.add_done_callback(self._handled)
        if process.frozen:
            self.ping(process)

    def cut(self):
        for end in (self.client, self.server):
            self.network.world.loop.after(end.latency_s(), end.end, "connection reset")

    def ping(self, process):
        world = self.network.world
        world.loop.after(world.random.uniform(*KEEPALIVE_S), self._ping_timed_out, process)

    def _ping_timed_out(self, process):
        if process.frozen and not (self.client.ended and self.server.ended):
            self.network.world.hit(Path.KEEPALIVE, self.name)
            self.client.end("ping timeout")
            self.server.end("ping timeout")

    def _handled(self, handler):
        self.server.hang_up("the peer closed the stream")
        if not handler.cancelled() and handler.exception():
            detail = f"the handler of {self.name} raised"
            self.network.world.violate(Check.BYSTANDERS_UNHARMED, detail, handler.exception())


class _End:
    def __init__(self, stream, process):
        self.stream = stream
        self.process = process
        self.peer = None
        self.handler = None
        self.ended = None
        self.first_written = None
        # A message that waits to be overtaken.
        self.held_back = None
        self._world = stream.network.world
        self._inbox = deque()
        self._reader = None
        self._in_flight = deque()

    async def read(self):
        while not self._inbox:
            if self.ended:
                raise StreamEndedError(self.ended)
            self._reader = self._world.loop.create_future()
            await self._ending_if_cancelled(self._reader)
        return self._inbox.popleft()

    async def write(self, message):
        if self.ended:
            raise StreamEndedError(self.ended)
        if self.first_written is None:
            self.first_written = message
        for travelling in self.stream.network.tamper(self, message):
            self.send(self.peer._deliver, travelling)
        if self._world.chance(0.25):
            await self._ending_if_cancelled(asyncio.sleep(self.latency_s()))

    def close(self):
        self.stream.network.unclosed_calls.pop(self, None)
        self._inbox.clear()
        self.hang_up("the stream was closed")

    def hang_up(self, reason):
        if not self.ended:
            self.end(reason)
            self.send(self.peer.end, reason)

    def end(self, reason):
        if self.ended:
            return
        self.ended = reason
        self._world.note(f"{self} ends: {reason}")
        # A handler is cancelled, or else its next read fails.
        if self.handler is not None and self._world.chance(0.8):
            self.handler.cancel()
        resolve(self._reader)
        if self.peer.ended:
            del self.stream.network.streams[self.stream]

    def send(self, arrive, what):
        """Each timer delivers the oldest message, so a late one holds up all that follow it."""
        now = self._world.loop.now
        when = max(now + self.latency_s(), self._in_flight[-1][0] if self._in_flight else now)
        self._in_flight.append((when, arrive, what))
        self._world.loop.after(when - now, self._arrive)

    def latency_s(self):
        if self._world.strikes(Fault.DELAY, self):
            return self._world.span_s(0.005, 2.5)
        return self._world.random.random() * 0.002

    def _arrive(self):
        _, arrive, what = self._in_flight.popleft()
        arrive(what)

    def _deliver(self, message):
        if not self.ended:
            if self._world.trace:
                self._world.note(f"{self} gets {' '.join(str(message).split())}")
            self._inbox.append(message)
            resolve(self._reader)

    async def _ending_if_cancelled(self, wait):
        try:
            await wait
        except asyncio.CancelledError:
            if self.handler is None or self._world.chance(0.5):
                self.hang_up("the call was cancelled")
            raise

    def __str__(self):
        return f"{self.stream.name} at {self.process.name if self.process else 'nobody'}"
