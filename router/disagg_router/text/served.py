"""The tokenizer in use: the router's own copy, or else the one that the workers have loaded."""

import asyncio
import logging
from concurrent.futures import Future
from pathlib import Path

from disagg_api.errors import Code, RequestError
from disagg_api.model_files.tokenizer_files import unpacked
from disagg_api.spec.router import Router
from disagg_router.dispatch.fleet import Fleet
from disagg_router.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def load_tokenizer(folder: Path, settings: Router) -> Tokenizer:
    """Raises ConfigError."""
    tokenizer = Tokenizer(folder, settings)
    if tokenizer.template:
        tokenizer.template.check()
    if defaults := ", ".join(f"{k} {v:g}" for k, v in tokenizer.sampling_defaults.items()):
        log.info("a request's sampling defaults are %s; router.sampling sets others", defaults)
    return tokenizer


class ServedTokenizer:
    def __init__(self, own: Future[Tokenizer], settings: Router, fleet: Fleet) -> None:
        self._own = own
        self._adopted: Tokenizer | None = None
        self._settings, self._fleet = settings, fleet

    @property
    def current(self) -> Tokenizer:
        if not self._own.done():
            raise RequestError(Code.UNAVAILABLE, "the tokenizer is still loading")
        return self._adopted or self._own.result()

    @property
    def max_seq_len(self) -> int:
        return self._fleet.max_seq_len or self.current.max_positions

    async def follow_workers(self) -> None:
        """Runs until cancelled. Call it once the router's own copy has loaded."""
        while True:
            packed = await self._fleet.wait_for_other_tokenizer(self.current.digest)
            try:
                self._adopted = await asyncio.to_thread(self._load, packed)
                log.warning("the workers have another tokenizer than this router had; using theirs")
            except Exception as error:  # A peer's bytes may fail in any way, and the router stays.
                log.error("cannot use the workers' tokenizer: %s", error)

    def _load(self, packed: bytes) -> Tokenizer:
        with unpacked(packed) as folder:
            return load_tokenizer(folder, self._settings)
