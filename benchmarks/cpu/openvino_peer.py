"""Installs OpenVINO GenAI apart from our own packages, exports models for it, and steps it."""

import atexit
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cpu.checkpoints import CACHE, cached
from benchmarks.cpu.engines import Tokens

_PACKAGES = ("openvino-genai==2026.4.1.0", "optimum-intel==2.4.0", "nncf==3.4.0")
_VENV = CACHE.with_name("openvino")
_STEP_TOKENS = 2048
_BLOCK_TOKENS = 32


def export(model: Path, weight_format: str) -> Path:
    def write(folder: Path) -> None:
        _install()
        task = ("--task", "text-generation-with-past", "--weight-format", *weight_format.split())
        _run("optimum-cli", "export", "openvino", "--model", model, *task, folder)

    return cached(model, f"openvino-{weight_format.replace(' ', '')}", write)


class OpenVino:
    """Its continuous batching, on token ids. It feeds itself the tokens that it picks."""

    def __init__(self, folder: Path, threads: int, most_tokens: int) -> None:
        sys.path.append(sysconfig.get_path("purelib", "venv", {"base": str(_VENV)}))
        import openvino
        import openvino_genai as genai

        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = _STEP_TOKENS
        scheduler.num_kv_blocks = 2 * most_tokens // _BLOCK_TOKENS
        properties = {"INFERENCE_NUM_THREADS": threads}
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self._tensor = openvino.Tensor
        self._sampling = genai.GenerationConfig(max_new_tokens=most_tokens, ignore_eos=True)
        self._handles: list[Any] = []
        self._requests = 0
        atexit.register(self.begin, 0, 0)  # Or it logs the running requests as leaks.

    def begin(self, sequences: int, tokens_each: int) -> None:
        for handle in self._handles:
            handle.cancel()
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        self._handles = []

    def step(self, tokens: Tokens, start: int) -> list[int]:
        for prompt in tokens if start == 0 else ():
            self._requests += 1
            ids = self._tensor(np.array([prompt], np.int64))
            self._handles.append(self._pipeline.add_request(self._requests, ids, self._sampling))
        while not all(handle.can_read() for handle in self._handles):
            self._pipeline.step()
        return [next(iter(handle.read().values())).generated_ids[0] for handle in self._handles]


def _install() -> None:
    if not (_VENV / "installed").exists():
        venv.create(_VENV, with_pip=True)
        _run("pip", "install", "--no-compile", *_PACKAGES)
        # The first fails to import beside some builds of torch, and the second reports usage.
        _run("pip", "uninstall", "--yes", "torchvision", "openvino-telemetry")
        (_VENV / "installed").touch()


def _run(program: str, *arguments: str | Path) -> None:
    done = subprocess.run([_VENV / "bin" / program, *arguments], text=True, capture_output=True)
    if done.returncode:
        raise SystemExit(f"OpenVINO's {program} failed:\n{done.stdout}{done.stderr}")
