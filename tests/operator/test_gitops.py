"""How Flux and Argo CD read a deployment's status."""

import json
import subprocess

import pytest
import yaml

from disagg_operator.codegen import crd
from tests.operator.test_status import GROUP, waiting
from tests.support.examples import EXAMPLES
from tests.support.simulated_cluster import Cluster, exited, unschedulable

(SCRIPT,) = yaml.safe_load((EXAMPLES / "argocd/health.yaml").read_text())["data"].values()


def kstatus(resource):
    """The rules that kstatus has for a custom resource, in their order."""
    status, generation = resource.get("status", {}), resource["metadata"]["generation"]
    holds = {each["type"]: each["status"] for each in status.get("conditions", ())}
    if status.get("observedGeneration", generation) != generation:
        return "InProgress"
    if holds.get("Reconciling") == "True":
        return "InProgress"
    if holds.get("Stalled") == "True":
        return "Failed"
    return "InProgress" if holds.get("Ready") == "False" else "Current"


def as_lua(value):
    if isinstance(value, list):
        value = dict(enumerate(value, 1))
    if isinstance(value, dict):
        return "{" + ",".join(f"[{as_lua(k)}]={as_lua(v)}" for k, v in value.items()) + "}"
    return json.dumps(value)


def argo_health(resource):
    """Argo CD runs Lua 5.1, by default without the string library."""
    program = f"""
        local script = function() {SCRIPT} end
        getmetatable("").__index = nil
        local health = setfenv(script, {{obj = {as_lua(resource)}, ipairs = ipairs}})()
        io.write(health.status, " ", health.message)
    """
    return subprocess.check_output(["lua5.1", "-"], input=program, text=True).split(" ", 1)


def verdicts(cluster):
    return kstatus(cluster.resource), argo_health(cluster.resource)[0]


def test_a_deployment_is_in_progress_until_its_latest_spec_is_ready():
    cluster = Cluster()
    root = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    cluster.resource["status"] = root["properties"]["status"]["default"]
    for size in (2, 3):
        assert verdicts(cluster) == ("InProgress", "Progressing")
        cluster.tick()
        assert verdicts(cluster) == ("InProgress", "Progressing")
        assert cluster.condition("Reconciling")["status"] == "True"
        assert verdicts(cluster.settle()) == ("Current", "Healthy")
        cluster.edit(engine={"maxBatchSize": size})


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        (exited(2, "no such folder"), ("Failed", "Degraded")),
        (waiting("ImagePullBackOff", "no such image"), ("Failed", "Degraded")),
        (exited(1, "the hub is down"), ("InProgress", "Degraded")),
        (unschedulable(), ("InProgress", "Progressing")),
    ],
)
def test_only_a_failure_that_waiting_cannot_mend_is_stalled(failure, expected):
    cluster = Cluster()
    cluster.fault = lambda pod: failure if pod.role == "decode" else None
    assert verdicts(cluster.settle()) == expected
    assert cluster.condition()["message"] in argo_health(cluster.resource)[1]
    for pod in cluster.find():
        pod.failure = None
    assert verdicts(cluster.settle()) == ("Current", "Healthy")


def test_an_invalid_spec_fails_though_the_old_one_serves():
    cluster = Cluster().settle()
    cluster.edit(engine={"maxBatchSize": 0})
    assert verdicts(cluster.settle()) == ("Failed", "Degraded")


def test_a_group_stays_stalled_while_its_restart_replaces_the_pods():
    cluster = Cluster(decode=GROUP)
    cluster.fault = lambda pod: exited(2, "no GPU") if pod.role == "decode" else None
    for pod in cluster.settle().find("decode"):
        pod.failure = {"phase": "Pending"}
    assert verdicts(cluster.settle()) == ("Failed", "Degraded")


def test_a_parked_deployment_is_healthy_and_has_nothing_under_way():
    cluster = Cluster(prefill={"replicas": 0}, decode={"replicas": 0}).settle()
    assert argo_health(cluster.resource)[0] == "Healthy"
    assert not cluster.condition("Reconciling")
