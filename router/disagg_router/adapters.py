"""The names that a request's `model` may have, and the present version of each LoRA adapter."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from disagg_api.errors import Code, ConfigError, DownloadError, RequestError, adapter_error
from disagg_api.model_files.adapters import can_change, find_version
from disagg_api.spec import Spec, seconds
from disagg_api.spec.lora import Adapter
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.validation import quoted

# A folder or a bucket is looked at again after this long, and so is whatever could not be found.
RECHECK_S = 1.0
# If that takes longer than this, requests go on with the version from before.
RECHECK_WAIT_S = 0.5
LOOKUP_THREADS = 8

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Entry:
    spec: Adapter
    found: pb.Adapter | None = None
    failure: ConfigError | DownloadError | None = None
    lookup: asyncio.Future[tuple[str, bool]] | None = None
    looking_since: float = 0.0
    good_until: float = 0.0


class ServedModels:
    def __init__(self, spec: Spec) -> None:
        self.base = spec.served_name
        self._any_model = spec.router.any_model
        self._limit_s = seconds(spec.router.queue_timeout)
        self._entries = {each.name: _Entry(each) for each in spec.model.adapters or ()}
        # Of their own, since a source that hangs would hold up whatever shared them.
        self._threads = ThreadPoolExecutor(LOOKUP_THREADS, "find-adapter")

    @property
    def names(self) -> list[str]:
        return [self.base, *self._entries]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def require(self, name: str) -> None:
        if name != self.base and name not in self._entries:
            others = ", and the adapters in /v1/models" if self._entries else ""
            message = f"the model {quoted(name)} does not exist; this server has {self.base!r}"
            raise RequestError(Code.MODEL_NOT_FOUND, message + others, "model")

    def resolve(self, asked: str | None) -> str:
        """Returns the name of what serves a request's `model`. Raises RequestError."""
        if asked and not self._any_model:
            self.require(asked)
        return asked if asked and asked in self._entries else self.base

    async def adapter_for(self, name: str) -> pb.Adapter | None:
        """Returns None for the base model. Raises RequestError."""
        if (entry := self._entries.get(name)) is None:
            return None
        loop = asyncio.get_running_loop()
        if entry.lookup is None and loop.time() >= entry.good_until:
            entry.lookup = loop.run_in_executor(self._threads, _look_up, entry.spec)
            entry.looking_since = loop.time()
            entry.lookup.add_done_callback(partial(_record, entry))
        if entry.lookup is not None:
            left_s = entry.looking_since + RECHECK_WAIT_S - loop.time()
            await asyncio.wait([entry.lookup], timeout=left_s if entry.found else self._limit_s)
        if entry.found is None:
            late = DownloadError(f"its files were not found within {self._limit_s:g} s")
            raise adapter_error(entry.spec.name, entry.failure or late)
        return entry.found


def _look_up(spec: Adapter) -> tuple[str, bool]:
    return find_version(spec.path, spec.revision), can_change(spec.path)


def _record(entry: _Entry, lookup: asyncio.Future[tuple[str, bool]]) -> None:
    spec = entry.spec
    entry.lookup, entry.good_until = None, lookup.get_loop().time() + RECHECK_S
    if lookup.cancelled():
        return
    try:
        version, may_change = lookup.result()
    except (ConfigError, DownloadError) as error:
        # An earlier version stays in use, since workers may still have it.
        if str(error) != str(entry.failure):
            log.warning("cannot find the adapter %r: %s", spec.name, error)
        entry.failure = error
        return
    if entry.found is None or entry.found.version != version:
        log.info("the adapter %r is at version %s", spec.name, version[:12])
    entry.found, entry.failure = pb.Adapter(name=spec.name, path=spec.path, version=version), None
    if not may_change:
        entry.good_until = float("inf")
