"""For benchmarks: holds the first token back until a whole batch has its prompts' KV.

While it is closed, it takes only requests of which a whole batch would fit. However those are
placed, some owner then has room for the next, so it cannot be left waiting for blocks.
"""

from collections.abc import Iterable

from disagg_api.errors import Code, RequestError
from disagg_worker.core.request import Request, State
from disagg_worker.core.scheduler_config import SchedulerConfig
from disagg_worker.kv_cache.manager import KVCacheManager


class BatchGate:
    def __init__(self, config: SchedulerConfig) -> None:
        self.closed = False
        self._config = config

    def arrive(self, request: Request, manager: KVCacheManager, *, alone: bool) -> None:
        """Closes the gate on an idle worker's first request. Raises if a batch cannot fit."""
        config = self._config
        if config.batch_gate is None or request.generation is None or not (alone or self.closed):
            return
        by_blocks = config.dp_size * manager.capacity(request)
        fit = min(by_blocks, config.max_batch_size)
        if fit < config.batch_gate:
            knob = "kvCache.maxTokens" if fit == by_blocks else "maxBatchSize"
            raise RequestError(
                Code.GATE_CANNOT_FILL,
                f"engine.batchGate waits for {config.batch_gate} requests, but only {fit} of this "
                f"size fit in the worker. Lower it, or raise engine.{knob}",
            )
        self.closed = True

    def open_if_full(self, active: Iterable[Request]) -> None:
        if self.closed and self._config.batch_gate is not None:
            ready = sum(r.state is State.RUNNING and r.uncomputed == 1 for r in active)
            self.closed = ready < self._config.batch_gate
