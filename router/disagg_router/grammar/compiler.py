"""Has each new grammar tried in another process, and remembers how the latest did."""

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
from disagg_router.grammar.spec import CPU_LIMITS_S, MAX_SOURCE_CHARS, Source
from disagg_router.text.tokenizer import Tokenizer

REMEMBERED_GRAMMARS = 128


class _Verdict(NamedTuple):
    grammar: str
    problem: str
    timed_out: bool


class GrammarCompiler:
    """A grammar is tried briefly at first, so that quick ones never wait behind slow ones."""

    def __init__(self) -> None:
        self._threads = [FairThreads(1, "grammar") for _ in CPU_LIMITS_S]
        self._trials: _Trials | None = None
        self._starting = threading.Lock()
        # By tenant too, or the time that it takes would tell what others have sent.
        self._tried: dict[tuple[str, bytes, Source], _Verdict] = {}

    async def compile(
        self, source: Source, param: str, tokenizer: Tokenizer, *, tenant: bytes, client: bytes
    ) -> str:
        if len(source.text) > MAX_SOURCE_CHARS:
            problem = f"{param}: it has more than {MAX_SOURCE_CHARS} characters; shorten it"
            raise RequestError(Code.INVALID_REQUEST, problem, param)
        key = tokenizer.digest, tenant, source
        verdict = self._tried.get(key)
        for stage, threads in enumerate(self._threads):
            if verdict is None:
                async with threads.turn(client):
                    # A batch of requests with one new grammar has all queued here.
                    ask = partial(self._ask, stage, source, tokenizer)
                    found = self._tried.get(key) or await threads.call(ask)
                    if not found.timed_out or threads is self._threads[-1]:
                        verdict = self._tried[key] = found
        if len(self._tried) > REMEMBERED_GRAMMARS:
            del self._tried[next(iter(self._tried))]
        assert verdict is not None
        if verdict.problem:
            raise RequestError(Code.INVALID_REQUEST, f"{param}: {verdict.problem}", param)
        return verdict.grammar

    def close(self) -> None:
        for threads in self._threads:
            threads.close()
        if self._trials is not None:
            self._trials.end()

    def _ask(self, stage: int, source: Source, tokenizer: Tokenizer) -> _Verdict:
        with self._starting:
            trials = self._trials
            if trials is None or not trials.serves(tokenizer):
                if trials is not None:
                    trials.end()
                trials = self._trials = _Trials(tokenizer)
        return trials.ask(stage, source)


class _Trials:
    """The process of `trial.py`, with a socket for each stage."""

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
            pipe.write(tokenizer.for_grammars().encode())

    def serves(self, tokenizer: Tokenizer) -> bool:
        return tokenizer is self._tokenizer and not self._is_broken and self._process.poll() is None

    def ask(self, stage: int, source: Source) -> _Verdict:
        try:
            self._sockets[stage].sendall(json.dumps(source).encode() + b"\n")
            with self._sockets[stage].makefile("rb") as answers:
                return _Verdict(*json.loads(answers.readline()))
        except (OSError, ValueError):
            self._is_broken = True
            message = "the process that compiles grammars has ended; try again"
            raise RequestError(Code.UNAVAILABLE, message) from None

    def end(self) -> None:
        for each in self._sockets:
            each.close()
        self._process.kill()
        self._process.wait()
