"""The counts that are kept for every token, and so cannot afford a Prometheus client's locks."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

BUCKETS_S = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 5, 10, 20, 40, 80, 160, 320)
_GAPS_AT_ONCE = 512


class ChunkCounts(Collector):
    """Per-token metrics: lock-free, with inter-token latencies bucketed in batches."""

    def __init__(self, more_buckets_s: Iterable[float] = ()) -> None:
        self.tokens = 0
        # Inter-token latencies that `compact` has yet to bucket.
        self.gaps_s: list[float] = []
        self._at_most = dict.fromkeys((*BUCKETS_S, *more_buckets_s, math.inf), 0)
        self._sum_s = 0.0

    def compact(self) -> None:
        if len(self.gaps_s) >= _GAPS_AT_ONCE:
            self._sort_gaps()

    def histogram(self, buckets_s: Iterable[float]) -> tuple[list[tuple[str, int]], float]:
        """Returns the inter-token latencies' cumulative counts in these buckets, and their sum."""
        self._sort_gaps()
        bounds = (*buckets_s, math.inf)
        counts = [(floatToGoString(bound), self._at_most[bound]) for bound in bounds]  # type: ignore[no-untyped-call]
        return counts, self._sum_s

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("disagg_generation_tokens", "Tokens in answers.", self.tokens)
        yield HistogramMetricFamily(
            "disagg_inter_token_latency_seconds",
            "Between a choice's chunks.",
            *self.histogram(BUCKETS_S),
        )

    def _sort_gaps(self) -> None:
        self.gaps_s.sort()
        for bound_s in self._at_most:
            self._at_most[bound_s] += bisect_right(self.gaps_s, bound_s)
        self._sum_s += sum(self.gaps_s)
        self.gaps_s.clear()
