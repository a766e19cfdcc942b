"""vLLM's metrics of an engine's load, read at each scrape from what the workers last reported.

A worker reports the same totals to every router. So each takes only its share of any total that a
query would sum, and the shares add up to the whole.
"""

import time
from collections.abc import Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from disagg_api.spec import Spec
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.dispatch.generation import Generation
from disagg_router.dispatch.worker import Worker
from disagg_router.telemetry.vllm_requests import ENGINE, LABELS


class VllmLoad(Collector):
    def __init__(self, spec: Spec, dispatcher: Dispatcher) -> None:
        self._labels = dict(zip(LABELS, (spec.served_name, ENGINE), strict=True))
        self._engine = spec.engine_for("decode")
        self._has_adapters = spec.model.adapters is not None
        self._dispatcher, self._fleet = dispatcher, dispatcher.fleet
        # This router's share of the steps and their tokens, and each worker's totals as last read.
        self._steps = self._step_tokens = 0.0
        self._last_totals: dict[str, tuple[int, int]] = {}

    def collect(self) -> Iterator[Metric]:
        dispatcher, labels = self._dispatcher, self._labels
        on_workers = sum(map(_our_waiting, self._fleet.workers))
        running, waiting = dispatcher.running - on_workers, dispatcher.waiting + on_workers
        yield _gauge("num_requests_running", "Choices being computed.", running, labels)
        yield _gauge("num_requests_waiting", "Choices queued here or on workers.", waiting, labels)
        loads = [worker.load for worker in self._fleet.ready_workers.decoders]
        blocks = sum(load.kv_total for load in loads)
        usage = sum(load.kv_held for load in loads) / (blocks or 1)
        yield _gauge("kv_cache_usage_perc", "The part of the KV cache in use.", usage, labels)
        yield _gauge("cache_config_info", "The KV cache's size.", 1, self._cache_config(blocks))
        yield self._iterations()
        if self._has_adapters:
            yield self._adapters()

    def _adapters(self) -> Metric:
        """Its value is the time, since the endpoint picker takes the series with the highest."""
        labels = {
            "max_lora": str(self._engine.lora.slots),
            "running_lora_adapters": _adapters_of(self._dispatcher.attempts.running),
            "waiting_lora_adapters": _adapters_of(self._dispatcher.queued),
        }
        return _gauge("lora_requests_info", "The adapters in use.", time.time(), labels)

    def _cache_config(self, blocks: int) -> dict[str, str]:
        """Leaves out a size that is not known, for which the endpoint picker has a default."""
        decoders = self._fleet.ready_workers.decoders
        sizes = {
            "block_size": max((worker.info.block_tokens for worker in decoders), default=0),
            "num_gpu_blocks": blocks,
        }
        labels = {
            "engine": ENGINE,
            "enable_prefix_caching": str(self._engine.kv_cache.prefix_reuse),
        }
        return labels | {name: str(size) for name, size in sizes.items() if size}

    def _iterations(self) -> Metric:
        """Has a count and a sum but no finite bucket, since workers report only totals."""
        earlier, self._last_totals = self._last_totals, {}
        for worker in (each for each in self._fleet.workers if each.load.HasField("work")):
            work, routers = worker.load.work, worker.load.routers or 1
            tokens = work.generated_tokens + work.prompts.prompt_tokens + work.mixed.prompt_tokens
            self._last_totals[worker.incarnation.id] = work.steps, tokens
            # What it did before this router first looked is for the other routers to count.
            steps_before, tokens_before = earlier.get(worker.incarnation.id, (work.steps, tokens))
            self._steps += (work.steps - steps_before) / routers
            self._step_tokens += (tokens - tokens_before) / routers
        family = HistogramMetricFamily(
            "vllm:iteration_tokens_total", "Tokens in the workers' steps.", labels=LABELS
        )
        counts = [("+Inf", round(self._steps))]
        family.add_metric(list(self._labels.values()), counts, self._step_tokens)
        return family


def _our_waiting(worker: Worker) -> float:
    """This router's share of the choices in a worker's queue, by its share of those placed there.

    A prompt that waits to be computed for another worker also waits on that one, and counts there.
    """
    load, ours = worker.load, len(worker.attempts)
    waiting = max(0, load.waiting - load.prompts_for_others)
    return ours * waiting / max(load.requests - load.prompts_for_others, ours, waiting, 1)


def _adapters_of(generations: Iterable[Generation]) -> str:
    adapters = (generation.request.adapter for generation in generations)
    return ",".join(sorted({adapter.name for adapter in adapters if adapter}))


def _gauge(name: str, meaning: str, value: float, labels: dict[str, str]) -> Metric:
    family = GaugeMetricFamily(f"vllm:{name}", meaning, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
