"""What runs for one deployment, read from its objects and pods.

Readiness is judged from pods, as some LeaderWorkerSet releases count a group as ready while its
followers are not.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from disagg_api.kubernetes import (
    GROUP_INDEX_LABEL,
    MODEL_LABEL,
    REVISION_LABEL,
    ROLE_LABEL,
    Object,
    has_ended,
    labels_of,
)
from disagg_api.rpc import join_address
from disagg_operator.plan.problems import Problem, problem_of, refusal_of
from disagg_operator.resources.children import NEEDS_PREFILL_LABEL, ROUTER
from disagg_operator.resources.kinds import DEPLOYMENT, LEADER_WORKER_SET, SCALER, STATEFUL_SET, Key
from disagg_operator.resources.owner import Owner
from disagg_operator.resources.pods import ROUTER_PORT


def is_leaving(item: Object) -> bool:
    return "deletionTimestamp" in item["metadata"]


def is_ready(pod: Object) -> bool:
    conditions = pod.get("status", {}).get("conditions", ())
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
    return ready and not is_leaving(pod)


def revision_of(item: Object) -> str:
    return labels_of(item).get(REVISION_LABEL, "")


def router_address_of(pod: Object) -> str | None:
    host = pod.get("status", {}).get("podIP")
    return join_address(host, ROUTER_PORT) if host else None


def _model_of(item: Object) -> str:
    return labels_of(item).get(MODEL_LABEL, "")


@dataclass(frozen=True)
class WorkerSet:
    """The LeaderWorkerSet of one role and revision. Scale-down removes its highest index."""

    name: str
    role: str
    revision: str
    model: str
    replicas: int
    # Groups that have any pod, even a draining one.
    present: frozenset[int] = frozenset()
    ready: frozenset[int] = frozenset()
    # Groups that fail in a way that waiting will not mend.
    broken: frozenset[int] = frozenset()
    # Groups that are not ready, with nothing known to be wrong.
    starting: frozenset[int] = frozenset()
    # Groups for which no node has room.
    unschedulable: frozenset[int] = frozenset()
    # Groups that have a leader and lack another pod.
    partial: frozenset[int] = frozenset()
    # Why the pods that are lacking cannot be made, if that is known.
    refusal: Problem | None = None

    @property
    def missing(self) -> frozenset[int]:
        return frozenset(range(self.replicas)) - self.present

    @property
    def crowded_out(self) -> int:
        """Number of groups that wait for capacity, on the nodes or in a quota."""
        is_over_quota = self.refusal is not None and self.refusal.is_for_room
        return len(self.unschedulable.union(self.missing | self.partial if is_over_quota else ()))

    @property
    def placed(self) -> int:
        return self.footprint - self.crowded_out

    @property
    def footprint(self) -> int:
        return len(self.present.union(range(self.replicas)))

    @property
    def gaps(self) -> int:
        """Number of groups that are down and have a lower index than a ready one."""
        return len(frozenset(range(max(self.ready, default=0))) - self.ready - self.starting)


@dataclass(frozen=True)
class Routers:
    # The model that the routers' Deployment is set to, if there is one.
    model: str | None
    # That model, and those of all router pods, draining or not.
    models_in_use: frozenset[str]
    ready_models: frozenset[str]
    need_prefill: bool


@dataclass(frozen=True)
class Observed:
    owner: Owner
    # Objects with our label or with a name that we want. Some may belong to others.
    objects: dict[Key, Object] = field(default_factory=dict)
    pods: tuple[Object, ...] = ()
    has_leader_worker_set_crd: bool = True
    # The namespace's warning Events. They are read only while `is_waiting`.
    warnings: tuple[Object, ...] = ()
    # A router's report of failing KV transfers. It is asked only while nothing `is_waiting`.
    handoff_failure: str | None = None
    is_router_silent: bool = False

    @property
    def is_waiting(self) -> bool:
        """Whether some pod is not there yet, or not ready."""
        pods = (pod for pod in self.pods if not (has_ended(pod) or is_leaving(pod)))
        return not all(map(is_ready, pods)) or any(each.missing for each in self.worker_sets)

    def has_workers_older_than(self, revision: str) -> bool:
        return any(each.revision != revision for each in self.worker_sets)

    def scaler(self, role: str) -> Object | None:
        item = self.objects.get((SCALER.name, self.owner.child_name(role)))
        return item if item and self.owner.owns(item) else None

    def count(self, role: str, revision: str | None = None) -> int:
        if role == ROUTER:
            return len(self.pods_of(role, revision))
        return sum(len(each.present) for each in self.sets_of(role, revision))

    def ready_count(self, role: str, revision: str | None = None) -> int:
        if role == ROUTER:
            return sum(map(is_ready, self.pods_of(role, revision)))
        return sum(len(each.ready) for each in self.sets_of(role, revision))

    def sets_of(self, role: str, revision: str | None = None) -> list[WorkerSet]:
        sets = (each for each in self.worker_sets if each.role == role)
        return [each for each in sets if revision in (None, each.revision)]

    def owned(self, kind: str) -> list[Object]:
        items = self.objects.values()
        return [item for item in items if item["kind"] == kind and self.owner.owns(item)]

    def pods_of(self, role: str, revision: str | None = None) -> list[Object]:
        return [
            pod
            for pod in self.pods
            if labels_of(pod).get(ROLE_LABEL) == role
            and revision in (None, revision_of(pod))
            and not has_ended(pod)
        ]

    @property
    def router_deployment(self) -> Object | None:
        return next(iter(self.owned(DEPLOYMENT.name)), None)

    @property
    def router_addresses(self) -> list[str]:
        """Router addresses, ready ones first, including those that are draining."""
        pods = sorted(self.pods_of(ROUTER), key=is_ready, reverse=True)
        return [*filter(None, map(router_address_of, pods))]

    @property
    def routers(self) -> Routers:
        deployment, pods = self.router_deployment, self.pods_of(ROUTER)
        sources = [*pods, deployment] if deployment else pods
        return Routers(
            model=_model_of(deployment) if deployment else None,
            models_in_use=frozenset(map(_model_of, sources)),
            ready_models=frozenset(_model_of(pod) for pod in pods if is_ready(pod)),
            need_prefill=any(NEEDS_PREFILL_LABEL in labels_of(each) for each in sources),
        )

    @cached_property
    def worker_sets(self) -> list[WorkerSet]:
        return [self._worker_set(item) for item in self.owned(LEADER_WORKER_SET.name)]

    def _worker_set(self, item: Object) -> WorkerSet:
        role, revision = labels_of(item).get(ROLE_LABEL, ""), revision_of(item)
        size = item["spec"]["leaderWorkerTemplate"]["size"]
        replicas = 0 if is_leaving(item) else item["spec"]["replicas"]
        groups = _by_group(self.pods_of(role, revision))
        wanted = {index: pods for index, pods in groups.items() if index < replicas}
        name = item["metadata"]["name"]

        def having(trait: Callable[[Problem], bool]) -> frozenset[int]:
            return frozenset(
                index
                for index, pods in wanted.items()
                if any(map(trait, filter(None, map(problem_of, pods))))
            )

        ready = frozenset(i for i, pods in wanted.items() if sum(map(is_ready, pods)) >= size)
        staying = frozenset(i for i, pods in wanted.items() if not any(map(is_leaving, pods)))
        partial = frozenset(i for i in staying if len(wanted[i]) < size)
        # One StatefulSet makes the leaders, and one for each group makes its other pods.
        makers = [(STATEFUL_SET.name, f"{name}-{index}") for index in partial]
        if partial or len(wanted) < replicas:
            makers += ((kind.name, name) for kind in (STATEFUL_SET, LEADER_WORKER_SET))
        refusal = refusal_of(makers, self.warnings)
        return WorkerSet(
            name=name,
            role=role,
            revision=revision,
            model=_model_of(item),
            replicas=replicas,
            present=frozenset(groups),
            ready=ready,
            starting=staying - ready - having(lambda _: True) - (partial if refusal else set()),
            broken=having(lambda problem: problem.is_lasting),
            unschedulable=having(lambda problem: problem.is_for_room),
            partial=partial,
            refusal=refusal,
        )


def _by_group(pods: Iterable[Object]) -> dict[int, list[Object]]:
    groups = defaultdict(list)
    for pod in pods:
        index = labels_of(pod).get(GROUP_INDEX_LABEL, "")
        if index.isdecimal():
            groups[int(index)].append(pod)
    return groups
