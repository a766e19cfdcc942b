"""The deployment's state, and the reason for it, as a pure function of its workers."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from disagg_router.dispatch.topology import ReadyWorkers
from disagg_router.dispatch.worker import State, Worker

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


def running_health(ready_workers: ReadyWorkers, *, split: bool, allow_local: bool) -> Health:
    """The state once start-up is over."""
    if not ready_workers.decodes:
        return Health(State.UNAVAILABLE, _none_ready(ready_workers, "decode"))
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
