"""Preemption by recomputation: which request gives up its blocks, and when none should."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence

from disagg_api.fairness import Ledger, Share
from disagg_worker.core.request import PREEMPTIBLE, RUNNING, Request


def for_blocks(requester: Request, blocks: int, holders: Collection[Request]) -> Request | None:
    """Picks a victim well over its fair share, for a waiting request within its own."""
    ledger = Ledger((each, each.share, each.held_blocks) for each in holders)
    return ledger.to_preempt(requester.share, blocks, is_preemptible)


def for_growth(grower: Request, holders: Collection[Request]) -> Request | None:
    """Picks a victim for a decode that needs a block, or None if `grower` itself should wait."""
    candidates = [each for each in holders if is_preemptible(each)]
    if grower.has_begun:
        # A running stream comes before a prompt, once, unless the prompt's client has far less.
        blocks = Ledger((each, each.share, each.held_blocks) for each in holders)
        for each in reversed(candidates):
            is_comparable = 2 * blocks.of_client(each.share) >= blocks.of_client(grower.share)
            if not each.has_begun and not each.preemptions and is_comparable:
                return each
    heavy = _heavy(candidates, lambda share: share.client, Share.among_clients)
    heavy = _heavy(heavy, lambda share: (share.client, share.request), Share.among_requests)
    if heavy and heavy[-1] is not grower:
        return heavy[-1]
    # Requests that wait for a batch slot may be waiting for this one's.
    others = [each for each in candidates if each is not grower]
    return others[-1] if others and all(each.state is not RUNNING for each in others) else None


def is_preemptible(request: Request) -> bool:
    return request.params is not None and request.state in PREEMPTIBLE


def _heavy(
    requests: Sequence[Request],
    holder_of: Callable[[Share], Hashable],
    weigh: Callable[[Share, float], float],
) -> list[Request]:
    """Returns the requests of holders with at least half the blocks of the largest. Each preemption
    halves a request's weight, so that a long one is not the victim for ever."""
    totals: defaultdict[Hashable, float] = defaultdict(float)
    for each in requests:
        discounted = each.held_blocks * 0.5**each.preemptions
        totals[holder_of(each.share)] += weigh(each.share, discounted)
    most = max(totals.values(), default=0.0)
    return [each for each in requests if 2 * totals[holder_of(each.share)] >= most]
