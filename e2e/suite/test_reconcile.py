"""What the operator does to its objects. No model needs to run for these."""

import contextlib
import json

import pytest

from e2e.harness.cluster import CommandError
from e2e.harness.deployment import CHILD_KINDS, Deployment, tiny_spec
from e2e.harness.waiting import TIMEOUT_S, wait_for

LONGEST_NAME = "n" * 32


def ready_deployment(cluster, namespace, name):
    deployment = Deployment(cluster, namespace, name)
    deployment.apply(tiny_spec(pretend=True))
    deployment.wait_until_ready()
    return deployment


@pytest.fixture(scope="module")
def chat(cluster, release, module_namespace):
    return ready_deployment(cluster, module_namespace, "chat")


def by_name(objects):
    return {f"{obj['kind']}/{obj['metadata']['name']}": obj for obj in objects}


def author(request):
    return request["user"]["extra"]["authentication.kubernetes.io/pod-name"][0]


def wait_for_resyncs(release, deployment, count):
    """Each pass over a deployment reads its Secret, which the operator may not watch."""
    path = f"/namespaces/{deployment.namespace}/secrets/{deployment.name}-worker-token"

    def passes():
        return sum(r["verb"] == "get" and path in r["requestURI"] for r in release.requests())

    goal = passes() + count
    wait_for(f"{count} more passes over {deployment.name}", lambda: passes() >= goal)


@pytest.mark.parametrize("role", ["prefill", "decode", "router"])
def test_scaling_a_role_restarts_nothing_else(chat, role):
    before = chat.incarnations()

    chat.change({role: {"replicas": 2}})
    chat.wait_until_ready()
    resource = chat.get()
    assert resource["status"][role]["readyReplicas"] == 2
    assert resource["status"]["observedGeneration"] == resource["metadata"]["generation"]
    assert len(chat.incarnations(role)) == 2
    others = chat.incarnations() - chat.incarnations(role)
    assert before < chat.incarnations()
    assert len(others) == 2

    chat.change({role: {"replicas": 1}})
    wait_for("the extra pod to go", lambda: len(chat.incarnations()) == 3)
    assert others < chat.incarnations()


def test_an_editor_scales_a_role_until_the_specs_own_number_changes(cluster, release, chat):
    def scale():
        return json.loads(chat.kubectl("get", "dsc/chat-decode", "--subresource=scale", "-ojson"))

    def editor_may_scale():
        action = ("patch", "disaggscalers", "--subresource=scale", "--as=editor")
        with contextlib.suppress(CommandError):
            return chat.kubectl("auth", "can-i", *action)

    chat.kubectl("create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor")
    wait_for("the authorizer to see the binding", editor_may_scale)
    chat.kubectl("scale", "dsc/chat-decode", "--replicas=3", "--as=editor")
    wait_for("three workers", lambda: scale()["status"]["replicas"] == 3)
    assert len(cluster.list(chat.namespace, "pods", scale()["status"]["selector"])) == 3

    chat.change({"rollout": {"maxSurge": 2}})
    chat.wait_until_ready()
    assert scale()["spec"]["replicas"] == 3

    for replicas in (2, 1):
        chat.change({"decode": {"replicas": replicas}})
        wait_for("the spec to win", lambda n=replicas: len(chat.incarnations("decode")) == n)
        assert scale()["spec"]["replicas"] == replicas


def test_a_scaler_cannot_turn_prefill_off_or_on(chat):
    with pytest.raises(CommandError, match="keep at least 1, list the role in"):
        chat.scale("prefill", 0)
    chat.change({"prefill": {"replicas": 0}})
    chat.wait_until_ready()
    with pytest.raises(CommandError, match="raise its replicas in the DisaggDeployment"):
        chat.scale("prefill", 1)
    chat.change({"prefill": {"replicas": 1}})
    chat.wait_until_ready()
    wait_for("the other router's config to go", lambda: len(chat.owned("configmaps")) == 2)


def test_every_deleted_child_comes_back_and_the_token_is_the_same(chat):
    before = by_name(chat.owned())
    assert len({obj["kind"] for obj in before.values()}) == len(CHILD_KINDS.split(","))

    chat.kubectl("delete", "--wait=false", *before)

    def replaced():
        now = by_name(chat.owned())
        uids = {obj["metadata"]["uid"] for obj in (*now.values(), *before.values())}
        return now.keys() == before.keys() and len(uids) == 2 * len(before) and now

    after = wait_for("every child to be made again", replaced)
    assert after["Secret/chat-worker-token"]["data"] == before["Secret/chat-worker-token"]["data"]
    chat.wait_until_ready()


@pytest.mark.parametrize(
    ("kind", "path", "value"),
    [
        ("leaderworkersets", "/spec/replicas", 0),
        (
            "leaderworkersets",
            "/spec/leaderWorkerTemplate/restartPolicy",
            "RecreateGroupOnPodRestart",
        ),
        ("deployments", "/spec/template/spec/containers/0/image", "example.invalid/other"),
        ("services", "/spec/selector", {"app": "other"}),
        ("services", "/spec/ports/0/port", 9999),
        ("disaggscalers", "/spec/declaredReplicas", 5),
        ("poddisruptionbudgets", "/spec/maxUnavailable", 0),
        ("networkpolicies", "/spec/ingress", [{}]),
    ],
)
def test_an_edited_child_is_set_back(chat, kind, path, value):
    name, original = next(iter(by_name(chat.owned(kind)).items()))
    patch = json.dumps([{"op": "replace", "path": path, "value": value}])

    edited = json.loads(chat.kubectl("patch", name, "--type=json", "-p", patch, "-o", "json"))

    assert edited["spec"] != original["spec"]
    wait_for(name, lambda: by_name(chat.owned(kind))[name]["spec"] == original["spec"])
    chat.wait_until_ready()


def test_a_second_reconcile_writes_nothing_even_in_a_new_operator(cluster, release, namespace):
    chat = ready_deployment(cluster, namespace, "chat")
    wait_for_resyncs(release, chat, 1)
    with release.scaled_to(0):
        writes = len(release.writes(namespace))

    wait_for_resyncs(release, chat, 3)

    assert writes > 0
    assert [(w["verb"], w["requestURI"]) for w in release.writes(namespace)[writes:]] == []


def test_deleting_the_resource_removes_everything_with_the_operator_down(
    cluster, release, namespace
):
    chat = ready_deployment(cluster, namespace, "chat")
    everything = f"{CHILD_KINDS},statefulsets,replicasets,pods"
    with release.scaled_to(0):
        assert chat.owned(everything)
        chat.kubectl("delete", "dd", chat.name, f"--timeout={TIMEOUT_S}s")
        wait_for("the children to go", lambda: not chat.owned(everything), poll_s=1)


def test_the_longest_name_works_and_a_longer_one_is_refused(cluster, release, namespace):
    longest = ready_deployment(cluster, namespace, LONGEST_NAME)
    assert len(longest.owned("pods")) == 3
    with pytest.raises(CommandError, match=f"name.*{len(LONGEST_NAME)}"):
        Deployment(cluster, namespace, f"{LONGEST_NAME}n").apply(tiny_spec())


def test_of_two_operators_one_writes_and_the_other_takes_over(cluster, release, namespace):
    with release.scaled_to(2):
        leader = wait_for("a leader", release.leader)
        (standby,) = {pod["metadata"]["name"] for pod in release.pods()} - {leader}
        chat = ready_deployment(cluster, namespace, "chat")
        assert {author(write) for write in release.writes(namespace)} == {leader}

        cluster.kubectl("delete", "pod", "-n", release.namespace, leader)
        writes = len(release.writes(namespace))
        chat.change({"decode": {"replicas": 2}})
        chat.wait_until_ready()

        assert {author(write) for write in release.writes(namespace)[writes:]} == {release.leader()}
        assert release.leader() != leader
        assert standby in {pod["metadata"]["name"] for pod in release.pods()}


def test_a_gpu_spec_on_a_cluster_without_gpus_says_so(cluster, release, namespace):
    chat = Deployment(cluster, namespace, "chat")
    chat.apply(tiny_spec({"decode": {"parallel": {"tensor": 4}, "nodes": 2}}, pretend=True))

    assert "nvidia.com/gpu" in chat.wait_for_reason("Unschedulable")
    pods = wait_for("a group of two", lambda: chat.owned("pods", "decode")[1:])
    assert pods[0]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"
