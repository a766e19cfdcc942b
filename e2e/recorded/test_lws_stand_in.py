"""The LeaderWorkerSet stand-in, against objects recorded from the real controller.

LWS_RECORDED is a folder with lws-input-2x2.yaml, a set of two groups of two, and
lws-observed-2x2.yaml, the objects that the real controller made of it.
"""

import json
import os
import re
from pathlib import Path

import yaml

from e2e.harness.lws.objects import REVISION
from e2e.harness.node.pod import PRETEND
from e2e.harness.waiting import wait_for

KINDS = ("LeaderWorkerSet", "Pod", "Service", "StatefulSet")
# What differs between any two runs, or any two clusters.
INCIDENTAL = {
    *("uid", "resourceVersion", "creationTimestamp", "lastTransitionTime", "nodeName"),
    *("controller-revision-hash", "currentRevision", "updateRevision", REVISION, PRETEND),
}


def essence(value):
    if isinstance(value, dict):
        kept = {key: essence(inner) for key, inner in value.items() if key not in INCIDENTAL}
        return {key: inner for key, inner in kept.items() if inner != {}}
    if isinstance(value, list):
        return [essence(inner) for inner in value]
    return re.sub(r"(kube-api-access)-\w+", r"\1", value) if isinstance(value, str) else value


def comparable(objects):
    """A pod's status is left out: it is the node's work."""
    return {
        (obj["kind"], obj["metadata"]["name"]): essence(
            obj | {"status": {}} if obj["kind"] == "Pod" else obj
        )
        for obj in objects
        if obj["kind"] in KINDS
    }


def test_the_stand_in_makes_the_objects_that_the_real_controller_made(cluster):
    assert "LWS_RECORDED" in os.environ, "set LWS_RECORDED to the folder of recorded objects"
    folder = Path(os.environ["LWS_RECORDED"])
    lws = yaml.safe_load((folder / "lws-input-2x2.yaml").read_text())
    recorded = yaml.safe_load((folder / "lws-observed-2x2.yaml").read_text())["items"]
    namespace = lws["metadata"]["namespace"]
    template = lws["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    template["metadata"]["annotations"] = {PRETEND: "true"}

    cluster.kubectl("create", "namespace", namespace)
    cluster.kubectl("create", "-f", "-", stdin=json.dumps(lws))

    def settled():
        objects = cluster.list(namespace, ",".join(KINDS))
        sets = [obj.get("status", {}) for obj in objects if obj["kind"].endswith("Set")]
        counts = [status.get("availableReplicas", status.get("readyReplicas")) for status in sets]
        return counts == [2, 2, 1, 1] and objects

    assert comparable(wait_for("two ready groups", settled)) == comparable(recorded)
