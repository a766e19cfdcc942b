"""The next step of a rollout, from counts alone.

New workers come up within maxSurge, and old ones go as far as maxUnavailable allows. Routers use
every revision of their own model. When the model changes they switch half-way, and each model
keeps its half of the workers until the last of the old routers has drained.

A surge for which the cluster has no room is done without, if maxUnavailable allows a way on.

If the model changes while workers on demand sleep, routers switch at once. A request that reaches
an old router meanwhile gets a worker of the old model.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from disagg_api.spec import ROLES, RoleName, Spec
from disagg_operator.plan.observed import Routers, WorkerSet


@dataclass(frozen=True)
class Step:
    new: dict[RoleName, int]
    # Replicas by the name of the set.
    old: dict[str, int]
    routers_may_change: bool


def next_step(
    spec: Spec,
    revision: str,
    model: str,
    sets: Sequence[WorkerSet],
    routers: Routers,
    on_demand: Collection[RoleName] = (),
) -> Step:
    by_role = {name: [each for each in sets if each.role == name] for name in ROLES}
    starved = {name for name in ROLES if _is_starved(spec, name, revision, by_role[name])}
    roles = [
        _Role(
            spec,
            name,
            revision,
            model,
            own,
            routers,
            gives_way=bool(starved - {name}),
            is_on_demand=name in on_demand,
        )
        for name, own in by_role.items()
    ]
    # Half of a revision replaces nothing, so no old worker goes until both new roles have worked.
    is_proven = all(role.new.ready or role.wanted == 0 for role in roles)
    has_workers = any(each.model == routers.model and each.replicas for each in by_role["decode"])
    # An earlier switch that never took effect is not worth finishing.
    is_stranded = bool(routers.ready_models) and routers.model not in routers.ready_models
    is_pinned = routers.model != model and has_workers and not is_stranded
    old = {role.name: role.shrunk(is_proven) for role in roles}
    return Step(
        new={role.name: role.grown(old[role.name]) for role in roles},
        old={name: count for counts in old.values() for name, count in counts.items()},
        routers_may_change=not is_pinned or all(role.can_take_routers() for role in roles),
    )


def _is_starved(spec: Spec, name: RoleName, revision: str, sets: Sequence[WorkerSet]) -> bool:
    """Whether the role has scaled down old workers, and finds no capacity for new ones."""
    is_waiting = any(each.crowded_out for each in sets if each.revision == revision)
    is_short = sum(each.placed for each in sets) < spec.role(name).replicas
    return spec.rollout.max_unavailable > 0 and is_waiting and is_short


class _Group(NamedTuple):
    within: WorkerSet
    ordinal: int


class _Role:
    def __init__(
        self,
        spec: Spec,
        name: RoleName,
        revision: str,
        model: str,
        sets: Sequence[WorkerSet],
        routers: Routers,
        *,
        gives_way: bool,
        is_on_demand: bool,
    ) -> None:
        self.name = name
        self.wanted = spec.role(name).replicas
        self._sets = sets
        self._gives_way = gives_way
        current = (each for each in self._sets if each.revision == revision)
        self.new = next(current, WorkerSet("", name, revision, model, replicas=0))
        self._old = [each for each in self._sets if each.revision != revision]
        self._most = self.wanted + spec.rollout.max_surge
        is_cramped = gives_way or (self.new.crowded_out > 0 and spec.rollout.max_unavailable > 0)
        self._places = self.wanted if is_cramped else self._most
        self._half = min(self.wanted, self._places // 2)
        # Whatever maxUnavailable says, the last of several waits for a replacement that works.
        self._fewest = max(self.wanted - spec.rollout.max_unavailable, int(self.wanted > 1))
        self._routed_models = routers.models_in_use
        self._is_on_demand = is_on_demand
        # Prefill is being turned off, and a router that cannot do without it is still there.
        is_off = self.wanted == 0 < spec.decode.replicas and not is_on_demand
        self._keeps_one = is_off and routers.need_prefill

    def grown(self, old: dict[str, int]) -> int:
        if self._keeps_one:
            return min(self.new.replicas, 1)
        room = self._most - sum(each.footprint for each in self._old)
        if len(self.new.ready) == self.new.replicas:
            # These can go only after the ready groups above them, which wait for this room.
            room += sum(each.gaps for each in self._old)
        # After a rollback, groups of this very set may still be draining.
        room -= sum(index >= self.new.replicas for index in self.new.present)
        replicas = min(self.wanted, max(self.new.replicas, room))
        if self._gives_way:
            # This role's surge may have taken the very GPUs that the other one gave up.
            return min(replicas, max(self.wanted - sum(old.values()), self._up_to_last_needed(old)))
        return replicas

    def _up_to_last_needed(self, old: dict[str, int]) -> int:
        """Returns the fewest new replicas that keep the ready groups which the role needs."""
        old_ready = sum(index < old[each.name] for each in self._old for index in each.ready)
        needed = sorted(self.new.ready)[: self.wanted - min(old_ready, self._half)]
        return max(needed, default=-1) + 1

    def can_take_routers(self) -> bool:
        ready = sum(len(each.ready) for each in self._sets if each.model == self.new.model)
        return ready >= min(self.wanted, self._places - self._half)

    def shrunk(self, is_proven: bool) -> dict[str, int]:
        if self._keeps_one:
            return {each.name: min(each.replicas, 1) for each in self._old}
        replicas = {each.name: 0 for each in self._old}
        for within, ordinal in self._kept_groups(is_proven):
            replicas[within.name] = max(replicas[within.name], ordinal + 1)
        return replicas | dict.fromkeys(self._woken_for_routers(), 1)

    def _woken_for_routers(self) -> list[str]:
        """Names a set of each old model that has routers, and was asleep when the model changed."""
        if not (self._is_on_demand and self._half):
            return []
        awake = {self.new.model} | {each.model for each in self._old if each.footprint}
        asleep = self._routed_models - awake
        return [*{each.model: each.name for each in self._old if each.model in asleep}.values()]

    def _kept_groups(self, is_proven: bool) -> list[_Group]:
        # A group that is only restarting keeps its place, in case the new revision never works.
        groups = [
            _Group(each, ordinal)
            for each in self._old
            for ordinal in range(each.replicas)
            if ordinal not in each.broken
        ]
        groups.sort(key=self._usefulness, reverse=True)
        replaced = len(self.new.ready) if is_proven else 0
        if self._gives_way:  # Proven or not, the role may keep no more places than are its own.
            replaced = max(replaced, len(self.new.ready) - (self.wanted - self._fewest))
        held = self._held_for_routers(groups, replaced)
        missing = max(self._fewest - replaced - len(held), 0)
        taken = set(held)
        return held + [group for group in groups if group not in taken][:missing]

    def _held_for_routers(self, groups: list[_Group], replaced: int) -> list[_Group]:
        """Returns the groups that keep each model at half its workers while old routers remain."""
        old_models = self._routed_models - {self.new.model}
        if not old_models:
            return []
        held = [
            group
            for group in groups
            if group.within.model == self.new.model and group.ordinal in group.within.ready
        ][: max(self._half - replaced, 0)]
        for model in old_models:
            held += [group for group in groups if group.within.model == model][: self._half]
        return held

    def _usefulness(self, group: _Group) -> tuple[bool, bool, int]:
        within, ordinal = group
        return ordinal in within.ready, within.model in self._routed_models, len(within.ready)
