"""Prepares each request's grammar on other threads, so that no step waits for that."""

from __future__ import annotations

import asyncio
from functools import cached_property, partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from disagg_api.errors import Code, ConfigError, RequestError
from disagg_api.fair_threads import FairThreads
from disagg_api.model_files import read_json
from disagg_api.model_files.tokenizer_files import unpacked
from disagg_worker.core.sequence import Grammar, SamplingContext
from disagg_worker.sampling.grammar_matcher import GrammarMatcher

if TYPE_CHECKING:
    from llguidance import LLTokenizer

THREADS = 2


class Grammars:
    """It neither imports llguidance nor reads the tokenizer until the first grammar comes."""

    def __init__(self, tokenizer_files: bytes) -> None:
        self._tokenizer_files = tokenizer_files
        self._threads = FairThreads(THREADS, "grammars")
        # Grammars take turns, so one with many choices keeps no other waiting for long.
        self._turns: WeakValueDictionary[Grammar, asyncio.Lock] = WeakValueDictionary()

    async def prepare(self, context: SamplingContext, grammar: Grammar) -> None:
        """Leaves a `GrammarMatcher` in the context's notes, or raises RequestError."""
        async with self._turns.setdefault(grammar, asyncio.Lock()):
            work = partial(self._constraint, context, grammar)
            context.state[GrammarMatcher] = await self._threads.run(context.client, work)

    def _constraint(self, context: SamplingContext, grammar: Grammar) -> GrammarMatcher:
        from disagg_api.tokens.grammars import start_matcher

        # Copies of one matcher would share its lexer, and with it their limits and failures.
        start = partial(start_matcher, self._vocabulary, grammar.text)
        constraint = GrammarMatcher(start, self._vocabulary.eos_token, context)
        constraint.begin(context.tokens[context.prompt_length :])
        constraint.check()
        return constraint

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        from disagg_api.tokens.backend import load_backend
        from disagg_api.tokens.grammars import grammar_vocabulary

        try:
            with unpacked(self._tokenizer_files) as folder:
                path = folder / "tokenizer_config.json"
                config = read_json(path) if path.is_file() else {}
                return grammar_vocabulary(load_backend(folder, config))
        except (ConfigError, ValueError) as error:
            message = f"a grammar needs the tokenizer on the decode worker: {error}"
            raise RequestError(Code.INTERNAL, message) from None
