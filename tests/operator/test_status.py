"""What the planner reports, and what it leaves alone when something is wrong."""

import pytest

from disagg_operator.plan.problems import MAX_MESSAGE_CHARACTERS
from tests.support.simulated_cluster import (
    Cluster,
    container_status,
    exited,
    unschedulable,
    warning,
)

GROUP = {"nodes": 2, "parallel": {"tensor": 2}}
REFUSED_BY_NODE = {
    "phase": "Failed",
    "reason": "UnexpectedAdmissionError",
    "message": "Pod was rejected: no healthy devices",
}


def waiting(reason, message):
    return container_status(state={"waiting": {"reason": reason, "message": message}})


def test_a_ready_deployment_reports_its_counts_and_url():
    status = Cluster(prefill={"replicas": 2}).settle().resource["status"]
    assert status["url"] == "http://chat.team.svc:8000/v1"
    assert status["observedGeneration"] == 1
    assert status["prefill"] == {"replicas": 2, "readyReplicas": 2, "updatedReplicas": 2}
    assert {each["type"]: each["status"] for each in status["conditions"]} == {
        "Ready": "True",
        "Available": "True",
        "Progressing": "False",
    }


def test_a_later_plan_for_the_same_state_changes_nothing():
    cluster = Cluster().settle()
    cluster.writes.clear()
    cluster.tick()
    assert (cluster.writes, cluster.events) == ([], [])


def test_ready_workers_are_not_enough_until_a_router_has_seen_a_hand_off():
    cluster = Cluster()
    cluster.fault = lambda pod: {"phase": "Running"} if pod.role == "router" else None
    ready = cluster.settle().condition()
    assert (ready["status"], ready["reason"]) == ("False", "Starting")
    assert ready["message"] == "ready: prefill 1/1, decode 1/1, router 0/1"


def test_worker_pods_that_are_never_made_lead_to_the_set_that_says_why():
    cluster = Cluster().settle()
    (pod,) = cluster.find("decode")
    del cluster.pods[pod.name]
    cluster.tick()
    command = f"kubectl describe -n team lws,statefulset chat-decode-{pod.revision}"
    assert command in cluster.condition()["message"]


def test_the_first_status_of_a_new_generation_is_not_ready():
    cluster = Cluster().settle()
    cluster.edit(engine={"maxBatchSize": 2})
    cluster.tick()
    ready = cluster.condition()
    assert (ready["status"], ready["reason"], ready["observedGeneration"]) == (
        "False",
        "RollingOut",
        2,
    )


def test_a_group_is_not_ready_while_a_follower_is_not():
    cluster = Cluster(decode=GROUP)
    cluster.fault = lambda pod: {"phase": "Running"} if pod.name.endswith("-0-1") else None
    assert cluster.settle().resource["status"]["decode"]["readyReplicas"] == 0


@pytest.mark.parametrize(
    ("failure", "reason", "words"),
    [
        (exited(2, "model.name: no such folder\n"), "WorkerFailed", "model.name: no such folder"),
        (exited(137, "loading 3/9", "OOMKilled"), "WorkerFailed", "with code 137 (OOMKilled)"),
        (unschedulable("no GPU is free"), "Unschedulable", "no GPU is free"),
        (waiting("ImagePullBackOff", "no such image"), "ImagePullFailed", "no such image"),
        (waiting("ImageInspectError", "short name"), "ImagePullFailed", "short name"),
        (REFUSED_BY_NODE, "RejectedByNode", "no healthy devices"),
        (waiting("CreateContainerConfigError", "no secret"), "ContainerNotStarted", "no secret"),
    ],
)
def test_a_failure_is_in_the_condition_and_in_one_event_in_its_own_words(failure, reason, words):
    cluster = Cluster(decode={"replicas": 3})
    cluster.fault = lambda pod: failure if pod.role == "decode" else None
    ready = cluster.settle().condition()
    assert (ready["status"], ready["reason"]) == ("False", reason)
    assert ready["message"].endswith(words)
    assert [(each["reason"], each["message"]) for each in cluster.events] == [
        (reason, ready["message"])
    ]

    for pod in cluster.find():
        pod.failure = None
    assert cluster.settle().condition()["status"] == "True"


def stuck_decode(status):
    cluster = Cluster()
    cluster.fault = lambda pod: status if pod.role == "decode" else None
    (pod,) = cluster.settle().find("decode")
    return cluster, pod


@pytest.mark.parametrize(
    ("phase", "event", "count", "reason"),
    [
        ("Pending", "FailedMount", 2, "MountFailed"),
        ("Pending", "FailedAttachVolume", 2, "MountFailed"),
        ("Pending", "FailedMount", 1, "Starting"),
        ("Running", "FailedMount", 2, "Starting"),
        ("Running", "Evicted", 1, "Evicted"),
        ("Pending", "FailedCreatePodSandBox", 1, "Starting"),
        ("Pending", "FailedPrepareDynamicResources", 2, "ContainerNotStarted"),
        ("Pending", "UnexpectedAdmissionError", 1, "RejectedByNode"),
        ("Pending", "OutOfnvidia.com/gpu", 1, "RejectedByNode"),
    ],
)
def test_what_only_a_pods_events_tell_reaches_status_while_it_holds(phase, event, count, reason):
    cluster, pod = stuck_decode({"phase": phase})
    cluster.heard["warnings"] = [
        warning("Pod", pod.name, event, "the kubelet's words", count),
        warning("Pod", "a-stranger", "Evicted", "not ours"),
    ]
    ready = cluster.settle().condition()
    assert ready["reason"] == reason
    assert ready["message"].endswith("the kubelet's words") == (reason != "Starting")

    pod.failure = None
    assert cluster.settle().condition()["status"] == "True"


def test_a_network_that_keeps_failing_is_reported_though_each_try_is_an_event_of_its_own():
    cluster, pod = stuck_decode({"phase": "Pending"})
    cluster.heard["warnings"] = [
        warning("Pod", pod.name, "FailedCreatePodSandBox", f"sandbox {n}: no address", count=1)
        | {"lastTimestamp": f"2030-01-01T00:00:0{n}Z"}
        for n in (1, 2)
    ]
    ready = cluster.settle().condition()
    assert ready["reason"] == "ContainerNotStarted"
    assert ready["message"].endswith("sandbox 2: no address")


def test_a_nodes_refusal_is_forgotten_once_a_node_has_accepted_the_replacement():
    cluster, pod = stuck_decode(waiting("ContainerCreating", ""))
    cluster.heard["warnings"] = [warning("Pod", pod.name, "OutOfcpu", "no room")]
    assert cluster.settle().condition()["reason"] == "Starting"


@pytest.mark.parametrize(("kind", "suffix"), [("StatefulSet", "-0"), ("LeaderWorkerSet", "")])
def test_a_group_whose_follower_cannot_be_made_says_why_and_waits_for_room(kind, suffix):
    cluster = Cluster(decode=GROUP).settle()
    leader, follower = cluster.find("decode")
    del cluster.pods[follower.name]
    name, words = leader.name.removesuffix("-0"), "exceeded quota: gpus"
    cluster.heard["warnings"] = [warning(kind, name + suffix, "FailedCreate", words)]

    planned = cluster.plan()

    assert (planned.event["reason"], planned.event["message"]) == ("Rejected", words)
    (decode,) = planned.autoscaler_input.observed.sets_of("decode")
    assert (decode.crowded_out, decode.starting) == (1, set())


def test_an_evicted_pod_that_is_still_listed_says_why():
    cluster, _ = stuck_decode({"phase": "Failed", "reason": "Evicted", "message": "low on disk"})
    assert cluster.condition()["reason"] == "Evicted"
    assert cluster.condition()["message"].endswith("low on disk")


def test_ready_pods_that_cannot_hand_off_are_available_and_not_ready():
    cluster = Cluster().settle()
    cluster.heard = {"handoff_failure": "no route to prefill"}
    ready = cluster.settle().condition()
    assert (ready["status"], ready["reason"]) == ("False", "HandoffFailed")
    assert [event["message"] for event in cluster.events] == ["no route to prefill"]
    assert cluster.condition("Available")["status"] == "True"

    cluster.heard = {"is_router_silent": True}
    ready = cluster.settle().condition()
    assert ready["status"] == "True"
    assert "cannot reach a router" in ready["message"]


def test_a_long_log_is_cut_in_the_middle():
    cluster = Cluster()
    cluster.fault = lambda pod: exited(1, "Traceback" + "x" * 4000 + "the cause")
    message = cluster.settle().condition()["message"]
    assert len(message) <= MAX_MESSAGE_CHARACTERS
    assert "Traceback" in message
    assert message.endswith("the cause")


def test_a_groups_last_words_outlive_the_pods_that_its_restart_replaces():
    cluster = Cluster(decode=GROUP)
    cluster.fault = lambda pod: exited(2, "no GPU") if pod.role == "decode" else None
    for pod in cluster.settle().find("decode"):
        pod.failure = {"phase": "Pending"}
    assert cluster.settle().condition()["message"].endswith("no GPU")


@pytest.mark.parametrize(("role", "reason"), [(GROUP, "WorkerFailed"), ({}, "Starting")])
def test_a_group_that_is_deleted_before_the_operator_looks_still_has_its_last_words(role, reason):
    cluster = Cluster(decode=role).settle()
    for pod in cluster.find("decode"):
        pod.state = "draining"
        pod.failure = {"phase": "Succeeded"} | container_status(
            state={"terminated": {"exitCode": 0}},
            lastState={"terminated": {"exitCode": 2, "message": "no GPU"}},
        )
    cluster.tick()
    assert cluster.condition()["reason"] == reason
    assert cluster.condition()["message"].endswith("no GPU") == (reason == "WorkerFailed")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"engine": {"maxBatchSize": 0}}, "engine.maxBatchSize"),
        ({"decode": {"template": {"spec": {"containers": [{"name": "main"}]}}}}, "`worker`"),
    ],
)
def test_an_invalid_spec_gets_a_condition_and_leaves_what_runs_alone(change, words):
    cluster = Cluster().settle()
    cluster.writes.clear()
    cluster.edit(**change)
    ready = cluster.settle().condition()
    assert ready["reason"] == "InvalidSpec"
    assert words in ready["message"]
    assert cluster.writes == [("status",)]
    assert cluster.condition("Available")["status"] == "True"


def test_a_missing_leader_worker_set_crd_says_how_to_install_it():
    cluster = Cluster()
    cluster.has_crd = False
    assert "kubectl apply --server-side" in cluster.settle().condition()["message"]
    assert not cluster.objects
    cluster.has_crd = True
    assert cluster.settle().condition()["status"] == "True"


@pytest.mark.parametrize("owners", [[], [{"uid": "an-earlier-chat"}]])
def test_a_strangers_object_with_a_childs_name_is_never_adopted(owners):
    cluster = Cluster()
    stranger = {"kind": "Service", "metadata": {"name": "chat", "ownerReferences": owners}}
    cluster.objects["Service", "chat"] = stranger
    assert cluster.settle().condition()["reason"] == "NameConflict"
    assert cluster.objects == {("Service", "chat"): stranger}
