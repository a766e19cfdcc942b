"""One deployment's day of changes, under a load that may lose nothing. The tests run in order."""

import time

import pytest

from disagg_api.spec import ROLES, merged
from e2e.harness.chart import IMAGES
from e2e.harness.client import PROMPTS, Client, Load
from e2e.harness.deployment import OTHER_MODEL, Deployment, tiny_spec
from e2e.harness.waiting import wait_for
from e2e.suite.injection import ordered, with_faults

# Answers then take half a second, so that whatever stops has requests in flight.
STEP_S = 0.02
STEP_OF_A_LONG_ANSWER_S = 10


@pytest.fixture(scope="module")
def chat(cluster, release, module_namespace):
    return Deployment(cluster, module_namespace, "chat")


@pytest.fixture(scope="module")
def spec(chat):
    return with_faults(chat, tiny_spec({role: {"replicas": 2} for role in ROLES}))


@pytest.fixture(scope="module")
def client(cluster, chat, spec):
    chat.apply(spec)
    chat.wait_until_ready()
    with ordered(cluster, "step-seconds", STEP_S):
        yield Client(chat)


def wait_until_settled(chat):
    """Until the last old pod has gone, and with it the last chance to lose a request."""
    chat.wait_until_ready()
    wait_for("the old pods to go", lambda: len(chat.incarnations()) == 3, poll_s=0.5)


def workers(chat):
    return chat.incarnations("prefill") | chat.incarnations("decode")


def test_scaling_each_role_down_loses_no_request(chat, client):
    client.wait_until_ready(workers=4)
    before = chat.incarnations()

    with Load(client).running():
        for role in ROLES:
            chat.scale(role, 1)
        wait_until_settled(chat)

    assert chat.incarnations() < before


def test_a_revision_that_never_gets_ready_says_why_and_is_rolled_back(chat, spec, client):
    before, revision = chat.incarnations(), chat.get()["status"]["revision"]

    with Load(client).running():
        chat.apply(merged(spec, {"engine": {"maxSeqLen": 8192, "kvCache": {"maxTokens": 8192}}}))
        message = chat.wait_for_reason("WorkerFailed")
        chat.apply(spec)
        wait_until_settled(chat)

    assert "maxSeqLen" in message
    assert "4096" in message.replace(",", "")
    assert "Traceback" not in message
    words = message.partition(": ")[2]  # Either role may have failed first.
    assert any(event.endswith(words) for event in chat.events("WorkerFailed"))
    assert (chat.incarnations(), chat.get()["status"]["revision"]) == (before, revision)


def test_a_change_of_model_loses_no_request_though_the_operator_is_killed(
    cluster, release, chat, spec, client
):
    before, operator = chat.incarnations(), release.leader()

    with Load(client, model_changes=True).running():
        chat.apply(merged(spec, {"model": {"name": f"/models/{OTHER_MODEL}"}}))
        wait_for("the rollout to start", lambda: len(chat.owned("lws")) == 4)
        cluster.kubectl("delete", "pod", "-n", release.namespace, operator, "--force")
        assert before <= chat.incarnations()
        wait_until_settled(chat)

    assert before.isdisjoint(chat.incarnations())
    assert release.leader() != operator


def test_applying_the_old_spec_brings_the_old_model_back_and_loses_no_request(chat, spec, client):
    with Load(client, model_changes=True).running():
        chat.apply(spec)
        wait_until_settled(chat)


def test_an_upgrade_of_the_operator_replaces_only_the_router_and_loses_no_request(
    release, chat, client
):
    image = f"docker.io/library/{IMAGES['control']}"  # Another name for it, on kind too.
    before, operator = workers(chat), release.leader()

    def router_images():
        return [pod["spec"]["containers"][0]["image"] for pod in chat.owned("pods", "router")]

    with Load(client).running():
        release.upgrade(f"images.control={image}")
        wait_for("the router to be replaced", lambda: router_images() == [image], poll_s=0.5)

    assert workers(chat) == before
    assert release.leader() != operator


def test_a_router_and_the_only_decode_worker_stay_for_an_answer_that_outlasts_their_drains(
    cluster, chat, client
):
    """The router rolls, and then the worker is evicted. Their drains take 66 s and 20 s."""
    expected = client.tokens(PROMPTS[0])
    (decode,), (router,) = chat.incarnations("decode"), chat.incarnations("router")

    def is_terminating():
        return "deletionTimestamp" in cluster.get(chat.namespace, "pod", router[0])["metadata"]

    with ordered(cluster, "step-seconds", STEP_OF_A_LONG_ANSWER_S):
        tokens = client.stream(PROMPTS[0])
        first = next(tokens)
        chat.change({"router": {"maxQueue": 99}})
        wait_for("the old router to be told to go", is_terminating, poll_s=0.2)
        chat.kubectl("delete", "pod", decode[0], "--wait=false")
        time.sleep(68)
        assert {decode, router} <= chat.incarnations()
    assert [first, *tokens] == expected

    wait_for("both to go", lambda: not {decode, router} & chat.incarnations(), poll_s=0.5)
    chat.wait_until_ready()
