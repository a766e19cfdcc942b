"""`router.split: auto`: any worker may decode a request, and any may compute its prompt.

Each choice is priced in seconds of waiting, the request's own and what it adds to that of others.
Roles then follow the traffic. While prompts queue, streams gather on few workers, since a worker
without any computes prompts at full speed. While none do, streams spread and steps get shorter.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from statistics import fmean

from disagg_api.spec import ROLES
from disagg_router.dispatch.paths import Why
from disagg_router.dispatch.placement import (
    BY_CACHE,
    COMPUTED_TOKEN,
    Placement,
    PlacementPolicy,
    scattered,
)
from disagg_router.dispatch.sources import MIN_FETCH_TOKENS, lenders
from disagg_router.dispatch.worker import Worker

# How many workers are compared for their load, and how many more sources for the best few of them.
BY_LOAD = 8
FINALISTS, SOURCES = 3, 4
# A second that is spread over an answer's tokens, against one before its first token. It grows by
# this power of how much slower than a lone stream they are already.
STREAM_WEIGHT = 0.01
SLOWDOWN_POWER = 4
# Streams are gathered only while a worker usually has more prompts than this.
CALM_PROMPTS = 1.5
# Work of the other role must be this much cheaper, so that noise does not move it.
OTHER_ROLE = 1.1
FULL_POOL = 0.9


class ByLearnedCosts(PlacementPolicy):
    choices = BY_LOAD

    def _cache_candidates(self) -> Iterable[Worker]:
        return self._holders

    @cached_property
    def _holders(self) -> list[Worker]:
        start = scattered(self._turn)
        return [w for role in ROLES for w in islice(self._match.best(role, start), BY_CACHE)]

    def _walk(self, workers: Sequence[Worker]) -> Iterator[Worker]:
        # Neighbours by address tend to have one role, so a run of them would be no sample.
        total, start = len(workers), scattered(self._turn)
        stride = max(1, total // BY_LOAD)
        places = (p for first in range(stride) for p in range(first, total, stride))
        return (workers[(start + place) % total] for place in places)

    def _options(self, decodes: Iterable[Worker]) -> Iterator[Placement]:
        """Each worker on its own. `_best` adds the hand-offs."""
        for decode in decodes:
            if self._may_decode(decode):
                cost = self._stream_cost(decode) + self._prompt_cost(decode)
                yield Placement(decode, None, decode, self._cached(decode), cost, Why.CHEAPER)

    def _faults(self, option: Placement) -> tuple[int, bool]:
        return self._failed_on.count(option.decode.incarnation.id), False

    def _best(self, options: Sequence[Placement]) -> Placement:
        alone = {option.decode: option for option in options}
        standing = {
            d: (self._faults(o), *self._crowding(d), self._is_spare(d)) for d, o in alone.items()
        }
        least = min(standing.values())
        decodes = [decode for decode in alone if standing[decode] == least]
        best = min((alone[decode] for decode in decodes), key=_rank)
        # The best on its own is among them for its cache, which also shortens a transfer.
        finalists = sorted(decodes, key=lambda d: (self._stream_cost(d), d.last_attempt))
        finalists = [*dict.fromkeys([*finalists[:FINALISTS], best.decode])]
        handoffs = [h for decode in finalists for h in self._handoffs(decode, [*alone])]
        if handoffs and (handoff := min(handoffs, key=_rank)).cost <= best.cost:
            best = handoff
        elif not handoffs:
            best = best._replace(why=self._why_no_handoff(best.decode))
        backlog = fmean(worker.backlog.estimate for worker in alone)
        self._costs.record_placement(self._length - best.cached_tokens, backlog)
        return best

    def _handoffs(self, decode: Worker, seen: Sequence[Worker]) -> Iterator[Placement]:
        missing = self._length - 1 - self._cached(decode)
        if not self._hands_off or missing <= self._local_tokens:
            return
        is_known = self._costs.handoff.is_known(self._now)
        cost = self._stream_cost(decode) + self._costs.handoff.seconds(missing, self._now)
        sampled = islice(self._usable_prefills(decode, self._walk(decode.sources)), SOURCES)
        for source in dict.fromkeys(
            [*self._usable_prefills(decode, [*self._holders, *seen]), *sampled]
        ):
            if source in decode.neighbours:
                # It can gain nothing, but on an idle device it shows that hand-offs work.
                if is_known or any(map(_work, (decode, *decode.neighbours))):
                    continue
            elif any(self._crowding(source)):
                continue
            why = Why.CHEAPER if is_known else Why.UNMEASURED
            total = cost + self._prompt_cost(source)
            yield Placement(decode, source, source, self._cached(source), total, why)

    def _why_no_handoff(self, decode: Worker) -> Why:
        if self._length - 1 - self._cached(decode) <= self._local_tokens:
            return Why.CACHED
        usable = self._usable_prefills(decode, decode.sources) if self._hands_off else iter(())
        if (source := next(usable, None)) is None:
            return Why.FALLBACK
        return Why.SHARED_DEVICE if source in decode.neighbours else Why.CHEAPER

    def _crowding(self, worker: Worker) -> tuple[bool, bool]:
        """Whether it is full, and whether a busier worker on its device has room. A second busy
        worker only slows the first, since each reads all the weights for every step."""
        is_second = any(
            _work(other) > _work(worker) and other.is_ready and not self._is_full(other)
            for other in worker.neighbours
        )
        return self._is_full(worker), is_second

    def _is_spare(self, worker: Worker) -> bool:
        """Whether it is an idle prefill worker with a decode worker on its device. Were the two to
        take turns, each would pay for its pool's first use, and have half of the prefixes."""
        if worker.endpoint.role == "decode" or _work(worker):
            return False
        return any(n.endpoint.role == "decode" and n.is_ready for n in worker.neighbours)

    def _is_full(self, worker: Worker) -> bool:
        if worker.requests.estimate >= worker.info.max_batch_size:
            return True
        load = worker.load
        growth = (worker.context.estimate + self._length) / max(load.context_tokens, self._length)
        return load.kv_held * growth > FULL_POOL * load.kv_total

    # ---- Prices ----

    @cached_property
    def _prices(self) -> dict[tuple[Worker, str], float]:
        return {}

    def _prompt_cost(self, worker: Worker) -> float:
        if (cost := self._prices.get((worker, "prefill"))) is None:
            costs, cached = self._costs, self._cached(worker)
            token_cost = COMPUTED_TOKEN * costs.compute_s(worker, 1)
            token_cost += self._stream_weight(worker) * worker.streams * costs.step(worker).token_s
            cost = costs.wait_s(worker) + (self._length - cached) * token_cost
            if (fetched := self._on_a_peer(worker, cached) - cached) >= MIN_FETCH_TOKENS:
                # Were an unmeasured fetch free, no cache would draw a request.
                cost -= max(0.0, fetched * token_cost - costs.fetch.likely_s(fetched))
            cost = self._keep(worker, "prefill", cost)
        return cost

    def _on_a_peer(self, worker: Worker, cached: int) -> int:
        """The prefix that the worker would fetch, unless it is still being computed."""
        match = self._match
        for tokens, holder in islice(lenders(match, worker, cached), 1):
            if match.source.is_reported(holder, self._generation.prompt, tokens):
                return min(tokens, self._length - 1)
        return cached

    def _stream_cost(self, worker: Worker) -> float:
        if (cost := self._prices.get((worker, "decode"))) is None:
            costs, streams = self._costs, worker.streams
            step = costs.step(worker)
            step_s = step.of(streams + 1)
            cost = self._stream_weight(worker) * (step_s + streams * step.row_s)
            # Streams share the blame for the time that their worker does not give to prompts.
            queued = max(0.0, costs.queued_prompts - CALM_PROMPTS)
            cost += queued * costs.prompt_speed_lost(worker) * step_s / (streams + 1)
            left = self._generation.max_tokens - len(self._generation.tokens)
            cost = self._keep(worker, "decode", cost * min(left, costs.answer_tokens))
        return cost

    def _stream_weight(self, worker: Worker) -> float:
        step = self._costs.step(worker)
        return STREAM_WEIGHT * (step.of(worker.streams + 1) / step.of(1)) ** SLOWDOWN_POWER

    def _keep(self, worker: Worker, role: str, cost: float) -> float:
        cost *= 1 if worker.endpoint.role == role else OTHER_ROLE
        self._prices[worker, role] = cost
        return cost


def _rank(option: Placement) -> tuple[float, int, int]:
    return option.cost, option.decode.last_attempt, option.computed_on.last_attempt


def _work(worker: Worker) -> float:
    """Orders workers by their streams, and then by whether they have prompts."""
    return worker.streams + (worker.backlog.estimate > 0) / 2
