"""What the LeaderWorkerSet controller and its webhooks make of a set, as pure functions.

Left out: subgroups, exclusive placement, a subdomain for each group, and surge in an update.
"""

import copy
import hashlib
import json

from e2e.harness.api import Object, is_ready

PREFIX = "leaderworkerset.sigs.k8s.io/"
NAME = f"{PREFIX}name"
GROUP_INDEX = f"{PREFIX}group-index"
GROUP_KEY = f"{PREFIX}group-key"
WORKER_INDEX = f"{PREFIX}worker-index"
REVISION = f"{PREFIX}template-revision-hash"
SIZE = f"{PREFIX}size"
LEADER_NAME = f"{PREFIX}leader-name"


def defaulted_set(lws: Object) -> Object:
    lws = copy.deepcopy(lws)
    lws["spec"].setdefault("networkConfig", {"subdomainPolicy": "Shared"})
    rollout = lws["spec"].setdefault("rolloutStrategy", {"type": "RollingUpdate"})
    steps = {"maxSurge": 0, "maxUnavailable": 1, "partition": 0}
    rollout.setdefault("rollingUpdateConfiguration", steps)
    return lws


def admitted_pod(pod: Object) -> Object:
    """The pod with its place in the group in its labels and its environment."""
    pod = copy.deepcopy(pod)
    meta, labels = pod["metadata"], pod["metadata"]["labels"]
    ordinal = meta["name"].rpartition("-")[2]
    if is_leader(pod):
        labels[GROUP_INDEX] = ordinal
        labels[GROUP_KEY] = hashlib.sha1(f"{meta['namespace']}/{meta['name']}".encode()).hexdigest()
    else:
        labels[WORKER_INDEX] = ordinal
    leader = f"{labels[NAME]}-{labels[GROUP_INDEX]}.{pod['spec']['subdomain']}.{meta['namespace']}"
    added = {
        "LWS_LEADER_ADDRESS": leader,
        "LWS_GROUP_SIZE": meta["annotations"][SIZE],
        "LWS_WORKER_INDEX": labels[WORKER_INDEX],
    }
    for container in pod["spec"]["containers"]:
        own = [entry for entry in container.get("env", []) if entry["name"] not in added]
        container["env"] = [{"name": name, "value": value} for name, value in added.items()] + own
    return pod


def is_leader(pod: Object) -> bool:
    return bool(pod["metadata"]["labels"].get(WORKER_INDEX) == "0")


def breaks_its_group(lws: Object, pod: Object) -> bool:
    """Whether the whole group must be made anew because of this pod. A group of one is, too."""
    if lws["spec"]["leaderWorkerTemplate"]["restartPolicy"] != "RecreateGroupOnPodRestart":
        return False
    restarted = any(entry["restartCount"] for entry in pod["status"].get("containerStatuses", []))
    return restarted or "deletionTimestamp" in pod["metadata"]


def revision(lws: Object) -> str:
    template = json.dumps(lws["spec"]["leaderWorkerTemplate"], sort_keys=True)
    return hashlib.sha1(template.encode()).hexdigest()[:10]


def headless_service(lws: Object) -> Object:
    labels = {NAME: lws["metadata"]["name"]}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": _child_of(lws, labels),
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels},
    }


def leader_set(lws: Object) -> Object:
    group, replicas = lws["spec"]["leaderWorkerTemplate"], lws["spec"]["replicas"]
    labels = {NAME: lws["metadata"]["name"], REVISION: revision(lws)}
    selector = {NAME: labels[NAME], WORKER_INDEX: "0"}
    template = group.get("leaderTemplate", group["workerTemplate"])
    return _stateful_set(
        _child_of(lws, labels) | {"annotations": {f"{PREFIX}replicas": str(replicas)}},
        selector,
        _marked(template, labels | selector, {SIZE: str(group["size"])}),
        replicas=replicas,
    )


def worker_set(lws: Object, leader: Object) -> Object:
    group, meta = lws["spec"]["leaderWorkerTemplate"], leader["metadata"]
    selector = {key: meta["labels"][key] for key in (NAME, GROUP_INDEX, GROUP_KEY)}
    labels = selector | {REVISION: meta["labels"][REVISION]}
    annotations = {SIZE: str(group["size"]), LEADER_NAME: meta["name"]}
    return _stateful_set(
        _child_of(leader, labels),
        selector,
        _marked(group["workerTemplate"], labels, annotations),
        replicas=group["size"] - 1,
        ordinals={"start": 1},
    )


def status(lws: Object, pods: list[Object]) -> Object:
    """The set's counts, and its conditions without their times."""
    leaders = [pod["metadata"]["labels"] for pod in pods if is_leader(pod)]
    ready_pods = [pod["metadata"]["labels"][GROUP_INDEX] for pod in pods if is_ready(pod)]
    size = lws["spec"]["leaderWorkerTemplate"]["size"]
    ready = sum(ready_pods.count(leader[GROUP_INDEX]) == size for leader in leaders)
    available = ready == lws["spec"]["replicas"]
    conditions = (
        ("Progressing", str(not available), "GroupsProgressing", "Replicas are progressing"),
        ("Available", str(available), "AllGroupsReady", "All replicas are ready"),
    )
    fields = ("type", "status", "reason", "message")
    return {
        "replicas": len(leaders),
        "readyReplicas": ready,
        "updatedReplicas": sum(leader[REVISION] == revision(lws) for leader in leaders),
        "hpaPodSelector": f"{NAME}={lws['metadata']['name']},{WORKER_INDEX}=0",
        "conditions": [dict(zip(fields, values, strict=True)) for values in conditions],
    }


def _child_of(owner: Object, labels: dict[str, str]) -> Object:
    meta = owner["metadata"]
    reference = {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": meta["name"],
        "uid": meta["uid"],
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return {
        "name": meta["name"],
        "namespace": meta["namespace"],
        "labels": labels,
        "ownerReferences": [reference],
    }


def _marked(template: Object, labels: dict[str, str], annotations: dict[str, str]) -> Object:
    meta = template.get("metadata", {})
    marks = {
        "labels": meta.get("labels", {}) | labels,
        "annotations": meta.get("annotations", {}) | annotations,
    }
    return template | {"metadata": marks}


def _stateful_set(meta: Object, selector: Object, template: Object, **spec: object) -> Object:
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": meta,
        "spec": {
            "serviceName": selector[NAME],
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": selector},
            "template": template,
            **spec,
        },
    }
