"""Prometheus metrics, read from the worker's state at each scrape, and a trace span per request."""

from collections.abc import Callable, Iterator

from opentelemetry.trace import Span, StatusCode, Tracer
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from disagg_api.errors import RequestError
from disagg_api.tracing import start_span, traceparent_of
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.request import Request
from disagg_worker.engine.engine import Watcher
from disagg_worker.kv_disk.ranks import DiskTotals
from disagg_worker.kv_disk.tier import DiskTier
from disagg_worker.server.worker import Worker


class WorkerMetrics(Collector):
    def __init__(self, worker: Worker, stuck_s: Callable[[], float]) -> None:
        self._worker = worker
        self._stuck_s = stuck_s

    def collect(self) -> Iterator[Metric]:
        worker = self._worker
        load = worker.load()
        for name, value, meaning in (
            ("ready", worker.state == pb.WORKER_STATE_READY, "1 while the worker takes requests"),
            ("requests_running", load.requests - load.waiting, "Requests that hold blocks"),
            ("requests_waiting", load.waiting, "Requests that wait for blocks or a place"),
            ("stuck_seconds", self._stuck_s(), "How long there has been work and no progress"),
        ):
            yield GaugeMetricFamily(f"disagg_worker_{name}", meaning, value)

        blocks = GaugeMetricFamily("disagg_worker_kv_blocks", "The KV pool", labels=["state"])
        blocks.add_metric(["free"], load.kv_free)
        blocks.add_metric(["cached"], load.kv_cached)
        blocks.add_metric(["held"], load.kv_held)
        yield blocks

        if worker.context is None:
            return
        scheduler = worker.context.engine.scheduler
        steps, swaps, transfers = scheduler.totals, scheduler.swaps, worker.context.totals
        slots = GaugeMetricFamily("disagg_worker_host_blocks", "The host tier", labels=["state"])
        host = scheduler.host_usage
        slots.add_metric(["free"], host.free)
        slots.add_metric(["cached"], host.cached)
        yield slots
        yield from _disk_metrics(worker.disk)

        for name, value, meaning in (
            ("steps", steps.steps, "Model steps"),
            ("computed_tokens", steps.computed_tokens, "Tokens run through the model"),
            ("generated_tokens", steps.generated_tokens, "Tokens sampled"),
            ("prompt_tokens", steps.prompt_tokens, "Prompt tokens of admitted requests"),
            ("reused_tokens", steps.reused_tokens, "Prompt tokens found in the prefix cache"),
            ("saved_blocks", swaps.saved_blocks, "Evicted blocks copied to the host tier"),
            ("restored_blocks", swaps.restored_blocks, "Blocks copied back for a prefix hit"),
            ("preemptions", steps.preemptions, "Requests paused to make room"),
            ("handoffs", transfers.handoffs, "Finished hand-offs, sent or received"),
            ("handoff_failures", transfers.failures, "Hand-offs to this worker that failed"),
            ("handoff_seconds", transfers.seconds, "Time spent moving KV, out or in"),
            ("handoff_bytes", transfers.bytes, "KV bytes sent or received"),
            ("fetched_tokens", transfers.fetched_tokens, "Tokens fetched from peers' caches"),
            ("lent_tokens", transfers.lent_tokens, "Cached tokens sent to peers"),
            ("fetch_failures", transfers.failed_fetches, "Fetches that failed or took too long"),
        ):
            yield CounterMetricFamily(f"disagg_worker_{name}", meaning, value)

        for name, counts, meaning in (
            ("drafted_tokens", steps.acceptance.drafted, "Drafts verified, by their position"),
            ("accepted_tokens", steps.acceptance.accepted, "Drafts accepted, by their position"),
        ):
            drafts = CounterMetricFamily(f"disagg_worker_{name}", meaning, labels=["position"])
            for position, count in enumerate(counts):
                drafts.add_metric([str(position)], count)
            yield drafts


def _disk_metrics(disk: DiskTier | None) -> Iterator[Metric]:
    totals = disk.totals if disk else DiskTotals()
    pending, missed = (disk.saver.pending, disk.saver.missed) if disk else (0, 0)
    meaning = "Blocks still to be saved to disk, or marked as used there"
    yield GaugeMetricFamily("disagg_worker_disk_pending_blocks", meaning, pending)
    for name, value, meaning in (
        ("saved_blocks", totals.saved_blocks, "Blocks written to the disk tier"),
        ("restored_blocks", totals.restored_blocks, "Blocks read back for a prefix hit"),
        ("missed_blocks", missed, "Blocks evicted before the disk could take them"),
        ("written_bytes", totals.written_bytes, "Bytes written to the disk tier, by all ranks"),
        ("read_bytes", totals.read_bytes, "Bytes read from the disk tier, by all ranks"),
    ):
        yield CounterMetricFamily(f"disagg_worker_disk_{name}", meaning, value)
    meaning = "Damaged files, failed calls and reads that were slower than computing"
    faults = CounterMetricFamily("disagg_worker_disk_faults", meaning, labels=["kind"])
    faults.add_metric(["damaged"], totals.damaged)
    faults.add_metric(["error"], totals.errors)
    faults.add_metric(["timeout"], totals.timeouts)
    yield faults


def traced(tracer: Tracer | None, request: Request, watcher: Watcher) -> Watcher:
    """Wraps `watcher` in an OpenTelemetry span, which is also the parent of any hand-off's."""
    name = "prefill" if request.params is None else "decode"
    span = start_span(tracer, name, request.traceparent) if request.traceparent else None
    if span is None:
        return watcher
    request.traceparent = traceparent_of(span)

    def watch(_: Request) -> None:
        watcher(request)
        if request.outcome is not None:
            _end(span, request)

    return watch


def _end(span: Span, request: Request) -> None:
    timeline, outcome = request.timeline, request.outcome
    figures = {
        "input_tokens": request.initial_length,
        "output_tokens": len(request.tokens) - request.initial_length,
        "cached_tokens": request.cached,
        "disk_tokens": min(request.disk_tokens, request.cached) or None,
        "chunks": request.chunks,
        "blocks": request.peak_blocks,
        "preemptions": request.preemptions,
        "transfer_bytes": request.transfer_bytes,
        "queue_s": timeline.queue_s,
        "prefill_s": timeline.prefill_s,
        "transfer_s": timeline.transfer_s,
    }
    span.set_attributes({f"disagg.{k}": value for k, value in figures.items() if value is not None})
    if isinstance(outcome, RequestError):
        span.set_attribute("error.type", outcome.code.value)
        span.set_status(StatusCode.ERROR, outcome.message)
    elif outcome is not None:
        span.set_attribute("disagg.outcome", outcome.name.lower())
    span.end()
