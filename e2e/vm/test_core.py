"""The suite's core on one deployment, since pods start slowly here. The tests run in order.

Time limits keep their defaults, so this also shows that those suit a slow node.
"""

import pytest
import torch
from transformers import AutoModelForCausalLM

from e2e.harness.client import ANSWER_TOKENS, PROMPTS, Client
from e2e.harness.deployment import TINY_MODEL, Deployment, tiny_spec
from e2e.harness.waiting import wait_for
from e2e.suite import test_faults, test_rollouts
from e2e.suite.injection import with_faults


@pytest.fixture(scope="module")
def chat(cluster, release, module_namespace):
    return Deployment(cluster, module_namespace, "chat")


@pytest.fixture(scope="module")
def spec(chat):
    # Three misses take as long as a stalled worker waits before it exits by itself.
    return with_faults(chat, tiny_spec(), livenessProbe={"failureThreshold": 2})


@pytest.fixture(scope="module")
def client(chat, spec):
    chat.apply(spec)
    chat.wait_until_ready()
    client = Client(chat)
    client.wait_until_ready(workers=2)
    return client


def answer_of_transformers(folder, prompt):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    output = model.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=ANSWER_TOKENS, eos_token_id=None
    )
    return output[0, len(prompt) :].tolist()


def test_the_images_start_at_the_first_try(release, chat, client):
    pods = release.pods() + chat.owned("pods")
    statuses = [status for pod in pods for status in pod["status"]["containerStatuses"]]

    assert [(s["containerID"].split(":")[0], s["restartCount"]) for s in statuses] == [
        ("containerd", 0)
    ] * 4


def test_the_answer_is_that_of_transformers_through_a_hand_off(cluster, client):
    expected = answer_of_transformers(cluster.shared / TINY_MODEL, PROMPTS[0])

    assert client.tokens(PROMPTS[0]) == expected
    wait_for("the hand-off to be counted", lambda: client.handoffs() == 1)


test_a_hung_worker_is_restarted_by_its_probe = (
    test_faults.test_a_worker_whose_loop_hangs_fails_liveness_and_is_restarted
)
test_a_rollout_loses_no_request = (
    test_rollouts.test_a_change_of_model_loses_no_request_though_the_operator_is_killed
)
