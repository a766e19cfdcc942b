"""The fleet's topology: ready workers, prefill-decode pairs, the served model, and health.

Every router derives the same answers, with no coordination. Each decode worker pairs with an evenly
spread window of the prefill workers, which shifts only a little when one comes or goes. If workers
have different files, the model is that of the incumbent: the decode worker that loaded first.
Under `router.split: auto`, each worker also pairs with a few whose role is not to send to it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from disagg_api.sizes import ceil_div
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.retries import RETURN_S
from disagg_router.dispatch.worker import State, Worker

# Prefill peers for each decode worker. More if a prefill worker would have only one peer.
PEERS = 16
# Under `split: auto`, a worker's further sources of each role.
SPARE_SOURCES = 8


class ReadyWorkers(NamedTuple):
    """The workers that are in discovery, and the ready ones of each role, by address."""

    listed: Sequence[Worker] = ()
    decodes: Sequence[Worker] = ()
    prefills: Sequence[Worker] = ()
    # Whether the router chooses between a hand-off and none, and who may then decode.
    is_pooled: bool = False
    decoding_prefills: Sequence[Worker] = ()

    @property
    def decoders(self) -> list[Worker]:
        return [*self.decodes, *self.decoding_prefills]

    def pooled(self, served: pb.ModelSource) -> "ReadyWorkers":
        """Lets the roles take each other's work, if they can. `served` is the latest model."""
        if not all(decode.info.takes_both_roles for decode in self.decodes):
            return self
        able = [prefill for prefill in self.prefills if prefill.info.takes_both_roles]
        if self.decodes:
            fingerprints = {decode.fingerprint for decode in self.decodes}
            able = [prefill for prefill in able if prefill.fingerprint in fingerprints]
        elif able and not served.weights:
            served = min((p.info.source for p in able), key=lambda source: source.loaded_at)
        able = [prefill for prefill in able if _has_files(prefill, served)]
        return self._replace(is_pooled=bool(self.decodes or able), decoding_prefills=able)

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
            decode.peers = ring[start : start + width]
            for prefill in decode.peers:
                prefill.peers.append(decode)
        _assign_sources(ready_workers, decodes, prefills)


def _assign_sources(
    ready_workers: ReadyWorkers, decodes: list[Worker], prefills: list[Worker]
) -> None:
    for place, decode in enumerate(decodes):
        spares = _following(decodes, place) if ready_workers.is_pooled else []
        decode.pair_with(decode.peers + spares)
    decoding = set(ready_workers.decoding_prefills)
    for place, prefill in enumerate(prefills):
        if prefill in decoding:
            prefill.pair_with(_following(prefills, place) + prefill.peers[:SPARE_SOURCES])
        elif prefill.sources:
            prefill.pair_with([])


def _following(ring: Sequence[Worker], place: int) -> list[Worker]:
    count = min(SPARE_SOURCES, len(ring) - 1)
    return [ring[(place + step) % len(ring)] for step in range(1, count + 1)]


def assign_neighbours(ready_workers: ReadyWorkers) -> None:
    devices: dict[str, list[Worker]] = defaultdict(list)
    for worker in (*ready_workers.decodes, *ready_workers.prefills):
        devices[worker.info.device_id].append(worker)
    for device, workers in devices.items():
        for worker in workers:
            worker.neighbours = [w for w in workers if w is not worker] if device else []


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
        if not _has_files(decode, source) and decode.state is State.READY:
            what = "weights" if theirs.weights != source.weights else "tokenizer files"
            decode.excluded = (
                f"it has loaded other {what} than the deployment serves; restart the other "
                "workers to serve the new ones, or put the old ones back and restart this one"
            )
        else:
            decode.excluded = ""


def _has_files(worker: Worker, source: pb.ModelSource) -> bool:
    theirs = worker.info.source
    is_same = (theirs.weights, theirs.tokenizer) == (source.weights, source.tokenizer)
    return is_same or not source.weights


def _loaded_decodes(workers: Iterable[Worker]) -> Iterator[Worker]:
    return (w for w in workers if w.endpoint.role == "decode" and w.info.source.weights)


# Once a decode worker is ready, how long start-up waits for workers that are missing or failing,
# and for those that are visibly on their way.
MISSING_WAIT_S = 15.0
LOADING_WAIT_S = 120.0


class Health(NamedTuple):
    state: State
    detail: str = ""

    @property
    def is_serving(self) -> bool:
        return self.state in (State.READY, State.DEGRADED)

    @property
    def is_holding(self) -> bool:
        return self.state in (State.IDLE, State.WAKING)

    @property
    def takes_requests(self) -> bool:
        return self.is_serving or self.is_holding


def running_health(ready_workers: ReadyWorkers, *, split: bool, allow_local: bool) -> Health:
    """The state once start-up is over."""
    if not ready_workers.decodes:
        reason = _none_ready(ready_workers, "decode")
        if ready_workers.decoding_prefills:
            return Health(State.DEGRADED, f"{reason}; prefill generates the answers itself")
        return Health(State.UNAVAILABLE, reason)
    unpaired = _unpaired(ready_workers) if split else []
    if len(unpaired) < len(ready_workers.decodes):
        # A new worker's trial transfer takes a moment, and placement prefers others meanwhile.
        unpaired = [decode for decode in unpaired if not decode.is_on_trial]
    if unpaired:
        reason = _why_unpaired(unpaired[0], ready_workers)
        if allow_local:
            return Health(State.DEGRADED, f"{reason}; decode computes prompts itself")
        if len(unpaired) == len(ready_workers.decodes):
            return Health(State.UNAVAILABLE, f"{reason}; router.fallback is never")
        return Health(State.DEGRADED, reason)
    for worker in ready_workers.listed:
        restarting = worker.was_ready and worker.state is State.STARTING
        if restarting or worker.excluded or worker.state is State.UNAVAILABLE:
            return Health(State.DEGRADED, _describe(worker))
    return Health(State.READY)


def start_up_obstacle(ready_workers: ReadyWorkers, *, split: bool) -> str | None:
    """Names a worker that is not yet ready and paired, or returns None."""
    if not ready_workers.decodes:
        return _none_ready(ready_workers, "decode")
    for worker in ready_workers.listed:
        if worker.state in (State.STARTING, State.UNAVAILABLE):
            return _describe(worker)
    if split and (unpaired := _unpaired(ready_workers)):
        return _why_unpaired(unpaired[0], ready_workers)
    for decode, prefill in _pairs(ready_workers):
        if not decode.can_receive_from(prefill):
            return _describe_pair(decode, prefill)
    return None


def start_up_patience_s(ready_workers: ReadyWorkers) -> float:
    loading = any(worker.state is State.STARTING for worker in ready_workers.listed)
    on_trial = any(decode.is_on_trial for decode in ready_workers.decodes)
    return LOADING_WAIT_S if loading or on_trial else MISSING_WAIT_S


def handoff_failure(ready_workers: ReadyWorkers) -> str | None:
    """Describes two ready workers that cannot work together, which no pod's probes can show."""
    if outsider := next((worker for worker in ready_workers.listed if worker.excluded), None):
        return _describe(outsider)
    one_of_each_model = {prefill.fingerprint: prefill for prefill in ready_workers.prefills}
    for decode, prefill in product(ready_workers.decodes, one_of_each_model.values()):
        if decode.fingerprint != prefill.fingerprint:
            return f"{prefill} and {decode} have loaded different weights or KV formats"
    for decode, prefill in _pairs(ready_workers):
        if error := decode.pairings.get(prefill.incarnation.id):
            return f"{decode} cannot receive from {prefill}: {error}"
    return None


def _pairs(ready_workers: ReadyWorkers) -> Iterator[tuple[Worker, Worker]]:
    return ((decode, prefill) for decode in ready_workers.decodes for prefill in decode.peers)


def _unpaired(ready_workers: ReadyWorkers) -> list[Worker]:
    return [d for d in ready_workers.decodes if not any(map(d.can_receive_from, d.peers))]


def _why_unpaired(decode: Worker, ready_workers: ReadyWorkers) -> str:
    if not ready_workers.prefills:
        return _none_ready(ready_workers, "prefill")
    return _describe_pair(decode, (decode.peers or ready_workers.prefills)[0])


def _describe_pair(decode: Worker, prefill: Worker) -> str:
    if decode.fingerprint != prefill.fingerprint:
        return f"{decode} and {prefill} differ in weights, config or KV format; restart the older"
    error = decode.pairings.get(prefill.incarnation.id)
    outcome = f"failed: {error}" if error else "has not ended"
    return f"the trial transfer from {prefill} to {decode} {outcome}"


def _none_ready(ready_workers: ReadyWorkers, role: str) -> str:
    for worker in ready_workers.listed:
        if worker.endpoint.role == role:
            return f"no {role} worker is ready: {_describe(worker)}"
    return f"no {role} worker has been found"


def _describe(worker: Worker) -> str:
    if worker.excluded:
        return f"{worker} is not used ({worker.excluded})"
    return f"{worker} is {worker.state}" + (f" ({worker.detail})" if worker.detail else "")
