"""Who decides how many workers a role has."""

import pytest

from disagg_api.spec import ROLES
from tests.support.simulated_cluster import Cluster

each_role = pytest.mark.parametrize("role", ROLES)


def scaler(cluster, role):
    return cluster.objects["DisaggScaler", f"chat-{role}"]


def ready(cluster, role):
    return len(cluster.settle().find(role, "ready"))


@each_role
def test_a_scaler_sizes_its_role_and_is_never_written_back(role):
    cluster = Cluster().settle()
    pods = set(cluster.find())
    cluster.writes.clear()
    cluster.scale(role, 3)
    assert ready(cluster, role) == 3
    assert pods < set(cluster.find())

    cluster.edit(model={"name": "org/second"})
    assert ready(cluster, role) == 3
    assert cluster.condition()["status"] == "True"
    assert not [write for write in cluster.writes if "DisaggScaler" in write]


@each_role
def test_a_change_to_the_specs_number_wins_once(role):
    cluster = Cluster().settle()
    cluster.scale(role, 4)
    cluster.edit(**{role: {"replicas": 2}})
    assert ready(cluster, role) == scaler(cluster, role)["spec"]["replicas"] == 2
    cluster.scale(role, 1)
    assert ready(cluster, role) == 1


def test_a_lost_label_comes_back_and_leaves_the_number():
    cluster = Cluster().settle()
    cluster.scale("decode", 3)
    labels = scaler(cluster, "decode")["metadata"].pop("labels")
    assert ready(cluster, "decode") == 3
    assert scaler(cluster, "decode")["metadata"]["labels"] == labels


def test_a_scaler_counts_whole_groups_of_all_revisions_and_selects_their_leaders():
    cluster = Cluster(decode={"nodes": 2, "parallel": {"tensor": 2}}).settle()
    cluster.fault = lambda pod: {"phase": "Running"}
    cluster.edit(engine={"maxBatchSize": 7})
    assert scaler(cluster.settle(), "decode")["status"] == {
        "replicas": 2,
        "readyReplicas": 1,
        "selector": "serving.disagg.dev/deployment=chat,serving.disagg.dev/role=decode,"
        "leaderworkerset.sigs.k8s.io/worker-index=0",
    }


@pytest.mark.parametrize("prefill", [0, 1])
def test_scaling_decode_to_zero_and_back_keeps_the_router(prefill):
    cluster = Cluster(prefill={"replicas": prefill}).settle()
    routers = cluster.find("router")
    for replicas, reason in ((0, "ScaledToZero"), (1, "AllReady")):
        cluster.scale("decode", replicas)
        assert ready(cluster, "decode") == replicas
        assert (cluster.condition()["reason"], cluster.find("router")) == (reason, routers)


def test_the_autoscaler_hears_the_scalers_numbers_and_nothing_of_an_invalid_spec():
    cluster = Cluster().settle()
    cluster.scale("decode", 3)
    autoscaler_input = cluster.plan().autoscaler_input
    assert (autoscaler_input.replicas, autoscaler_input.is_rolling) == (
        {"prefill": 1, "decode": 3},
        False,
    )
    cluster.edit(engine={"maxBatchSize": 7})
    assert cluster.plan().autoscaler_input.is_rolling
    cluster.edit(engine={"maxBatchSize": 0})
    assert cluster.plan().autoscaler_input is None
