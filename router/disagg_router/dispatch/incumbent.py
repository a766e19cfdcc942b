"""Which model a deployment serves when its workers have found different files under one name.

It is that of the decode worker which loaded first, so all routers agree without a word.
"""

from collections.abc import Iterable, Iterator

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.retries import RETURN_S
from disagg_router.dispatch.worker import State, Worker


def incumbent(workers: Iterable[Worker], now: float) -> Worker | None:
    holders = (w for w in _loaded_decodes(workers) if w.listed and now < holds_until(w))
    return min(holders, key=lambda w: (w.info.source.loaded_at, w.endpoint), default=None)


def holds_until(decode: Worker) -> float:
    """One whose connection is cut may be back in a moment, and the model must not flap."""
    if decode.state is State.READY:
        return float("inf")
    lost_at = decode.life.lost_at
    return lost_at + RETURN_S if lost_at is not None and decode.life.fate == "unknown" else 0.0


def hold_out_others(workers: Iterable[Worker], source: pb.ModelSource) -> None:
    for decode in _loaded_decodes(workers):
        theirs = decode.info.source
        differs = (theirs.weights, theirs.tokenizer) != (source.weights, source.tokenizer)
        if differs and source.weights and decode.state is State.READY:
            what = "weights" if theirs.weights != source.weights else "tokenizer files"
            decode.held_out = (
                f"it has loaded other {what} than the deployment serves; restart the other "
                "workers to serve the new ones, or put the old ones back and restart this one"
            )
        else:
            decode.held_out = ""


def _loaded_decodes(workers: Iterable[Worker]) -> Iterator[Worker]:
    return (w for w in workers if w.endpoint.role == "decode" and w.info.source.weights)
