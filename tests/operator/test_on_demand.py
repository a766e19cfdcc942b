"""Planning for a deployment whose workers sleep."""

import json

import pytest

from disagg_api.spec import ROLES
from disagg_api.spec_file import parse_spec
from tests.support import simulated_cluster

ZERO = {"minReplicas": 0}
AUTOSCALING = {"timeToFirstToken": "2s", "timeBetweenTokens": "40ms", "gpuBudget": 4}


class Cluster(simulated_cluster.Cluster):
    def _has_workers(self, router):
        """A router on demand is ready with none."""
        return True


def asleep(roles=ROLES, **spec):
    cluster = Cluster(autoscaling=AUTOSCALING | dict.fromkeys(roles, ZERO), **spec).settle()
    for role in roles:
        cluster.scale(role, 0)
    return cluster.settle()


def wake(cluster):
    for role in ROLES:
        cluster.scale(role, 1)


def workers(cluster):
    return [len(cluster.find(role)) for role in ROLES]


def conditions(cluster):
    found = map(cluster.condition, ("Ready", "Available", "Progressing"))
    return [f"{each['status']} {each['reason']}" for each in found]


def test_an_idle_deployment_is_healthy_and_stays_available_while_it_wakes():
    cluster = asleep()
    assert workers(cluster) == [0, 0]
    assert conditions(cluster) == ["True Idle", "True OnDemand", "False Idle"]
    routers = cluster.find("router")
    wake(cluster)
    cluster.tick()
    assert conditions(cluster) == ["False Starting", "True OnDemand", "True Starting"]
    assert conditions(cluster.settle()) == ["True AllReady", "True Serving", "False AllReady"]
    assert cluster.find("router") == routers


def test_workers_that_cannot_wake_are_not_available():
    cluster = asleep()
    cluster.fault = lambda pod: simulated_cluster.exited(1, "no such model")
    wake(cluster)
    assert conditions(cluster.settle())[:2] == ["False WorkerFailed", "False NotServing"]


def test_prefill_sleeps_alone_even_if_routers_cannot_do_without_it():
    cluster = asleep(["prefill"], router={"fallback": "never"})
    assert (workers(cluster), conditions(cluster)[0]) == ([0, 1], "True AllReady")


def test_a_role_that_ceases_to_be_on_demand_wakes():
    cluster = asleep()
    cluster.edit(autoscaling=None)
    assert workers(cluster.settle()) == [1, 1]


def test_a_parked_deployment_is_not_idle():
    cluster = asleep()
    cluster.edit(prefill={"replicas": 0}, decode={"replicas": 0})
    assert conditions(cluster.settle())[:2] == ["False ScaledToZero", "False NotServing"]


def test_routers_are_told_the_roles_and_the_context():
    cluster = asleep(decode={"engine": {"maxSeqLen": 777}})
    (config,) = (
        item
        for (kind, name), item in cluster.objects.items()
        if kind == "ConfigMap" and "router" in name
    )
    spec = parse_spec(json.loads(*config["data"].values())["spec"])
    assert (spec.on_demand, spec.engine_for("decode").max_seq_len) == (list(ROLES), 777)


@pytest.mark.parametrize("change", [{"engine": {"maxBatchSize": 7}}, {"model": {"name": "o/b"}}])
def test_a_change_at_zero_rolls_out_with_no_worker(change):
    cluster = asleep()
    cluster.check = lambda: workers(cluster) == [0, 0] or pytest.fail("a worker was started")
    cluster.edit(**change)
    assert conditions(cluster.settle())[0] == "True Idle"
    assert not cluster.plan().autoscaler_input.is_rolling


def test_a_request_at_an_old_models_router_gets_workers_of_that_model():
    cluster = asleep()
    (old,) = cluster.find("router")
    cluster.fault = lambda pod: {"phase": "Running"} if pod.role == "router" else None
    cluster.edit(model={"name": "org/second"})
    assert workers(cluster.settle()) == [0, 0]
    wake(cluster)
    ready = cluster.settle().find(state="ready")
    assert sorted(pod.role for pod in ready if pod.model == old.model) == sorted([*ROLES, "router"])

    for pod in cluster.find("router"):
        pod.failure = None
    assert conditions(cluster.settle())[0] == "True AllReady"
    assert old.model not in {pod.model for pod in cluster.find()}
