"""The router's Prometheus metrics. Every label has a bounded set of values."""

from collections import Counter as Counts
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from disagg_api.errors import Code
from disagg_api.spec import ROLES, Spec
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.dispatch.timeline import Phase
from disagg_router.dispatch.worker import State
from disagg_router.telemetry.chunks import BUCKETS_S, ChunkCounts
from disagg_router.telemetry.failures import Failures
from disagg_router.telemetry.vllm_load import VllmLoad
from disagg_router.telemetry.vllm_requests import INTER_TOKEN_BUCKETS_S, VllmRequests


class Metrics:
    def __init__(self, spec: Spec, dispatcher: Dispatcher) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_DispatchCollector(dispatcher))
        ProcessCollector(namespace="disagg", registry=self.registry)
        self.requests = self._counter("requests", "Ended requests.", "outcome")
        for outcome in ("ok", "cancelled", *(code.value for code in Code)):
            self.requests.labels(outcome)
        self.failures = Failures(self.registry)
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of answered requests.")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens found in a cache.")
        self.chunks = ChunkCounts(INTER_TOKEN_BUCKETS_S if spec.router.vllm_metrics else ())
        self.registry.register(self.chunks)
        self.first_token = self._histogram("time_to_first_token", "From arrival, for each choice.")
        self.total = self._histogram("e2e_request_latency", "Of requests that succeeded.")
        self.phases = self._histogram("request_phase", "A request's time in each phase.", "phase")
        for phase in Phase:
            self.phases.labels(phase.value)
        self.vllm: VllmRequests | None = None
        if spec.router.vllm_metrics:
            self.vllm = VllmRequests(spec.served_name, self.chunks, dispatcher.fleet)
            self.registry.register(self.vllm)
            self.registry.register(VllmLoad(spec, dispatcher))

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"disagg_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(
            f"disagg_{name}_seconds", meaning, labels, buckets=BUCKETS_S, registry=self.registry
        )


class _DispatchCollector(Collector):
    """Reads the dispatcher's own numbers at each scrape."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        dispatcher = self._dispatcher
        yield GaugeMetricFamily("disagg_requests_waiting", "Queued choices.", dispatcher.waiting)
        yield GaugeMetricFamily(
            "disagg_requests_held", "Queued for workers on demand.", dispatcher.held
        )
        yield GaugeMetricFamily("disagg_requests_running", "Placed choices.", dispatcher.running)
        yield CounterMetricFamily(
            "disagg_migrations", "Begun answers resumed elsewhere.", dispatcher.attempts.migrations
        )
        yield CounterMetricFamily(
            "disagg_moves", "Begun answers resumed with fetched KV.", dispatcher.attempts.moves
        )
        yield CounterMetricFamily(
            "disagg_local_prefill_fallbacks",
            "Prompts left to decode for want of a usable prefill worker.",
            dispatcher.attempts.local_prefills,
        )
        yield CounterMetricFamily(
            "disagg_degradations",
            "Times the state became degraded.",
            dispatcher.fleet.times_degraded,
        )
        yield self._paths()
        yield self._retries()
        yield self._state()
        yield self._workers()

    def _paths(self) -> Metric:
        meaning = "The ways that ended requests' attempts went, and why."
        family = CounterMetricFamily("disagg_paths", meaning, labels=["way", "why"])
        for leg, count in self._dispatcher.legs.items():
            family.add_metric([leg.way.value, leg.why.value], count)
        return family

    def _retries(self) -> Metric:
        family = CounterMetricFamily("disagg_retries", "Attempts given back.", labels=["reason"])
        for code in Code:
            if code.meaning.retryable:
                family.add_metric([code.value], self._dispatcher.attempts.retries[code])
        return family

    def _state(self) -> Metric:
        family = GaugeMetricFamily("disagg_state", "1 for the current state.", labels=["state"])
        for state in State:
            family.add_metric([state.value], state is self._dispatcher.health.state)
        return family

    def _workers(self) -> Metric:
        family = GaugeMetricFamily("disagg_workers", "Known workers.", labels=["role", "state"])
        counts = Counts((w.endpoint.role, w.state) for w in self._dispatcher.fleet.workers)
        for role in ROLES:
            for state in State:
                if state not in (State.DEGRADED, State.IDLE, State.WAKING):
                    family.add_metric([role, state.value], counts[role, state])
        return family
