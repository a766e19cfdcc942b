"""Has each new grammar tried in another process, and remembers how the latest did."""

import asyncio
import json
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from disagg_api.errors import Code, RequestError
from disagg_router.grammar.source import MAX_SOURCE_CHARS, Source

REMEMBERED_GRAMMARS = 128


class GrammarCompiler:
    """`vocabulary` gives the tokenizer, as JSON. It is not asked until needed."""

    def __init__(self, vocabulary: Callable[[], str]) -> None:
        self._vocabulary = vocabulary
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._process: subprocess.Popen[str] | None = None
        # Each one's grammar and problem. Only the thread writes here.
        self._tried: dict[Source, tuple[str, str]] = {}

    async def compile(self, source: Source, param: str) -> str:
        if len(source.text) > MAX_SOURCE_CHARS:
            problem = f"it has more than {MAX_SOURCE_CHARS} characters; shorten it"
        else:
            verdict = self._tried.get(source)
            if verdict is None:
                verdict = await asyncio.wrap_future(self._thread.submit(self._try_once, source))
            grammar, problem = verdict
        if problem:
            raise RequestError(Code.INVALID_REQUEST, f"{param}: {problem}", param)
        return grammar

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._end_process()

    def _try_once(self, source: Source) -> tuple[str, str]:
        """A batch of requests with one new grammar has all queued here, and others wait behind."""
        if source not in self._tried:
            if len(self._tried) >= REMEMBERED_GRAMMARS:
                del self._tried[next(iter(self._tried))]
            self._tried[source] = self._ask(source)
        return self._tried[source]

    def _ask(self, source: Source) -> tuple[str, str]:
        lines: list[object] = [source]
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            lines.insert(0, self._vocabulary())
            command = (sys.executable, "-P", "-m", "disagg_router.grammar.trial")
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        try:
            print(*map(json.dumps, lines), sep="\n", file=self._process.stdin, flush=True)
            grammar, problem = json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            self._end_process()
            message = "the process that compiles grammars has ended; try again"
            raise RequestError(Code.UNAVAILABLE, message) from None
        return grammar, problem

    def _end_process(self) -> None:
        if self._process is not None:
            with suppress(OSError), self._process:
                self._process.kill()
            self._process = None
