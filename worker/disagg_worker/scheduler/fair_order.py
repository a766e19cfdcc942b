"""Weighted fair queueing of prompts and decodes, among clients and among each client's requests.

A prompt is ranked by the tokens that its client would hold once it starts, and likewise within the
client. So all get equal tokens, and a short or cached prompt overtakes a long one. Ageing
shrinks a waiting prompt until nothing overtakes it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import TypeVar

from disagg_api.fairness import Ledger, Share
from disagg_worker.core.request import Request

# A fixed cost for every prompt, even a cached one.
OVERHEAD_TOKENS = 16
# A prompt ages by this much of its fair share of the tokens that are served. At 1, the long
# prompts of a steady load would all have aged out by their turn, and no short one could pass.
AGEING_RATE = 0.5
# A client or request is heavy if it has this many times the decoding sequences of another.
HEAVY_RATIO = 4

K = TypeVar("K", bound=Hashable)


def fair_order(prompts: Sequence[Request], held: Ledger[Request], served: int) -> list[Request]:
    """Sorts `prompts`, given oldest first. `served` counts the tokens since the last call."""
    keys: dict[Request, tuple[float, int]] = {}
    clients = _grouped(prompts, lambda request: request.share.client)
    for own, part in zip(clients, _parts(clients, _client_weight), strict=True):
        requests = _grouped(own, lambda request: request.share.request)
        for choices, subpart in zip(requests, _parts(requests, _request_weight), strict=True):
            choices[0].credit += AGEING_RATE * served * part * subpart
            total = held.of_request(choices[0].share)
            for each in choices:
                total += each.share.among_requests(_aged(each))
                keys[each] = total, each.number
        total = held.of_client(own[0].share)
        for each in sorted(own, key=keys.__getitem__):
            total += each.share.among_clients(_aged(each))
            keys[each] = total, each.number
    return sorted(prompts, key=keys.__getitem__)


def fair_decodes(decoding: list[Request], interactive_tokens: int) -> list[Request]:
    """Picks a step's decodes. Beside a light client or request, the heavy ones' sequences take
    turns within about `interactive_tokens`. Equals are never held back."""
    if len(decoding) <= interactive_tokens:
        return decoding
    kept: list[Request] = []
    clients = _grouped(decoding, lambda request: request.share.client)
    for own in _trimmed(clients, interactive_tokens, Share.among_clients):
        requests = _grouped(own, lambda request: request.share.request)
        for choices in _trimmed(requests, interactive_tokens, Share.among_requests):
            kept += choices
    return kept


def _trimmed(
    groups: list[list[Request]], num_tokens: int, weigh: Callable[[Share, float], float]
) -> list[list[Request]]:
    sizes = [sum(weigh(each.share, 1) for each in group) for group in groups]
    least = HEAVY_RATIO * min(sizes)
    heavy = sum(size > least for size in sizes)
    return [
        sorted(group, key=attrgetter("last_step"))[
            : max(num_tokens // heavy, int(len(group) * least / size), 1)
        ]
        if size > least
        else group
        for group, size in zip(groups, sizes, strict=True)
    ]


def _aged(request: Request) -> float:
    """Returns its cost after ageing, above 0 so that the sums keep a client's prompts in order."""
    return max(1.0, (request.uncached or 0) + OVERHEAD_TOKENS - request.credit)


def _grouped(requests: Iterable[Request], key: Callable[[Request], K]) -> list[list[Request]]:
    groups: defaultdict[K, list[Request]] = defaultdict(list)
    for request in requests:
        groups[key(request)].append(request)
    return list(groups.values())


def _parts(groups: Sequence[list[Request]], weigh: Callable[[Request], float]) -> list[float]:
    weights = [max(map(weigh, group)) for group in groups]
    total = sum(weights)
    return [weight / total for weight in weights]


def _client_weight(request: Request) -> float:
    return 1 / request.share.among_clients(1)


def _request_weight(request: Request) -> float:
    return 1 / request.share.among_requests(1)
