"""A dispatcher and scripted workers on a loop whose clock jumps to the next timer."""

import asyncio
import contextlib
import functools
import inspect
import selectors

from disagg_api.streams import StreamEndedError
from disagg_router.discovery import Endpoint
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.dispatch.generation import EngineRequest
from tests.router.scripted import ScriptedWorker, make_spec


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        self.jumps = 0
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "everything waits, and no timer is set"
                loop.now += timeout
                loop.jumps += timeout > 0
                return []

        super().__init__(Selector())

    def time(self):
        return self.now


def in_virtual_time(test):
    """Runs an async test with a Cluster as its first argument."""

    async def main(arguments):
        cluster = Cluster()
        with cluster.admissions:
            await test(cluster, **arguments)
        assert not cluster.task.done(), cluster.task.exception()
        assert cluster.dispatcher.running == cluster.dispatcher.waiting == 0
        assert all(worker.is_idle for worker in cluster.dispatcher.fleet.workers)

    @functools.wraps(test)
    def run(**arguments):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(main(arguments))

    run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return run


class _End:
    def __init__(self, incoming, outgoing):
        self._incoming, self._outgoing = incoming, outgoing
        self._closed = False

    async def read(self):
        if (message := await self._incoming.get()) is None:
            raise StreamEndedError("connection reset")
        return message

    async def write(self, message):
        if not self._closed:
            self._outgoing.put_nowait(message)

    def close(self):
        self._closed = True
        self._incoming.put_nowait(None)
        self._outgoing.put_nowait(None)


class Cluster:
    """Also the dispatcher's Dialer and Discovery. An address starts with `d` or `p`, its role."""

    def __init__(self):
        self.workers = {}
        self.admissions = contextlib.ExitStack()
        self.dials = []
        self._ends, self._handlers = {}, []
        self._listings = asyncio.Queue()

    async def start(self, *addresses, is_split=None, **router):
        for address in addresses:
            if address not in self.workers:
                self.spawn(address)
        is_split = any(a[0] == "p" for a in addresses) if is_split is None else is_split
        self.dispatcher = Dispatcher(make_spec(prefills=int(is_split), **router), self)
        self.task = asyncio.create_task(self.dispatcher.run(self))
        await self.list(*addresses)
        return [self.workers[address] for address in addresses]

    async def list(self, *addresses):
        self._listings.put_nowait(frozenset(Endpoint(_role(a), a) for a in addresses))
        await asyncio.sleep(0.001)

    def spawn(self, address, **info):
        worker = self.workers[address] = ScriptedWorker(_role(address), **info)
        worker.step_s = 0.1
        return worker

    def cut(self, address):
        if end := self._ends.pop(address, None):
            end.close()

    def kill(self, address):
        self.workers.pop(address, None)
        self.cut(address)

    def submit(self, prompt=(1, 2, 3), max_tokens=10, **request):
        admission = self.admissions.enter_context(self.dispatcher.admit(1))
        return self.dispatcher.start(admission, [EngineRequest(prompt, max_tokens, **request)])[0]

    @property
    def state(self):
        return self.dispatcher.health.state

    async def watch(self):
        while True:
            yield await self._listings.get()

    def session(self, address):
        self.dials.append(asyncio.get_running_loop().time())
        up, down = asyncio.Queue(), asyncio.Queue()
        far_end = self._ends[address] = _End(up, down)
        if worker := self.workers.get(address):
            self._handlers.append(asyncio.create_task(worker.session(far_end)))
        else:
            far_end.close()
        return _End(down, up)


def _role(address):
    return "decode" if address[0] == "d" else "prefill"
