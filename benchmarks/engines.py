"""The engines under test, behind one interface.

Each lives in a process of its own, so that none inherits another's thread settings. That is also
why each imports its libraries only when it is made.
"""

import ctypes
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from disagg_api.spec_file import parse_spec
from disagg_worker.core.layout import blocks_for
from disagg_worker.core.plan import Chunk, Sampling
from disagg_worker.ranks.peers import Alone
from disagg_worker.runtime.loading import load
from disagg_worker.runtime.passes import Program
from disagg_worker.runtime.settings import RuntimeSettings

Tokens = list[list[int]]  # As many for each sequence.


class Engine(Protocol):
    name: str

    def begin(self, sequences: int, tokens_each: int) -> None:
        """Makes room for a new batch. This is not timed."""

    def step(self, tokens: Tokens, start: int) -> list[int]:
        """Appends the tokens at position `start`, and gives each sequence's greedy next one."""


def settings_for(model: Path, threads: int) -> RuntimeSettings:
    model_spec = {"name": str(model), "dtype": "bfloat16"}
    spec = parse_spec({"model": model_spec, "engine": {"threads": threads, "kernels": "cpu"}})
    return RuntimeSettings.from_spec(spec, "decode")


class Disagg:
    def __init__(self, model: Path, threads: int) -> None:
        self._runner = load(settings_for(model, threads), lambda _: None, Alone())
        self.name = f"disagg ({self._runner.kernels_name})"

    def begin(self, sequences: int, tokens_each: int) -> None:
        # Blocks alternate between the sequences, as they come to in a pool that is in use.
        blocks = sequences * blocks_for(tokens_each, self._runner.layout.block_tokens)
        self._tables = [list(range(i, blocks, sequences)) for i in range(sequences)]

    def step(self, tokens: Tokens, start: int) -> list[int]:
        pairs = zip(tokens, self._tables, strict=True)
        chunks = [Chunk(new, start, [table], Sampling()) for new, table in pairs]
        picked = self._runner.launch(Program.TARGET, chunks).tokens()
        return [token for token in picked if token is not None]


class LlamaCpp:
    def __init__(self, shim: Path, gguf: Path, threads: int, flash_attention: bool) -> None:
        self.name = f"llama.cpp, flash attention {'on' if flash_attention else 'off'}"
        self._library = ctypes.CDLL(str(shim))
        self._library.shim_open.restype = ctypes.c_void_p
        self._gguf, self._threads, self._flash_attention = gguf, threads, flash_attention
        self._contexts: dict[tuple[int, int], ctypes.c_void_p] = {}

    def begin(self, sequences: int, tokens_each: int) -> None:
        size = (sequences, tokens_each)
        if size not in self._contexts:
            arguments = (bytes(self._gguf), self._threads, *size, self._flash_attention)
            self._contexts[size] = ctypes.c_void_p(self._library.shim_open(*arguments))
        self._context = self._contexts[size]
        if not self._context:
            raise RuntimeError(f"llama.cpp could not load {self._gguf}")

    def step(self, tokens: Tokens, start: int) -> list[int]:
        flat = [token for new in tokens for token in new]
        given, picked = (ctypes.c_int32 * len(flat))(*flat), (ctypes.c_int32 * len(tokens))()
        shape = (len(tokens), len(tokens[0]))
        if status := self._library.shim_step(self._context, given, *shape, start, picked):
            raise RuntimeError(f"llama_decode failed with {status}")
        return list(picked)


class Transformers:
    name = "transformers"

    def __init__(self, model: Path, threads: int) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)

    def begin(self, sequences: int, tokens_each: int) -> None:
        self._cache = None

    def step(self, tokens: Tokens, start: int) -> list[int]:
        import torch

        with torch.inference_mode():
            result = self._model(torch.tensor(tokens), cache=self._cache, logits_to_keep=1)
        self._cache = result.cache
        return list(result.logits[:, -1].argmax(-1).tolist())


@dataclass(frozen=True)
class Measurement:
    """Speeds are in tokens a second, over the whole batch."""

    engine: str
    prefill_speed: float
    decode_speed: float
    first_tokens: list[int]


class EngineProcess(ProcessPoolExecutor):
    def __init__(self, make: Callable[[], Engine]) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (make,))

    def measure(self, prompts: Tokens, steps: int) -> Future[Measurement]:
        return self.submit(_measure, prompts, steps)


_engine: Engine  # The one of this process.


def _start(make: Callable[[], Engine]) -> None:
    global _engine
    _engine = make()


def _measure(prompts: Tokens, steps: int) -> Measurement:
    sequences, length = len(prompts), len(prompts[0])
    _engine.begin(sequences, length + steps)
    started_s = time.perf_counter()
    first = tokens = _engine.step(prompts, 0)
    prefilled_s = time.perf_counter()
    for position in range(length, length + steps):
        tokens = _engine.step([[token] for token in tokens], position)
    decode_s, prefill_s = time.perf_counter() - prefilled_s, prefilled_s - started_s
    speeds = (sequences * length / prefill_s, sequences * steps / decode_s)
    return Measurement(_engine.name, *speeds, first)
