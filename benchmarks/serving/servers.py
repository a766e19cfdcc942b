"""The set-ups that are compared, and how each is started. All get the same cores."""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.serving.client import Server, offer, requests
from disagg_cli.launcher.ports import Ports
from disagg_cli.options import LOOPBACK
from disagg_worker.utils.resources import usable_cores
from tests.support.deployment import DIRECT, TIMEOUT_S, deploy

LLAMA_SLOTS = 16
LLAMA_SLOT_TOKENS = 384
_WARM_UP_TOKENS = 32
_llama_server = cache(llama_cpp.build_server)


@dataclass(frozen=True)
class Disagg:
    prefill: int = 1
    decode: int = 1
    split: str = "auto"
    own_cores: bool = False
    # Fixes the steps of the workers that compute prompts at this size.
    step_tokens: int | None = None
    time_between_tokens_ms: float | None = None

    def __str__(self) -> str:
        words = ["Unsplit" if not self.prefill else "Default" if self.split == "auto" else "Split"]
        if self.decode > 1:
            words.append(f"{self.decode} workers")
        if self.own_cores:
            words.append("own cores")
        if self.step_tokens:
            words.append(f"steps of {self.step_tokens}")
        if self.time_between_tokens_ms:
            words.append(f"target of {self.time_between_tokens_ms:.1f} ms")
        return ", ".join(words)

    @contextlib.contextmanager
    def serve(self, model: Path) -> Iterator[Server]:
        settings: dict[str, object] = {"router.requestLog": "none", "router.split": self.split}
        if self.step_tokens:
            role = "prefill" if self.prefill else "decode"
            settings[f"{role}.engine.maxBatchTokens"] = self.step_tokens
            settings[f"{role}.engine.timeBetweenTokens"] = "1h"
        if self.time_between_tokens_ms:
            settings["engine.timeBetweenTokens"] = f"{self.time_between_tokens_ms:.1f}ms"
        flags = ["--own-cores"] if self.own_cores else []
        with deploy(
            model, prefill=self.prefill, decode=self.decode, settings=settings, flags=flags
        ) as deployment:
            yield Server(deployment.url, str(model))


@dataclass(frozen=True)
class LlamaCpp:
    step_tokens: int
    flash_attention: bool = True

    def __str__(self) -> str:
        flash = "" if self.flash_attention else ", no flash attention"
        return f"llama.cpp, steps of {self.step_tokens}{flash}"

    @contextlib.contextmanager
    def serve(self, model: Path) -> Iterator[Server]:
        with Ports() as ports, tempfile.TemporaryFile("w+") as log:
            port = ports.reserve(LOOPBACK)
            options = {
                "model": llama_cpp.convert(model),
                "host": LOOPBACK,
                "port": port,
                "threads": usable_cores(),
                "parallel": LLAMA_SLOTS,
                "ctx-size": LLAMA_SLOTS * LLAMA_SLOT_TOKENS,
                "batch-size": self.step_tokens,
                "ubatch-size": self.step_tokens,
                "flash-attn": "on" if self.flash_attention else "off",
            }
            # Without --special, some tokens would have no text, and their times would go unseen.
            # One KV buffer for all slots lets a prompt and other answers share a pass.
            command = [str(_llama_server()), "--offline", "--special", "--kv-unified"]
            command += [word for name, each in options.items() for word in (f"--{name}", str(each))]
            with subprocess.Popen(command, stdout=log, stderr=log) as process:
                try:
                    if not _comes_up(process, url := f"http://{LOOPBACK}:{port}"):
                        log.seek(0)
                        raise SystemExit(f"llama.cpp's server did not start:\n{log.read()}")
                    yield Server(url, str(model))
                finally:
                    process.kill()


Setup = Disagg | LlamaCpp
DEFAULT = Disagg()


class Servers(contextlib.ExitStack):
    """Starts and warms each set-up when it is first wanted, and keeps it up."""

    def __init__(self, model: Path) -> None:
        super().__init__()
        self._model = model
        self._running: dict[Setup, Server] = {}

    def __getitem__(self, setup: Setup) -> Server:
        if setup not in self._running:
            self._running[setup] = server = self.enter_context(setup.serve(self._model))
            offer(server, requests(2, _WARM_UP_TOKENS, 2, "warm-up"))
        return self._running[setup]


def _comes_up(process: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), DIRECT.open(f"{url}/health", timeout=TIMEOUT_S):
            return True
        time.sleep(0.1)
    return False
