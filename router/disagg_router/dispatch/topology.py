"""The fleet's topology: the ready workers, their prefill-decode pairs, and the served model.

Every router derives the same answers, with no coordination. Each decode worker pairs with an evenly
spread window of the prefill workers, which shifts only a little when one comes or goes. If workers
have different files, the model is that of the incumbent: the decode worker that loaded first.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from disagg_api.sizes import ceil_div
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.retries import RETURN_S
from disagg_router.dispatch.worker import State, Worker

# Prefill peers for each decode worker. More if a prefill worker would have only one peer.
PEERS = 16


class ReadyWorkers(NamedTuple):
    """The workers that are in discovery, and the ready ones of each role, by address."""

    listed: Sequence[Worker] = ()
    decodes: Sequence[Worker] = ()
    prefills: Sequence[Worker] = ()

    @classmethod
    def of(cls, workers: Sequence[Worker]) -> "ReadyWorkers":
        ready = sorted((w for w in workers if w.is_ready), key=lambda w: w.endpoint.address)
        return cls(
            [w for w in workers if w.listed],
            [w for w in ready if w.endpoint.role == "decode"],
            [w for w in ready if w.endpoint.role == "prefill"],
        )


def assign_peers(ready_workers: ReadyWorkers) -> None:
    models: dict[str, tuple[list[Worker], list[Worker]]] = defaultdict(lambda: ([], []))
    for decode in ready_workers.decodes:
        models[decode.fingerprint][0].append(decode)
    for prefill in ready_workers.prefills:
        models[prefill.fingerprint][1].append(prefill)
        prefill.peers = []
    for decodes, prefills in models.values():
        total, ring = len(prefills), prefills * 2
        for place, decode in enumerate(decodes):
            width = min(total, max(PEERS, 2 * ceil_div(total, len(decodes))))
            start = place * total // len(decodes) if width < total else 0
            decode.pair_with(ring[start : start + width])
            for prefill in decode.peers:
                prefill.peers.append(decode)


def incumbent(workers: Iterable[Worker], now: float) -> Worker | None:
    holders = (w for w in _loaded_decodes(workers) if w.listed and now < holds_until(w))
    return min(holders, key=lambda w: (w.info.source.loaded_at, w.endpoint), default=None)


def holds_until(decode: Worker) -> float:
    """Returns when its claim as incumbent ends. A grace period keeps the model from flapping."""
    if decode.state is State.READY:
        return float("inf")
    lost_at = decode.incarnation.lost_at
    return (
        lost_at + RETURN_S if lost_at is not None and decode.incarnation.fate == "unknown" else 0.0
    )


def exclude_other_models(workers: Iterable[Worker], source: pb.ModelSource) -> None:
    for decode in _loaded_decodes(workers):
        theirs = decode.info.source
        differs = (theirs.weights, theirs.tokenizer) != (source.weights, source.tokenizer)
        if differs and source.weights and decode.state is State.READY:
            what = "weights" if theirs.weights != source.weights else "tokenizer files"
            decode.excluded = (
                f"it has loaded other {what} than the deployment serves; restart the other "
                "workers to serve the new ones, or put the old ones back and restart this one"
            )
        else:
            decode.excluded = ""


def _loaded_decodes(workers: Iterable[Worker]) -> Iterator[Worker]:
    return (w for w in workers if w.endpoint.role == "decode" and w.info.source.weights)
