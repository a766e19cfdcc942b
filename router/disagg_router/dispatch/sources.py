"""Names the peers from whose caches a request's workers fetch KV, where that beats computing it.

A source is a hint. The worker checks it against its real cache, and the source's, and computes
whatever does not come in time.
"""

from collections.abc import Iterator
from itertools import islice

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.costs import Costs
from disagg_router.dispatch.placement import COMPUTED_TOKEN
from disagg_router.dispatch.prefix_index import PrefixMatch
from disagg_router.dispatch.worker import State, Worker

# Fewer ride along in a step for less than a fetch's messages cost.
MIN_FETCH_TOKENS = 16
# A request waits for its fetch this long, and longer for each token.
PATIENCE_S = 2.0
PATIENCE_PER_TOKEN_S = 0.0005
# Only so many of the longest prefixes are tried.
CANDIDATES = 8


class Sources:
    """Names the sources of one attempt."""

    def __init__(self, match: PrefixMatch, costs: Costs, now: float, left_s: float) -> None:
        """`left_s` is how long the request may still wait before it is refused."""
        self._match, self._costs, self._now = match, costs, now
        # Both of its workers may wait for a source, and it must still have time to be computed.
        self._most_s = left_s / 4

    def name(
        self, submit: pb.Submit, decode: Worker, prefill: Worker | None, left: Worker | None
    ) -> None:
        """Sets the submit's sources. `left` is the worker that gave the answer's last token."""
        match, most = self._match, len(submit.token_ids) - 1
        hands_off_alike = prefill is not None and _rounds_alike(decode, prefill)
        if left is not None and _can_lend(left, decode):
            # This is the very KV that the answer was using, however its worker rounds. It is not
            # priced, since the router chose to move the answer, or had to, counting on it.
            self._fill(submit.source, left, most, 1)
        elif prefill is None or hands_off_alike:
            # What the prefill worker has comes with the hand-off.
            at_hand = max(match.tokens_on(decode), match.tokens_on(prefill) if prefill else 0)
            self._name_longest(submit.source, decode, at_hand)
        if prefill is not None and hands_off_alike:
            # It knows best what it has, such as an earlier turn's answer, so this needs no index.
            self._name(submit.prefill_source, prefill, decode, most)
        elif prefill is not None:
            self._name_longest(submit.prefill_source, prefill, match.tokens_on(prefill))

    def _name_longest(self, field: pb.Source, taker: Worker, at_hand: int) -> None:
        for tokens, holder in islice(lenders(self._match, taker, at_hand), 1):
            self._name(field, taker, holder, tokens)

    def _name(self, field: pb.Source, taker: Worker, source: Worker, tokens: int) -> None:
        # The worker knows how many it lacks, so it is told the fewest that are worth a fetch.
        sizes = (min(1 << power, tokens) for power in range(tokens.bit_length() + 1))
        if fewest := next((n for n in sizes if self._is_cheaper_to_fetch(taker, n)), 0):
            self._fill(field, source, tokens, fewest)

    def _fill(self, field: pb.Source, source: Worker, tokens: int, fewest: int) -> None:
        field.peer.CopyFrom(source.as_peer())
        field.tokens, field.min_tokens = tokens, fewest
        field.limit_s = min(PATIENCE_S + PATIENCE_PER_TOKEN_S * tokens, self._most_s)

    def _is_cheaper_to_fetch(self, taker: Worker, tokens: int) -> bool:
        if tokens < MIN_FETCH_TOKENS:
            return False
        compute_s = COMPUTED_TOKEN * self._costs.compute_s(taker, tokens)
        return self._costs.fetch.seconds(tokens, self._now) <= compute_s


def lenders(match: PrefixMatch, taker: Worker, at_hand: int) -> Iterator[tuple[int, Worker]]:
    """Yields the peers from which `taker` could fetch a longer prefix, each with its tokens."""
    for tokens, holder in islice(match.longer_than(at_hand), CANDIDATES):
        if _rounds_alike(holder, taker) and _can_lend(holder, taker):
            yield tokens, holder


def _can_lend(source: Worker, taker: Worker) -> bool:
    return (
        source is not taker
        and source.state in (State.READY, State.DRAINING)
        and source.fingerprint == taker.fingerprint
        and bool(source.info.rounding)
    )


def _rounds_alike(one: Worker, other: Worker) -> bool:
    """Whether either's KV is what the other would have computed, so that no token changes."""
    return one.info.rounding == other.info.rounding != ""
