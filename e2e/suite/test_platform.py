"""What the other tests rely on in a node and in LeaderWorkerSet.

On kind these run against the real kubelet and controller, so they hold the stand-ins to them.
"""

import fcntl

import pytest

from e2e.harness.api import is_ready
from e2e.harness.chart import IMAGES
from e2e.harness.cluster import SHARED_CLAIM
from e2e.harness.waiting import wait_for

IDLE = "while :; do sleep 0.2; done"


def pod_spec(script, **container):
    security = {
        "runAsNonRoot": True,
        "runAsUser": 65532,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    main = {
        "name": "main",
        "image": IMAGES["control"],
        "command": ["sh", "-c", script],
        "securityContext": security,
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    }
    return {
        "terminationGracePeriodSeconds": 6,
        "containers": [main | container],
        "volumes": [{"name": "shared", "persistentVolumeClaim": {"claimName": SHARED_CLAIM}}],
    }


def start_pod(cluster, namespace, spec):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec}
    cluster.apply(namespace, pod)


def test_a_container_gets_its_environment_and_leaves_its_last_words(cluster, namespace):
    environment = [
        {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "LINE", "value": "$(IP) $$(IP) $(UNSET)"},
    ]
    script = 'touch /x 2>/dev/null || echo "$LINE `id -u`" > /dev/termination-log; exit 7'
    start_pod(cluster, namespace, pod_spec(script, env=environment))

    def restarted():
        status = cluster.get(namespace, "pod", "probe")["status"]
        return (
            any(entry["restartCount"] for entry in status.get("containerStatuses", [])) and status
        )

    status = wait_for("a restart", restarted)
    ended = status["containerStatuses"][0]["lastState"]["terminated"]
    assert (ended["exitCode"], ended["message"]) == (7, f"{status['podIP']} $(IP) $(UNSET) 65532\n")


def test_a_container_runs_as_its_user_whom_the_image_may_not_know(cluster, namespace):
    spec = pod_spec(f"echo `id -u` `id -g` `id -un >/dev/null 2>&1 || echo nameless`; {IDLE}")
    spec["containers"][0]["securityContext"]["runAsUser"] = 1000680000
    start_pod(cluster, namespace, spec)
    cluster.kubectl("wait", "-n", namespace, "--for=condition=Ready", "pod/probe")
    line = wait_for("a line", lambda: cluster.logs(cluster.get(namespace, "pod", "probe")))
    assert line == "1000680000 0 nameless\n"


def test_deletion_runs_pre_stop_then_sigterm_then_kills_every_process(cluster, namespace):
    diary, lock = cluster.shared / namespace, cluster.shared / f"{namespace}.lock"
    script = (
        f"trap 'echo term >> /shared/{diary.name}' TERM; "
        f"setsid flock /shared/{lock.name} sh -c 'echo up > /shared/{diary.name}; {IDLE}' & {IDLE}"
    )
    hook = {"preStop": {"exec": {"command": ["sh", "-c", f"echo hook >> /shared/{diary.name}"]}}}
    start_pod(cluster, namespace, pod_spec(script, lifecycle=hook))
    wait_for("the script", lambda: diary.exists() and diary.read_text())

    with lock.open() as held_by_a_grandchild:
        with pytest.raises(BlockingIOError):
            fcntl.flock(held_by_a_grandchild, fcntl.LOCK_EX | fcntl.LOCK_NB)
        cluster.kubectl("delete", "pod", "-n", namespace, "probe")
        fcntl.flock(held_by_a_grandchild, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert diary.read_text().split() == ["up", "hook", "term"]


def test_a_restart_in_a_group_replaces_that_group_and_no_other(cluster, namespace):
    order = f"/shared/{namespace}-$LWS_LEADER_ADDRESS-$LWS_WORKER_INDEX"
    script = f"trap exit TERM; until rm {order} 2>/dev/null; do sleep 0.2; done"
    group = {"size": 2, "workerTemplate": {"spec": pod_spec(script)}}
    lws = {
        "apiVersion": "leaderworkerset.x-k8s.io/v1",
        "kind": "LeaderWorkerSet",
        "metadata": {"name": "set"},
        "spec": {"replicas": 2, "leaderWorkerTemplate": group},
    }
    cluster.apply(namespace, lws)

    def ready_uids():
        pods = filter(is_ready, cluster.list(namespace, "pods"))
        return {pod["metadata"]["uid"]: pod["metadata"]["name"] for pod in pods}

    wait_for("four pods", lambda: len(ready_uids()) == 4)
    before = ready_uids()

    (cluster.shared / f"{namespace}-set-1.set.{namespace}-1").touch()

    wait_for("two new pods", lambda: len(ready_uids().keys() - before.keys()) == 2)
    assert {name for uid, name in ready_uids().items() if uid in before} == {"set-0", "set-0-1"}
