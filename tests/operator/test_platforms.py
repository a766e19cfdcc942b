"""What is rendered and reported for OpenShift, small disks, DRA, queues and service meshes."""

import json

import pytest

from disagg_api.errors import ConfigError
from disagg_api.kubernetes import REVISION_LABEL, WORKER_GRPC_PORT, labels_of
from disagg_operator.controller import drift
from disagg_operator.plan.problems import problem_of
from disagg_operator.settings import Settings
from tests.operator.test_children import GPU, pod_of, rendered, worker
from tests.operator.test_status import waiting
from tests.support.simulated_cluster import Cluster, exited, unschedulable

COMPONENTS = ("prefill", "decode", "router")
DISK = "ephemeral-storage"
QUEUE = {"kueue.x-k8s.io/queue-name": "serving"}
TOPOLOGY = {"leaderworkerset.sigs.k8s.io/exclusive-topology": "rack"}
FROM_IMAGE = {"name": "/weights/models", "image": "example.com/m:1"}
ON_CLAIM = {"name": "org/m", "cache": {"claimName": "nfs"}}


def resources_of(children, role="decode"):
    return pod_of(children, role)["containers"][0]["resources"]


def volume_of(children, role, name):
    (volume,) = (each for each in pod_of(children, role)["volumes"] if each["name"] == name)
    return volume


@pytest.mark.parametrize("role", COMPONENTS)
def test_on_openshift_a_pod_has_only_what_restricted_v2_allows(role):
    security = {"apiKeys": {"secret": "keys"}, "mutualTls": {"secret": "peers"}}
    pod = pod_of(rendered(settings=Settings(openshift=True), security=security), role)
    assert pod["securityContext"] == {
        "runAsNonRoot": True,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    assert pod["containers"][0]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    sources = {source for volume in pod["volumes"] for source in volume}
    assert sources == {"name", "configMap", "emptyDir", "secret"}


@pytest.mark.parametrize("role", COMPONENTS)
def test_elsewhere_a_pod_has_a_user_and_a_group_for_its_volumes(role):
    security = pod_of(rendered(), role)["securityContext"]
    assert [security[field] for field in ("runAsUser", "runAsGroup", "fsGroup")] == [65532] * 3


@pytest.mark.parametrize(
    ("role", "cpu"),
    [
        ({}, "500m"),
        ({"engine": {"threads": 6}}, "6000m"),
        ({"engine": {"device": "cuda", "threads": 6}}, "3000m"),
        ({"parallel": {"tensor": 16}, "nodes": 2}, "24000m"),
    ],
)
def test_a_pod_requests_the_cores_of_its_ranks(role, cpu):
    assert resources_of(rendered(decode=role))["requests"]["cpu"] == cpu


HOST_FOLDER = {"template": {"spec": {"volumes": [{"name": "models", "hostPath": {"path": "/m"}}]}}}
HUB_DRAFTER = {"speculation": {"method": "eagle3", "model": "org/drafter"}}


@pytest.mark.parametrize(
    ("spec", "size"),
    [
        ({}, "10Gi"),
        ({"decode": {"parallel": {"tensor": 8}}}, "20Gi"),
        ({"model": {"name": "s3://bucket/m", "volume": {"size": "150Gi"}}}, "150Gi"),
        ({"decode": worker(resources={"requests": {DISK: "1Ti"}})}, "1Ti"),
        ({"decode": worker(resources={"limits": {DISK: "2Gi"}})}, None),
        ({"decode": HOST_FOLDER}, None),
        ({"model": ON_CLAIM}, None),
        ({"model": FROM_IMAGE}, None),
        ({"model": FROM_IMAGE, "engine": HUB_DRAFTER}, "10Gi"),
    ],
)
def test_a_worker_requests_the_disk_that_it_downloads_to(spec, size):
    children = rendered(**spec)
    assert resources_of(children)["requests"].get(DISK) == size
    assert DISK not in resources_of(children, "router")["requests"]


def test_a_storage_class_takes_the_download_off_the_node_and_is_no_change_of_model():
    volume = {"size": "1Ti", "storageClassName": "fast"}
    children = rendered(model={"name": "org/m", "volume": volume})
    claim = volume_of(children, "decode", "models")["ephemeral"]["volumeClaimTemplate"]["spec"]
    assert claim["storageClassName"] == "fast"
    assert claim["resources"] == {"requests": {"storage": "1Ti"}}
    assert DISK not in resources_of(children)["requests"]
    assert (children.model, children.router) == (rendered().model, rendered().router)


def test_a_model_image_is_mounted_in_every_pod_and_another_is_another_model():
    children = rendered(model=FROM_IMAGE)
    for role in COMPONENTS:
        assert volume_of(children, role, "weights")["image"] == {"reference": "example.com/m:1"}
        mount = {"name": "weights", "mountPath": "/weights", "readOnly": True}
        assert mount in pod_of(children, role)["containers"][0]["volumeMounts"]
    assert rendered(model=FROM_IMAGE | {"image": "example.com/m:2"}).model != children.model


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (FROM_IMAGE | {"name": "org/m"}, "model.name: model.image is mounted at /weights"),
        (FROM_IMAGE | {"name": "/weights2"}, "model.name: model.image is mounted at /weights"),
        (FROM_IMAGE | {"image": "a b"}, "model.image: .* wrong form"),
        (ON_CLAIM | {"volume": {"size": "1Gi"}}, "model.volume: .* remove one"),
        ({"name": "m", "volume": {"size": "150GB"}}, "model.volume.size: .* wrong form"),
    ],
)
def test_volumes_that_cannot_work_are_refused(model, words):
    with pytest.raises(ConfigError, match=words):
        rendered(model=model)


@pytest.mark.parametrize(
    ("claims", "tensor", "image", "limits"),
    [
        (["gpus"], 1, "cuda", None),
        (["h100"], 4, "cuda", None),
        (["rdma", "gpu-and-nic"], 4, "cuda", None),
        (["compute-domain-channel", "nic0"], 4, "cuda", {GPU: "4"}),
        (["rdma-0"], 1, "cpu", None),
    ],
)
def test_a_dra_claim_is_the_pods_gpus_unless_named_for_a_network(claims, tensor, image, limits):
    role = worker(resources={"claims": [{"name": name} for name in claims]})
    children = rendered(decode=role | {"parallel": {"tensor": tensor}})
    assert pod_of(children)["containers"][0]["image"].endswith(image)
    assert resources_of(children).get("limits") == limits
    config = json.loads(children.worker_config["data"]["spec.json"])["spec"]
    assert config["decode"]["engine"].get("device", "cpu") == image


def test_a_roles_metadata_is_on_its_set_alone_beside_ours():
    children = rendered(decode={"metadata": {"labels": QUEUE, "annotations": TOPOLOGY}})
    metadata = drift.stamped(children.worker_sets["decode"])["metadata"]
    assert metadata["labels"].items() > (QUEUE | {REVISION_LABEL: children.revision}).items()
    assert metadata["annotations"].keys() == {*TOPOLOGY, drift.CHECKSUM_ANNOTATION}
    assert json.dumps(children.in_order()).count("queue-name") == 1


@pytest.mark.parametrize("metadata", [{"labels": QUEUE}, {"annotations": TOPOLOGY}])
def test_other_metadata_is_another_revision_of_the_same_model(metadata):
    changed = [rendered(**{role: {"metadata": metadata}}) for role in ("prefill", "decode")]
    assert len({each.revision for each in (rendered(), *changed)}) == 3
    assert all(each.router == rendered().router for each in changed)


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        *(({"labels": {key: "x"}}, "leave it out") for key in labels_of(rendered().router)),
        ({"labels": {"leaderworkerset.sigs.k8s.io/name": "x"}}, "leave it out"),
        ({"annotations": {drift.CHECKSUM_ANNOTATION: "x"}}, "leave it out"),
        ({"labels": {"a/b/c": "x"}}, "is no key"),
        ({"annotations": {"k" * 64: "x"}}, "is no key"),
        ({"labels": {"team": "two words"}}, "give team a value"),
        ({"labels": {"team": 7}}, "put the value in quotes"),
        ({"annotations": {"note": "x" * 1025}}, "at most 1024"),
        ({"labels": {f"k{n}": "" for n in range(65)}}, "at most 64"),
    ],
)
def test_metadata_that_is_ours_or_malformed_is_refused(metadata, words):
    with pytest.raises(ConfigError, match=f"spec.prefill.metadata.*{words}"):
        rendered(prefill={"metadata": metadata})


def test_workers_stay_out_of_a_mesh_unless_told_and_routers_go_round_it_to_them():
    meshed = {"template": {"metadata": {"labels": {"sidecar.istio.io/inject": "true"}}}}
    children = rendered(prefill=meshed)
    prefill, decode = (
        each["spec"]["leaderWorkerTemplate"]["workerTemplate"]["metadata"]
        for each in children.worker_sets.values()
    )
    assert prefill["labels"]["sidecar.istio.io/inject"] == "true"
    assert decode["labels"]["sidecar.istio.io/inject"] == "false"
    assert decode["labels"]["istio.io/dataplane-mode"] == "none"
    assert decode["annotations"] == {"linkerd.io/inject": "disabled"}
    router = children.router["spec"]["template"]["metadata"]
    assert not any("istio" in label for label in router["labels"])
    excluded = router["annotations"]["traffic.sidecar.istio.io/excludeOutboundPorts"]
    assert excluded == str(WORKER_GRPC_PORT)


def test_a_gated_pod_names_its_queue_and_waits_for_room():
    def diagnosed(*gates):
        spec = {"schedulingGates": [{"name": gate} for gate in gates]}
        return problem_of({"metadata": {"name": "p", "labels": QUEUE}, "spec": spec})

    queued = diagnosed("kueue.x-k8s.io/topology", "kueue.x-k8s.io/admission")
    assert "from the queue serving" in queued.message
    assert (queued.reason, queued.is_for_room, queued.is_stalled) == (
        "SchedulingGated",
        True,
        False,
    )
    assert diagnosed("a.io/x", "b.io/y").message.endswith("removed: a.io/x, b.io/y")
    assert diagnosed() is None


DENIED = exited(2, "PermissionError: [Errno 13] Permission denied: '/models/huggingface'")
OVER_LIMIT = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. "


@pytest.mark.parametrize(
    ("model", "failure", "words"),
    [
        (ON_CLAIM, DENIED, "cannot write to the claim nfs"),
        ({"name": "m"}, unschedulable(f"3 Insufficient {DISK}."), "model.volume.size"),
        (
            {"name": "m"},
            {"phase": "Failed", "reason": "Evicted", "message": OVER_LIMIT},
            "model.volume.size",
        ),
        (FROM_IMAGE, waiting("CreateContainerError", 'failed to mkdir "": '), "cannot mount"),
        (FROM_IMAGE, exited(2, "model.name: /weights has no config.json"), "cannot mount"),
    ],
)
def test_a_volumes_failure_comes_with_its_fix_where_that_applies(model, failure, words):
    def message(model):
        cluster = Cluster(model=model)
        cluster.fault = lambda pod: failure if pod.role == "decode" else None
        return cluster.settle().condition()["message"]

    assert words in message(model)
    assert words not in message({"name": "m"} if len(model) > 1 else ON_CLAIM)


@pytest.mark.parametrize(("model", "is_told"), [({"name": "org/m"}, True), (ON_CLAIM, False)])
def test_a_pod_that_downloads_onto_its_node_is_told_its_limit_there(model, is_told):
    variables = pod_of(rendered(model=model))["containers"][0]["env"]
    sources = [each["valueFrom"] for each in variables if each["name"] == "DISAGG_DISK_LIMIT"]
    limits = [source["resourceFieldRef"]["resource"] for source in sources]
    assert limits == ["limits.ephemeral-storage"] * is_told
