"""Whole rollouts, played through the planner."""

from collections import Counter
from itertools import groupby

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from disagg_api.spec import ROLES
from tests.support.properties import seeded
from tests.support.simulated_cluster import Cluster, exited, unschedulable, warning

NEW_ENGINE = {"engine": {"maxBatchSize": 7}}
NEW_MODEL = {"model": {"name": "org/second"}}
WORKLOADS = [("LeaderWorkerSet",), ("Deployment",)]
either_change = pytest.mark.parametrize("change", [NEW_ENGINE, NEW_MODEL], ids=["engine", "model"])


def serving(prefill=1, decode=1, **spec):
    cluster = Cluster(prefill={"replicas": prefill}, decode={"replicas": decode}, **spec).settle()
    assert cluster.condition()["status"] == "True"
    return cluster


def insist_on_service(cluster):
    """A router is always ready, and every router that may hold a request has its own workers."""

    def check():
        assert cluster.find("router", "ready")
        had_traffic.update(cluster.find("router", "ready"))
        for router in cluster.find("router"):
            if router in had_traffic:
                for role in ROLES:
                    assert router.model in {pod.model for pod in cluster.find(role, "ready")}

    had_traffic = set()
    cluster.check = check


def assert_rolled_out(cluster):
    assert (cluster.condition()["status"], cluster.condition("Progressing")["status"]) == (
        "True",
        "False",
    )
    revision = cluster.resource["status"]["revision"]
    assert {pod.revision for role in ROLES for pod in cluster.find(role)} == {revision}
    assert len({pod.model for pod in cluster.find()}) == 1
    kinds = Counter(kind for kind, _ in cluster.objects)
    assert (kinds["LeaderWorkerSet"], kinds["ConfigMap"]) == (2, 2)


def insist_on_limits(cluster, wanted, surge, unavailable):
    """At each tick. A role's only worker may be missing, if maxUnavailable says so."""

    def check():
        had_traffic.update(cluster.find("router", "ready"))
        models = {router.model for router in cluster.find("router") if router in had_traffic}
        for role, replicas in wanted.items():
            ready = cluster.find(role, "ready")
            assert len(cluster.find(role)) - len(cluster.find(role, "pending")) <= replicas + surge
            assert len(ready) >= replicas - unavailable
            if replicas > 1 or (replicas and not unavailable):
                assert models <= {pod.model for pod in ready}

    had_traffic = set(cluster.find("router"))
    cluster.check = check


@seeded(30)
@given(
    st.integers(0, 4),
    st.integers(1, 5),
    st.tuples(st.integers(0, 3), st.integers(0, 2)).filter(any),
    st.sampled_from([0, 0, 1, 2, 3, 99]),
    st.sampled_from([NEW_ENGINE, NEW_MODEL]),
    st.none() | st.integers(1, 16),
    st.integers(0, 99),
)
@example(1, 5, (2, 1), 0, NEW_MODEL, 14, 38)
@example(0, 5, (2, 2), 99, NEW_ENGINE, 3, 73)
@example(2, 5, (3, 0), 0, NEW_MODEL, None, 0)
def test_a_rollout_stays_within_its_limits_and_ends_or_says_how_to_make_room(
    prefill, decode, limits, spare_gpus, change, back_after, seed
):
    surge, unavailable = limits
    cluster = serving(
        prefill,
        decode,
        seed=seed,
        gpus=prefill + decode + spare_gpus,
        rollout={"maxSurge": surge, "maxUnavailable": unavailable},
    )
    first_spec = cluster.resource["spec"]
    insist_on_limits(cluster, {"prefill": prefill, "decode": decode}, surge, unavailable)
    cluster.edit(**change)
    if back_after:
        for _ in range(back_after):
            cluster.tick()
        cluster.resource["spec"] = first_spec
    ready = cluster.settle().condition()
    if ready["status"] == "False":
        assert (unavailable, ready["reason"]) == (0, "Unschedulable")
        assert spare_gpus < 2 * surge
        assert ready["message"].endswith("set rollout.maxUnavailable to 1")
        insist_on_limits(cluster, {"prefill": prefill, "decode": decode}, surge, 1)
        cluster.edit(rollout={"maxUnavailable": 1})
    assert_rolled_out(cluster.settle())


@either_change
def test_doing_without_a_surge_that_has_no_room_raises_no_alarm(change):
    cluster = serving(2, 3, gpus=5, rollout={"maxUnavailable": 1})
    cluster.edit(**change)
    assert_rolled_out(cluster.settle())
    assert cluster.events == []


def test_a_surge_beyond_a_quota_is_explained_and_then_done_without():
    cluster = serving(1, 1)
    cluster.edit(**NEW_MODEL)
    cluster.tick()
    new = [pod for pod in cluster.find() if pod.state == "starting"]
    words = 'pods "x" is forbidden: exceeded quota: gpus'
    names = [cluster.pods.pop(pod.name).name.removesuffix("-0") for pod in new]
    cluster.heard = {"warnings": [warning("StatefulSet", n, "FailedCreate", words) for n in names]}

    planned = cluster.plan()
    assert planned.event["reason"] == "Rejected"
    assert planned.event["message"].startswith(f"{words}. The old workers keep their places")
    assert planned.scalings == []
    cluster.edit(rollout={"maxUnavailable": 1})
    assert [replicas for _, replicas in cluster.plan().scalings] == [0, 0]


@either_change
def test_an_only_worker_with_no_spare_gpu_is_down_until_its_replacement_is_up(change):
    cluster = serving(gpus=2, rollout={"maxSurge": 0, "maxUnavailable": 1})
    available = []

    def check():
        assert cluster.find("router", "ready")
        available.append(cluster.condition("Available")["status"])

    cluster.check = check
    cluster.edit(**change)
    assert_rolled_out(cluster.settle())
    assert [status for status, _ in groupby(available)] == ["True", "False", "True"]


@either_change
@pytest.mark.parametrize("unavailable", [1, 5])
def test_with_no_spare_gpu_a_bad_revision_leaves_old_workers_and_is_rolled_back(
    change, unavailable
):
    cluster = serving(2, 2, gpus=4, rollout={"maxSurge": 0, "maxUnavailable": unavailable})
    spec, sets = cluster.resource["spec"], set(cluster.objects)
    insist_on_service(cluster)
    cluster.fault = lambda pod: exited(1, "out of memory")
    cluster.edit(**change)
    assert cluster.settle().condition()["message"].endswith("out of memory")

    cluster.fault = lambda pod: None
    cluster.resource["spec"] = spec
    assert_rolled_out(cluster.settle())
    assert sets.isdisjoint(write[1:] for write in cluster.writes if write[0] == "delete")


@seeded(15)
@given(
    replicas=st.integers(1, 4),
    edits=st.lists(
        st.tuples(st.sampled_from("abc"), st.integers(1, 2), st.integers(0, 9)),
        min_size=1,
        max_size=4,
    ),
    seed=st.integers(0, 99),
)
@example(replicas=1, edits=[("b", 1, 3), ("a", 1, 0)], seed=0)
def test_specs_that_overtake_each_other_never_leave_a_router_without_its_own_model(
    replicas, edits, seed
):
    cluster = serving(replicas, replicas, seed=seed, model={"name": "a"})
    insist_on_service(cluster)
    for model, batch_size, ticks in edits:
        cluster.edit(model={"name": model}, engine={"maxBatchSize": batch_size})
        for _ in range(ticks):
            cluster.tick()
    assert_rolled_out(cluster.settle())


def test_routers_switch_models_only_once_half_of_the_workers_have():
    cluster = serving(6, 6)
    (first,) = {pod.model for pod in cluster.find()}

    def check():
        for router in cluster.find("router", "ready"):
            assert sum(pod.model == router.model for pod in cluster.find("decode", "ready")) >= 3

    cluster.check = check
    cluster.edit(**NEW_MODEL)
    assert cluster.settle().find("router")[0].model != first


@either_change
@pytest.mark.parametrize("role", ROLES)
def test_a_revision_that_never_gets_ready_leaves_the_old_one_serving_and_says_why(change, role):
    cluster = serving(2, 2)
    old, spec = set(cluster.pods), cluster.resource["spec"]
    insist_on_service(cluster)
    cluster.fault = lambda pod: exited(2, "no such tensor") if pod.role == role else None
    cluster.edit(**change)
    cluster.settle()
    assert old <= {pod.name for pod in cluster.find(state="ready")}
    assert cluster.condition()["message"].endswith("no such tensor")
    assert cluster.condition("Available")["status"] == "True"

    cluster.resource["spec"] = spec
    assert_rolled_out(cluster.settle())
    assert set(cluster.pods) == old


@either_change
def test_a_good_spec_takes_the_place_of_a_stuck_one(change):
    cluster = serving(2, 2)
    insist_on_service(cluster)
    cluster.fault = lambda pod: unschedulable()
    cluster.edit(model={"name": "org/huge"})
    cluster.settle()
    cluster.fault = lambda pod: None
    cluster.edit(**{"model": {"name": "org/first"}} | change)
    assert_rolled_out(cluster.settle())


def test_a_router_that_never_gets_ready_keeps_the_old_model_served_until_the_next_spec():
    cluster = serving()
    old = set(cluster.pods)
    insist_on_service(cluster)
    cluster.fault = lambda pod: exited(2, "no tokenizer") if pod.role == "router" else None
    cluster.edit(**NEW_MODEL)
    assert cluster.settle().condition()["reason"] == "RouterFailed"
    assert old <= set(cluster.pods)

    cluster.fault = lambda pod: None
    cluster.edit(model={"name": "org/third"})
    assert_rolled_out(cluster.settle())


def test_a_first_spec_with_a_typo_gives_up_its_gpus_to_the_corrected_one():
    cluster = Cluster()
    cluster.fault = lambda pod: exited(2, "no such model")
    broken = set(cluster.settle().pods)
    cluster.fault = lambda pod: None
    cluster.edit(**NEW_MODEL)
    cluster.tick()
    assert not {pod.name for pod in cluster.find("decode", "starting")} & broken
    assert_rolled_out(cluster.settle())


def test_an_old_worker_that_merely_restarts_keeps_its_place_during_a_stuck_rollout():
    cluster = serving()
    (old,) = cluster.find("decode")
    cluster.fault = lambda pod: unschedulable()
    cluster.edit(**NEW_ENGINE)
    old.failure = exited(1, "stalled")
    cluster.settle()
    old.failure = None
    assert cluster.settle().find("decode", "ready") == [old]


def test_an_old_group_that_is_down_below_a_ready_one_does_not_block_the_rollout():
    cluster = serving(1, 2)
    min(cluster.find("decode"), key=lambda pod: pod.name).failure = unschedulable()
    cluster.settle().edit(**NEW_ENGINE)
    assert_rolled_out(cluster.settle())


@pytest.mark.parametrize("role", [*ROLES, "router"])
def test_scaling_restarts_nothing(role):
    cluster = serving(2, 2, router={"replicas": 2})
    for replicas in (3, 1):
        others = {pod.name for pod in cluster.find() if pod.role != role}
        cluster.writes.clear()
        cluster.edit(**{role: {"replicas": replicas}})
        cluster.settle()
        assert len([write for write in cluster.writes if write[1:2] in WORKLOADS]) == 1
        assert others < set(cluster.pods)
        assert len(cluster.find(role, "ready")) == replicas


def test_parking_both_roles_and_coming_back_keeps_the_router():
    cluster = serving()
    routers = cluster.find("router")
    cluster.edit(prefill={"replicas": 0}, decode={"replicas": 0})
    assert cluster.settle().condition()["reason"] == "ScaledToZero"
    assert cluster.find() == routers
    cluster.edit(prefill={"replicas": 1}, decode={"replicas": 1})
    assert_rolled_out(cluster.settle())
    assert cluster.find("router") == routers


def test_the_last_prefill_worker_outlives_a_router_that_cannot_do_without_it():
    cluster = serving(2, 1, router={"fallback": "never"})
    (router,) = cluster.find("router")

    def check():
        assert router.name not in cluster.pods or cluster.find("prefill", "ready")

    cluster.check = check
    cluster.edit(prefill={"replicas": 0})
    assert_rolled_out(cluster.settle())
    assert not cluster.find("prefill")


def test_a_change_of_engine_keeps_the_router_and_a_change_of_router_keeps_the_workers():
    cluster = serving()
    routers = cluster.find("router")
    cluster.edit(**NEW_ENGINE)
    assert cluster.settle().find("router") == routers
    workers = cluster.find("decode")
    cluster.edit(router={"maxQueue": 3}, model={"servedName": "chat"}, rollout={"maxSurge": 5})
    assert_rolled_out(cluster.settle())
    assert cluster.find("decode") == workers
    assert cluster.find("router") != routers
