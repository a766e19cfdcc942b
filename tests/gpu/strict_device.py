"""A stand-in for CUDA that is as unkind as CUDA may be, over Triton's interpreter.

Nothing on a stream runs until someone waits for an event after it, so a missing wait or a reused
pinned buffer gives wrong results. A graph replays the launches that it recorded, with the very
arguments. Whatever would make the host wait for a stream raises HostSynchronizationError.
"""

import contextlib
import threading
import weakref
from collections import deque
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__"}
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_interpreter = threading.Lock()
_thread = threading.local()


class HostSynchronizationError(AssertionError):
    pass


class StrictDevice:
    where = torch.device("cpu")

    def __init__(self):
        self.streams = []
        self.peak = 0
        self._pinned = {}

    def stream(self, *, urgent=False):
        self.streams.append(LateStream(self))
        return self.streams[-1]

    def pinned(self, size_bytes):
        with torch.utils._python_dispatch._disable_current_modes():
            memory = torch.full((size_bytes,), 255, dtype=torch.uint8)
        self._pinned[memory.data_ptr()] = memory
        return memory

    def is_pinned(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._pinned

    def settle(self):
        for stream in self.streams:
            stream.record()()

    def peak_bytes(self):
        return self.peak


class LateStream:
    def __init__(self, device):
        self.device = device
        self.waiting = deque()
        self.done = 0
        self.replays = self.uploads = self.downloads = 0
        # Each launch from Python, with its grid, its scalars and the shapes of its tensors.
        self.trace = []
        self._launched = 0
        self._graph = None
        self._living_graphs = weakref.WeakSet()
        self._running = threading.Lock()

    @contextlib.contextmanager
    def current(self):
        _thread.stream = self
        try:
            with _NoReading(), _Deferring(self):
                yield
        finally:
            _thread.stream = None

    def launch(self, name, arguments, work):
        self.trace.append((name, tree_map(_shape_or_value, arguments)))
        if self._graph is None:
            self._enqueue(work)
        else:
            self._graph.append(work)

    def record(self):
        assert self._graph is None, "an event recorded in a graph cannot be waited for"
        return partial(self._run_until, self._launched)

    def graph_pool(self):
        assert not self._living_graphs, "an older graph's end would free these graphs' workspace"
        return self._capture

    def _capture(self, work):
        self._graph = graph = []
        try:
            with self.current():
                work()
        finally:
            self._graph = None

        def replay():
            assert _thread.stream is self, "a graph is replayed on the current stream"
            self.replays += 1
            for launch in graph:
                self._enqueue(launch)

        self._living_graphs.add(replay)
        return replay

    def _enqueue(self, work):
        self.waiting.append(work)
        self._launched += 1

    def _run_until(self, count):
        if getattr(_thread, "stream", None):
            raise HostSynchronizationError("a wait for an event, among launches")
        with self._running:
            while self.done < count:
                self.done += 1
                self.waiting.popleft()()


class LateCollectives:
    """As NCCL's, each is one more launch on the current stream, and a graph can hold it."""

    def __init__(self, collectives):
        self._collectives = collectives

    def __getattr__(self, name):
        def launch(*args):
            work = partial(getattr(self._collectives, name), *args)
            if stream := getattr(_thread, "stream", None):
                stream.launch(f"collective {name}", args, work)
            else:
                work()

        return launch


def defer_triton_launches(patch):
    real = InterpretedFunction.run

    def run(kernel, *args, **kwargs):
        def work():
            with _interpreter:
                real(kernel, *args, **kwargs)

        if stream := getattr(_thread, "stream", None):
            stream.launch(kernel.fn.__name__, (args, kwargs), work)
        else:
            work()

    patch.setattr(InterpretedFunction, "run", run)


class _NoReading(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in _READS:
            raise HostSynchronizationError(func.__name__)
        return func(*args, **(kwargs or {}))


class _Deferring(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        work = partial(func, *args, **(kwargs or {}))
        if _needs_values(func, args) or self._is_blocking_copy(func, args):
            raise HostSynchronizationError(str(func))
        if func.is_view:
            return work()
        if func._schema.is_mutable:
            self._stream.launch(str(func), (args, kwargs), work)
            return (kwargs or {}).get("out", args[0])
        # Its inputs may not be written yet, and only the results' shapes are wanted now.
        results = func(*tree_map(_zeros_for_indexes, args), **(kwargs or {}))
        for result in tree_leaves(results):
            result.fill_(torch.nan if result.is_floating_point() else 127)

        def run():
            if "empty" not in func.__name__:
                for result, values in zip(tree_leaves(results), tree_leaves(work()), strict=True):
                    result.copy_(values)

        self._stream.launch(str(func), (args, kwargs), run)
        return results

    def _is_blocking_copy(self, func, args):
        if func is not torch.ops.aten.copy_.default:
            return False
        downloads, uploads = map(self._stream.device.is_pinned, args[:2])
        self._stream.downloads += downloads
        self._stream.uploads += uploads
        return (downloads or uploads) and args[2:] != (True,)


def _needs_values(func, args):
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_READING_TAGS & set(func.tags))


def _zeros_for_indexes(argument):
    is_index = isinstance(argument, torch.Tensor) and not argument.is_floating_point()
    return torch.zeros_like(argument) if is_index else argument


def _shape_or_value(argument):
    if isinstance(argument, torch.Tensor):
        return f"{argument.dtype} {tuple(argument.shape)} {argument.stride()}"
    return argument
