"""The deployment's state, and the reason for it, as a pure function of its workers."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from disagg_router.dispatch.topology import Roster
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


def running_health(roster: Roster, *, split: bool, allow_local: bool) -> Health:
    """The state once start-up is over."""
    if not roster.decodes:
        return Health(State.UNAVAILABLE, _none_ready(roster, "decode"))
    unpaired = _unpaired(roster) if split else []
    if len(unpaired) < len(roster.decodes):
        # A newcomer's first trial takes a moment, and placement prefers the others meanwhile.
        unpaired = [decode for decode in unpaired if not decode.is_on_trial]
    if unpaired:
        reason = _why_unpaired(unpaired[0], roster)
        if allow_local:
            return Health(State.DEGRADED, f"{reason}; decode computes prompts itself")
        if len(unpaired) == len(roster.decodes):
            return Health(State.UNAVAILABLE, f"{reason}; router.fallback is never")
        return Health(State.DEGRADED, reason)
    for worker in roster.listed:
        restarting = worker.was_ready and worker.state is State.STARTING
        if restarting or worker.held_out or worker.state is State.UNAVAILABLE:
            return Health(State.DEGRADED, _describe(worker))
    return Health(State.READY)


def start_up_obstacle(roster: Roster, *, split: bool) -> str | None:
    """Why not every known worker is ready and paired, if that is so."""
    if not roster.decodes:
        return _none_ready(roster, "decode")
    for worker in roster.listed:
        if worker.state in (State.STARTING, State.UNAVAILABLE):
            return _describe(worker)
    if split and (unpaired := _unpaired(roster)):
        return _why_unpaired(unpaired[0], roster)
    for decode, prefill in _pairs(roster):
        if not decode.can_receive_from(prefill):
            return _describe_pair(decode, prefill)
    return None


def start_up_patience_s(roster: Roster) -> float:
    loading = any(worker.state is State.STARTING for worker in roster.listed)
    on_trial = any(decode.is_on_trial for decode in roster.decodes)
    return LOADING_WAIT_S if loading or on_trial else MISSING_WAIT_S


def handoff_failure(roster: Roster) -> str | None:
    """What no pod's own probes can show: two ready workers that cannot work together."""
    if outsider := next((worker for worker in roster.listed if worker.held_out), None):
        return _describe(outsider)
    one_of_each_model = {prefill.fingerprint: prefill for prefill in roster.prefills}
    for decode, prefill in product(roster.decodes, one_of_each_model.values()):
        if decode.fingerprint != prefill.fingerprint:
            return f"{prefill} and {decode} have loaded different weights or KV formats"
    for decode, prefill in _pairs(roster):
        if error := decode.pairings.get(prefill.life.incarnation):
            return f"{decode} cannot receive from {prefill}: {error}"
    return None


def _pairs(roster: Roster) -> Iterator[tuple[Worker, Worker]]:
    return ((decode, prefill) for decode in roster.decodes for prefill in decode.peers)


def _unpaired(roster: Roster) -> list[Worker]:
    return [d for d in roster.decodes if not any(map(d.can_receive_from, d.peers))]


def _why_unpaired(decode: Worker, roster: Roster) -> str:
    if not roster.prefills:
        return _none_ready(roster, "prefill")
    return _describe_pair(decode, (decode.peers or roster.prefills)[0])


def _describe_pair(decode: Worker, prefill: Worker) -> str:
    if decode.fingerprint != prefill.fingerprint:
        return f"{decode} and {prefill} differ in weights, config or KV format; restart the older"
    error = decode.pairings.get(prefill.life.incarnation)
    outcome = f"failed: {error}" if error else "has not ended"
    return f"the trial transfer from {prefill} to {decode} {outcome}"


def _none_ready(roster: Roster, role: str) -> str:
    for worker in roster.listed:
        if worker.endpoint.role == role:
            return f"no {role} worker is ready: {_describe(worker)}"
    return f"no {role} worker has been found"


def _describe(worker: Worker) -> str:
    if worker.held_out:
        return f"{worker} is not used ({worker.held_out})"
    return f"{worker} is {worker.state}" + (f" ({worker.detail})" if worker.detail else "")
