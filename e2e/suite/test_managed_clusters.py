"""What managed clusters do to a deployment: assign its user, queue its pods, lack a feature."""

import json

import pytest
import yaml

from disagg_operator.plan.status import condition_of
from e2e.harness.chart import CHART
from e2e.harness.client import PROMPTS, Client
from e2e.harness.deployment import Deployment, manifest, tiny_spec
from e2e.harness.waiting import wait_for
from e2e.suite.test_reconcile import wait_for_resyncs

# As OpenShift assigns them. The image's /etc/passwd has no such user.
ASSIGNED = {"runAsUser": 1000680000, "runAsGroup": 0, "fsGroup": 1000680000}
QUEUE = {"kueue.x-k8s.io/queue-name": "serving"}


def test_pods_serve_under_a_user_that_the_image_does_not_know(cluster, release, namespace):
    """The suite's operator runs under one throughout."""
    (operator,) = release.pods()
    assert operator["spec"]["securityContext"]["runAsUser"] == ASSIGNED["runAsUser"]
    assigned = {"template": {"spec": {"securityContext": ASSIGNED}}}
    chat = Deployment(cluster, namespace, "chat")
    chat.apply(tiny_spec(dict.fromkeys(("prefill", "decode", "router"), assigned)))
    chat.wait_until_ready()
    client = Client(chat)
    client.wait_until_ready(workers=2)

    assert client.tokens(PROMPTS[0])
    assert client.handoffs() == 1
    assert {restarts for _, _, restarts in chat.incarnations()} == {0}


@pytest.mark.parametrize(
    ("flags", "is_openshift"),
    [
        ([], False),
        (["--api-versions=security.openshift.io/v1"], True),
        (["--api-versions=security.openshift.io/v1", "--set=openShift=false"], False),
        (["--set=openShift=true"], True),
    ],
)
def test_the_chart_names_no_user_and_notices_openshift(cluster, flags, is_openshift):
    objects = yaml.safe_load_all(cluster.helm("template", "disagg", CHART, *flags))
    (pod,) = (o["spec"]["template"]["spec"] for o in objects if o and o["kind"] == "Deployment")
    assert pod["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}
    assert ("--openshift" in pod["containers"][0]["args"]) == is_openshift


def test_a_new_deployment_has_a_status_that_no_one_takes_for_done(cluster, release, namespace):
    flags = ("--dry-run=server", "-o", "json")
    created = json.loads(cluster.apply(namespace, manifest("new", tiny_spec()), flags=flags))
    assert (created["metadata"]["generation"], created["status"]["observedGeneration"]) == (1, -1)


def test_queued_pods_say_what_they_wait_for_and_what_the_queue_adds_stays(
    cluster, release, namespace
):
    def gated(gate):
        template = {"metadata": {"labels": QUEUE}, "spec": {"schedulingGates": [{"name": gate}]}}
        return {"metadata": {"labels": QUEUE}, "template": template}

    def admit(role):
        (pod,) = wait_for(f"a {role} pod", lambda: chat.owned("pods", role))
        patch = json.dumps({"spec": {"schedulingGates": None}})
        chat.kubectl("patch", "pod", pod["metadata"]["name"], "--type=merge", "-p", patch)

    chat = Deployment(cluster, namespace, "chat")
    roles = {"decode": gated("kueue.x-k8s.io/admission"), "prefill": gated("example.com/budget")}
    chat.apply(tiny_spec(roles, pretend=True))
    for role, words in (("decode", "from the queue serving"), ("prefill", "example.com/budget")):
        wait_for(words, lambda w=words: w in chat.wait_for_reason("SchedulingGated"))
        admit(role)
    chat.wait_until_ready()
    assert not condition_of(chat.get()["status"], "Reconciling")

    # Kueue's webhook adds these to a set's template.
    (lws,) = chat.owned("leaderworkersets", "decode")
    assert lws["metadata"]["labels"].items() > QUEUE.items()
    added = {"metadata": {"annotations": {"kueue.x-k8s.io/pod-group-serving": "true"}}}
    patch = json.dumps({"spec": {"leaderWorkerTemplate": {"workerTemplate": added}}})
    chat.kubectl("patch", "leaderworkerset", lws["metadata"]["name"], "--type=merge", "-p", patch)
    wait_for_resyncs(release, chat, 2)

    def writes_to_the_set():
        return [w for w in release.writes(namespace) if lws["metadata"]["name"] in w["requestURI"]]

    assert len(writes_to_the_set()) == 1


def test_a_cluster_without_image_volumes_says_so_and_gets_no_pod(cluster, release, namespace):
    """In Kubernetes 1.34 the feature is off by default."""
    chat = Deployment(cluster, namespace, "chat")
    chat.apply(tiny_spec({"model": {"name": "/weights", "image": "example.com/m:1"}}, pretend=True))

    assert "this cluster has no image volumes" in chat.wait_for_reason("Rejected")
    assert condition_of(chat.get()["status"], "Stalled")["status"] == "True"
    assert chat.owned("leaderworkersets,deployments") == []
