"""Compiles structured-output grammars in a sandbox process, and caches the results."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from disagg_api.errors import Code, RequestError
from disagg_api.fair_threads import FairThreads
from disagg_router.grammar.lark import MAX_SOURCE_CHARS
from disagg_router.grammar.spec import CPU_LIMITS_S, GrammarSpec
from disagg_router.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 128


class _CompileResult(NamedTuple):
    grammar: str
    problem: str
    timed_out: bool


class GrammarCompiler:
    """Compiles in two stages by CPU limit, so that quick grammars never wait behind slow ones."""

    def __init__(self, queue_timeout_s: float | None = None) -> None:
        self._queue_timeout_s = queue_timeout_s
        self._threads = [FairThreads(1, "grammar") for _ in CPU_LIMITS_S]
        self._sandbox: _Sandbox | None = None
        self._starting = threading.Lock()
        # Keyed by tenant too, or timing would reveal what other tenants have sent.
        self._cache: dict[tuple[str, bytes, GrammarSpec], _CompileResult] = {}

    async def compile(
        self, spec: GrammarSpec, param: str, tokenizer: Tokenizer, *, tenant: bytes, client: bytes
    ) -> str:
        if len(spec.text) + len(spec.frame) > MAX_SOURCE_CHARS:
            problem = f"{param}: it has more than {MAX_SOURCE_CHARS} characters; shorten it"
            raise RequestError(Code.INVALID_REQUEST, problem, param)
        key = tokenizer.digest, tenant, spec
        result = self._cache.get(key)
        for stage, threads in enumerate(self._threads):
            if result is None:
                async with threads.turn(client, self._queue_timeout_s):
                    # Checked again, since a burst of requests with one new grammar has all queued
                    # here.
                    ask = partial(self._compile_in_sandbox, stage, spec, tokenizer)
                    found = self._cache.get(key) or await threads.call(ask)
                    if not found.timed_out or threads is self._threads[-1]:
                        result = self._cache[key] = found
        if len(self._cache) > CACHED_GRAMMARS:
            del self._cache[next(iter(self._cache))]
        assert result is not None
        if result.problem:
            raise RequestError(Code.INVALID_REQUEST, f"{param}: {result.problem}", param)
        return result.grammar

    def close(self) -> None:
        for threads in self._threads:
            threads.close()
        if self._sandbox is not None:
            self._sandbox.end()

    def _compile_in_sandbox(
        self, stage: int, spec: GrammarSpec, tokenizer: Tokenizer
    ) -> _CompileResult:
        with self._starting:
            sandbox = self._sandbox
            if sandbox is None or not sandbox.serves(tokenizer):
                if sandbox is not None:
                    sandbox.end()
                sandbox = self._sandbox = _Sandbox(tokenizer)
        return sandbox.ask(stage, spec)


class _Sandbox:
    """A handle on the `sandbox.py` process, with a socket for each stage."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._is_broken = tokenizer, False
        pairs = [socket.socketpair() for _ in CPU_LIMITS_S]
        self._sockets = [ours for ours, _ in pairs]
        theirs = [end.fileno() for _, end in pairs]
        command = (sys.executable, "-P", "-m", "disagg_router.grammar.sandbox", *map(str, theirs))
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=theirs)
        for _, end in pairs:
            end.close()
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as pipe:  # The first question will tell.
            pipe.write(tokenizer.backend.to_str().encode())

    def serves(self, tokenizer: Tokenizer) -> bool:
        return tokenizer is self._tokenizer and not self._is_broken and self._process.poll() is None

    def ask(self, stage: int, spec: GrammarSpec) -> _CompileResult:
        try:
            self._sockets[stage].sendall(json.dumps(spec).encode() + b"\n")
            with self._sockets[stage].makefile("rb") as answers:
                return _CompileResult(*json.loads(answers.readline()))
        except (OSError, ValueError):
            self._is_broken = True
            message = "the process that compiles grammars has ended; try again"
            raise RequestError(Code.UNAVAILABLE, message) from None

    def end(self) -> None:
        for each in self._sockets:
            each.close()
        self._process.kill()
        self._process.wait()
