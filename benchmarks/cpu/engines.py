"""The engines under test, behind one interface.

Each lives in a process of its own, so that none inherits another's thread settings.
"""

import ctypes
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from disagg_api.sizes import ceil_div
from disagg_api.spec_file import parse_spec
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.adapters import LoraLimits
from disagg_worker.core.sequence import ForwardMode, SamplingParams, ScheduledSeq
from disagg_worker.distributed.interface import SingleRank
from disagg_worker.executor.startup import load
from disagg_worker.sampling.gumbel import Floats, sample

Tokens = list[list[int]]  # As many for each sequence.


class Engine(Protocol):
    def begin(self, sequences: int, tokens_each: int) -> None:
        """Makes room for a new batch. This is not timed."""

    def step(self, tokens: Tokens, start: int) -> list[int]:
        """Puts the tokens at position `start`, and gives each sequence's greedy next one."""


def settings_for(
    model: Path, threads: int, quantization: str = "none", dtype: str = "bfloat16"
) -> RuntimeSettings:
    model_spec = {"name": str(model), "dtype": dtype, "quantization": quantization}
    spec = parse_spec({"model": model_spec, "engine": {"threads": threads, "kernels": "cpu"}})
    return RuntimeSettings.from_spec(spec, "decode")


class Disagg:
    def __init__(
        self,
        model: Path,
        threads: int,
        quantization: str = "none",
        dtype: str = "bfloat16",
        lora: LoraLimits | None = None,
    ) -> None:
        settings = replace(settings_for(model, threads, quantization, dtype), lora=lora)
        self._runner = load(settings, lambda _: None, SingleRank())

    def begin(self, sequences: int, tokens_each: int) -> None:
        # Blocks alternate between the sequences, as they come to in a pool that is in use.
        blocks = sequences * ceil_div(tokens_each, self._runner.sizing.layout.block_tokens)
        self._tables = [list(range(i, blocks, sequences)) for i in range(sequences)]

    def scheduled(self, tokens: Tokens, start: int) -> list[ScheduledSeq]:
        pairs = zip(tokens, self._tables, strict=True)
        return [ScheduledSeq(new, start, [table], SamplingParams()) for new, table in pairs]

    def step(self, tokens: Tokens, start: int) -> list[int]:
        logits = self._runner.forward(ForwardMode.TARGET, self.scheduled(tokens, start))
        picked = (sample(row, SamplingParams(), start) for row in logits)
        return [token for token in picked if token is not None]

    def logits(self, text: list[int]) -> Floats:
        """After each token."""
        self.begin(1, len(text))
        most, parts = self._runner.sizing.max_outputs, []
        for start in range(0, len(text), most):
            chunk = ScheduledSeq(text[start : start + most], start, self._tables, scored=True)
            parts.append(self._runner.forward(ForwardMode.TARGET, [chunk]).copy())
        return np.concatenate(parts)


class LlamaCpp:
    def __init__(self, shim: Path, gguf: Path, threads: int, flash_attention: bool) -> None:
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


class EngineProcess(ProcessPoolExecutor):
    """Speeds are in tokens a second, over the whole batch."""

    def __init__(self, make: Callable[[], Engine]) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (make,))

    def prefill(self, prompts: Tokens, steps: int) -> float:
        """Leaves room for that many steps."""
        return self.submit(_prefill, prompts, steps).result()

    def decode(self, steps: int) -> float:
        """Goes on from the latest call."""
        return self.submit(_decode, steps).result()


# Those of this process.
_engine: Engine
_prefilled: tuple[int, list[int]]  # The sequences' length, and the token after each.


def _start(make: Callable[[], Engine]) -> None:
    global _engine
    _engine = make()


def _prefill(prompts: Tokens, steps: int) -> float:
    global _prefilled
    sequences, length = len(prompts), len(prompts[0])
    _engine.begin(sequences, length + steps)
    started_s = time.perf_counter()
    _prefilled = length, _engine.step(prompts, 0)
    return sequences * length / (time.perf_counter() - started_s)


def _decode(steps: int) -> float:
    global _prefilled
    length, tokens = _prefilled
    started_s = time.perf_counter()
    for position in range(length, length + steps):
        tokens = _engine.step([[token] for token in tokens], position)
    _prefilled = length + steps, tokens
    return len(tokens) * steps / (time.perf_counter() - started_s)
