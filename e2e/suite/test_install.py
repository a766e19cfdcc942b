"""From `helm install` to a right answer, in both scopes of the chart."""

import pytest
import yaml

from e2e.harness.chart import CHART, Release
from e2e.harness.client import PROMPTS, Client
from e2e.harness.cluster import CommandError
from e2e.harness.deployment import Deployment, tiny_spec
from e2e.harness.tools import REPO
from e2e.harness.waiting import wait_for
from tests.support.models import REAL_MODEL, real_model

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER_TOKENS = 8
DECISION = "authorization.k8s.io/decision"


def answer_of_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer  # slow, and needed once

    tokenizer = AutoTokenizer.from_pretrained(real_model())
    model = AutoModelForCausalLM.from_pretrained(real_model(), dtype="float32")
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**prompt, do_sample=False, max_new_tokens=ANSWER_TOKENS)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.fixture
def assert_worked_within_its_rights(cluster):
    """Looks at this test's requests only: a restarting API server forbids anything for a moment."""
    earlier = len(cluster.audited())

    def check(namespace, account):
        user = f"system:serviceaccount:{namespace}:{account}"
        requests = [r for r in cluster.audited()[earlier:] if r["user"]["username"] == user]
        assert "pods" in {r.get("objectRef", {}).get("resource") for r in requests}
        forbidden = [r for r in requests if r["annotations"].get(DECISION) == "forbid"]
        assert [(r["verb"], r["requestURI"]) for r in forbidden] == []

    return check


def test_the_cpu_example_answers_as_transformers_does_through_a_hand_off(
    cluster, release, namespace, assert_worked_within_its_rights
):
    example = REPO / "examples" / "cpu.yaml"
    chat = Deployment(cluster, namespace, yaml.safe_load(example.read_text())["metadata"]["name"])
    chat.kubectl("apply", "-f", str(example))
    expected = answer_of_transformers()
    chat.wait_until_ready()

    client = Client(chat)
    client.wait_until_ready(workers=2)
    assert client.handoffs() == 0
    reply = client.openai.chat.completions.create(
        model=REAL_MODEL, messages=QUESTION, temperature=0, max_tokens=ANSWER_TOKENS
    )

    assert "Paris" in expected
    assert reply.choices[0].message.content == expected
    wait_for("the hand-off to be counted", lambda: client.handoffs() == 1)
    assert chat.get()["status"]["url"] == f"http://{chat.name}.{namespace}.svc:8000/v1"
    assert_worked_within_its_rights(release.namespace, "disagg-operator")
    assert_worked_within_its_rights(namespace, f"{chat.name}-router")


def test_a_release_for_one_namespace_serves_there_and_touches_nothing_else(
    cluster, release, namespace, module_namespace, assert_worked_within_its_rights
):
    inside = Deployment(cluster, namespace, "inside")
    outside = Deployment(cluster, module_namespace, "outside")
    own = Release(cluster, namespace)
    with release.scaled_to(0):
        outside.apply(tiny_spec(pretend=True))
        inside.apply(tiny_spec({"prefill": {"replicas": 0}}))
        own.install("scope=namespace")
        inside.wait_until_ready()

        assert len(Client(inside).tokens(PROMPTS[0])) == 24
        assert outside.owned() == []
        assert_worked_within_its_rights(namespace, "disagg-operator")
        assert_worked_within_its_rights(namespace, "disagg-router")
        installed = yaml.safe_load_all(cluster.helm("get", "manifest", "disagg", "-n", namespace))
        assert not [obj["kind"] for obj in installed if obj and obj["kind"].startswith("Cluster")]
        own.uninstall()
    outside.wait_until_ready()


@pytest.mark.parametrize(
    "action",
    ["list secrets", "create pods", "create clusterrolebindings", "delete disaggdeployments"],
)
def test_the_operator_lacks_rights_that_it_does_not_need(cluster, release, action):
    user = f"system:serviceaccount:{release.namespace}:disagg-operator"
    with pytest.raises(CommandError, match=r"(?m)^no$"):
        cluster.kubectl("auth", "can-i", *action.split(), f"--as={user}")


@pytest.mark.parametrize(
    ("value", "words"),
    [("scope=galaxy", "scope.*namespace"), ("replica=2", "replica"), ("replicas=two", "replicas")],
)
def test_the_values_schema_refuses_a_bad_value_by_name(cluster, value, words):
    with pytest.raises(CommandError, match=f"(?s)schema.*{words}"):
        cluster.helm("install", "bad", CHART, "--dry-run=client", f"--set={value}")


def test_without_leader_worker_set_status_says_how_to_install_it(cluster, release, namespace):
    chat = Deployment(cluster, namespace, "chat")
    try:
        with release.scaled_to(0):
            cluster.remove_lws()
        chat.apply(tiny_spec(pretend=True))
        assert "kubectl apply --server-side" in chat.wait_for_reason("LeaderWorkerSetMissing")
    finally:
        cluster.install_lws()
    chat.wait_until_ready()
