"""An asyncio event loop on virtual time, shared by processes that can be frozen or killed.

A callback belongs to the process in whose context it was scheduled, and so do the tasks that it
starts. Callbacks of the world outside any process (the network, the faults) have no context.
"""

import asyncio
import contextlib
import contextvars
import heapq
import math

# What one turn of the loop costs. Timers are rounded up to it, so that events often share a turn.
TURN_S = 1 / 4096
# Clean-up code may outlast a few cancellations.
MAX_CANCELS = 20

_PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    def __init__(self, loop, name):
        self.name = name
        self.alive = True
        self.frozen = False
        self.tasks = []
        self._loop = loop
        self._parked = []
        self._context = contextvars.Context()
        self._context.run(_PROCESS.set, self)
        loop.processes.append(self)

    def start(self, work):
        return self._loop.create_task(work, context=self._context.copy())

    def thaw(self):
        self.frozen = False
        self._loop._ready += self._parked
        self._parked = []


def current_process():
    return _PROCESS.get()


class _Handle(list):
    """[callback, arguments, context]. A list, as making and reading these is much of a run."""

    __slots__ = ()

    def cancel(self):
        self[0] = None


class _Task(asyncio.Task):
    """asyncio keeps tasks in sets, whose order must not depend on addresses in memory."""

    def __init__(self, number, coro, **options):
        self._number = number
        super().__init__(coro, **options)

    def __hash__(self):
        return self._number


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self):
        self.now = 0.0
        self.stopped = False
        self.tasks = []
        self.processes = []
        self._ready = []
        self._timers = []
        self._timers_made = 0

    def after(self, delay_s, callback, *args):
        """Schedules an event of the outside world."""
        return self._add_timer(self.now + delay_s, _Handle((callback, args, None)))

    def run(self, max_turns):
        """Returns True once stopped or out of events, and False if it is still busy."""
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        self.stopped = False
        try:
            for _ in range(max_turns):
                if self.stopped or not (self._ready or self._timers):
                    return True
                self._turn()
            return False
        finally:
            asyncio._set_running_loop(outer)

    def dismantle(self):
        """Unwinds every task, those of dead processes too, with no timer and no outside event."""
        for process in self.processes:
            process.alive = True
            process.thaw()
        self._add_timer = lambda when, handle: handle
        self._timers.clear()
        for _ in range(MAX_CANCELS):
            if not [task.cancel() for task in self.tasks if not task.done()]:
                break
            with contextlib.suppress(Exception):
                self.run(max_turns=100)

    def _turn(self):
        ready, timers = self._ready, self._timers
        self._ready = []
        self.now += TURN_S
        if not ready and timers[0][0] > self.now:
            self.now = math.ceil(timers[0][0] / TURN_S) * TURN_S
        while timers and timers[0][0] <= self.now:
            ready.append(heapq.heappop(timers)[2])
        for handle in ready:
            callback, args, context = handle
            if callback is None:
                continue
            if context is None:
                callback(*args)
                continue
            process = context.get(_PROCESS)
            if process is None or (process.alive and not process.frozen):
                context.run(callback, *args)
            else:
                process._parked.append(handle)

    def _add_timer(self, when, handle):
        self._timers_made += 1
        heapq.heappush(self._timers, (when, self._timers_made, handle))
        return handle

    # ---- What asyncio asks of a loop ----

    def time(self):
        return self.now

    def call_soon(self, callback, *args, context=None):
        context = contextvars.copy_context() if context is None else context
        handle = _Handle((callback, args, context))
        self._ready.append(handle)
        return handle

    def call_at(self, when, callback, *args, context=None):
        context = contextvars.copy_context() if context is None else context
        return self._add_timer(when, _Handle((callback, args, context)))

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.now + delay, callback, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        # Every task is kept, so that the garbage collector has no say in a run.
        task = _Task(len(self.tasks), coro, loop=self, name=name, context=context)
        self.tasks.append(task)
        if process := _PROCESS.get() if context is None else context.get(_PROCESS):
            process.tasks.append(task)
        return task

    def stop(self):
        self.stopped = True

    # Always False. Every future asks, and a builtin is far quicker than a method.
    get_debug = bool

    def call_exception_handler(self, context):
        """An exception that a task keeps to itself is found by the checks, in `tasks`."""


def resolve(future):
    if future is not None and not future.done():
        future.set_result(None)
