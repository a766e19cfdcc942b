"""Tells a role that has been scaled to zero from one whose workers have failed.

A router starts no worker. It holds requests and reports them, and whoever scales the role acts.
"""

from collections.abc import Collection, Iterable

from disagg_api.spec import RoleName
from disagg_router.dispatch.topology import Health, ReadyWorkers
from disagg_router.dispatch.worker import State, Worker


def resting_roles(
    on_demand: Collection[RoleName], workers: ReadyWorkers, *, is_new: bool
) -> list[RoleName]:
    """Returns the roles on demand that have no worker in use, with nothing known to be wrong.

    A router that `is_new` must first reach the workers that there are. Otherwise one that cannot
    would join the Service, and replace one that can.
    """
    return [
        role
        for role in on_demand
        if not _is_in_use(role, workers)
        and not any(_has_failed(w) or (is_new and not w.connected) for w in _of(role, workers))
    ]


def sleeping_health(
    resting: Collection[RoleName], workers: ReadyWorkers, *, allow_local: bool
) -> Health | None:
    """Returns the state if resting roles are all that is missing."""
    if "decode" in resting and workers.decoding_prefills:
        return None if any(map(_has_failed, workers.listed)) else Health(State.READY)
    needed: list[RoleName] = ["decode"] if allow_local else ["decode", "prefill"]
    awaited = [role for role in needed if role in resting]
    if not awaited or not all(role in resting or _is_in_use(role, workers) for role in needed):
        return None
    for role in awaited:
        for worker in _of(role, workers):
            if worker.incarnation.fate != "retired":
                doing = worker.detail or "its trial transfer has not ended"
                return Health(State.WAKING, f"{worker} is starting ({doing})")
    advice = "a request asks for one, and the deployment's Ready condition says if it cannot start"
    return Health(State.IDLE, f"no {awaited[0]} worker runs; {advice}")


def commit_to_wake_with(on_demand: Collection[RoleName], workers: Iterable[Worker]) -> str:
    """While decode sleeps, prefill's commit stands. With a newer one, the two could not pair."""
    sources = [w.info.source for w in workers if w.is_ready and w.endpoint.role == "prefill"]
    oldest = min(sources, key=lambda source: source.loaded_at, default=None)
    return oldest.commit if oldest is not None and "decode" in on_demand else ""


def _is_in_use(role: RoleName, workers: ReadyWorkers) -> bool:
    if role == "decode":
        return bool(workers.decodes)
    are_on_first_trial = bool(workers.decodes) and all(
        decode.peers and not any(peer.incarnation.id in decode.pairings for peer in decode.peers)
        for decode in workers.decodes
    )
    return bool(workers.prefills) and not are_on_first_trial


def _has_failed(worker: Worker) -> bool:
    return worker.was_ready and not worker.is_ready and worker.incarnation.fate != "retired"


def _of(role: RoleName, workers: ReadyWorkers) -> list[Worker]:
    return [worker for worker in workers.listed if worker.endpoint.role == role]
