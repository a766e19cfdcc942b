"""The built-in autoscaler, on real workers under real load."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.harness.client import PROMPTS, Client
from e2e.harness.cluster import CommandError
from e2e.harness.deployment import TINY_MODEL, Deployment, manifest, tiny_spec
from e2e.harness.waiting import wait_for

TARGETS = {"timeToFirstToken": "10s", "timeBetweenTokens": "1s", "gpuBudget": 3}
USERS = 5
LONG_ANSWER, SHORT_ANSWER = 200, 8


class Users:
    """At first all of them ask without a pause. Each answer must be the undisturbed one."""

    def __init__(self, client):
        self._client = client
        self._expected = self._tokens(LONG_ANSWER)
        self.quiet, self.gone = threading.Event(), threading.Event()

    def rush(self):
        while not self.quiet.is_set():
            assert self._tokens(LONG_ANSWER) == self._expected

    def linger(self):
        """Idle enough for one worker, whose two places must hold a Poisson count's spare too."""
        took_s = 0
        while not self.gone.wait(min(19 * took_s, 8)):
            began = time.monotonic()
            assert self._tokens(SHORT_ANSWER) == self._expected[:SHORT_ANSWER]
            took_s = time.monotonic() - began

    def _tokens(self, count):
        completion = self._client.openai.completions.create(
            model=TINY_MODEL,
            prompt=PROMPTS[0],
            max_tokens=count,
            temperature=0,
            extra_body={"return_token_ids": True, "ignore_eos": True},
        )
        return completion.choices[0].model_dump()["token_ids"]


def test_load_adds_a_worker_and_quiet_removes_it_with_no_request_lost(cluster, release, namespace):
    chat = Deployment(cluster, namespace, "chat")
    chat.apply(tiny_spec({"decode": {"engine": {"maxBatchSize": 2}}}))
    chat.wait_until_ready()
    client = Client(chat)
    client.wait_until_ready(workers=2)
    first_pods = chat.incarnations()
    chat.change({"autoscaling": TARGETS | {"interval": "1s", "scaleDownAfter": "2s"}})

    users = Users(client)
    with ThreadPoolExecutor(USERS + 1) as pool:
        asking = [pool.submit(users.linger), *(pool.submit(users.rush) for _ in range(USERS))]
        try:
            client.wait_until_ready(workers=3)
            assert len(chat.incarnations("decode")) == 2
            users.quiet.set()
            wait_for("the added worker to go", lambda: chat.incarnations() == first_pods, poll_s=1)
        finally:
            users.quiet.set()
            users.gone.set()
    for each in asking:
        each.result()

    # On a busy machine two seconds of figures are noisy, so there may have been more changes.
    for reason, words in {
        "ScaledUp": r"decode from 1 to 2, for the load expected.*\(limited by maxBatchSize\)$",
        "ScaledDown": "decode from 2 to 1, as the rest were spare for 2s",
        "ScalingLimited": ".*raise autoscaling.gpuBudget",
    }.items():
        events = chat.events(reason)
        assert any(re.match(words, event) for event in events), events


def test_a_deployment_goes_to_zero_and_answers_the_request_that_wakes_it(
    cluster, release, namespace
):
    zero = {"minReplicas": 0}
    autoscaling = TARGETS | {
        "interval": "1s",
        "scaleDownAfter": "1h",
        "prefill": zero,
        "decode": zero,
    }
    chat = Deployment(cluster, namespace, "chat")
    # No worker starts within this queueTimeout, and with no fallback the answer needs both roles.
    router = {"queueTimeout": "1s", "fallback": "never"}
    chat.apply(tiny_spec({"autoscaling": autoscaling, "router": router}))
    chat.wait_until_ready()
    client = Client(chat)
    client.wait_until_ready(workers=2)
    expected = client.tokens(PROMPTS[0])

    chat.change({"autoscaling": {"scaleDownAfter": "2s"}})
    chat.wait_for_reason("Idle")
    wait_for("the workers to go", lambda: chat.incarnations() == chat.incarnations("router"))

    # A router that has never seen a worker, and no second poll within the test.
    first_router = chat.incarnations()
    chat.change({"autoscaling": {"interval": "1h"}, "router": {"maxQueue": 7}})
    wait_for("the router to be replaced", lambda: chat.incarnations().isdisjoint(first_router))
    chat.wait_until_ready()
    client = Client(chat)
    assert [model.id for model in client.openai.models.list()] == [TINY_MODEL]
    assert chat.events("ScaledUp") == []

    assert list(client.stream(PROMPTS[0])) == expected
    assert client.handoffs() == 1
    assert sorted(chat.events("ScaledUp")) == [
        f"{role} from 0 to 1, for a request" for role in ("decode", "prefill")
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"autoscaling": {}}, r"autoscaling\.timeToFirstToken: Required"),
        ({"prefill": {"replicas": 0}}, r"spec\.autoscaling.*one has 0 replicas"),
        ({"decode": {"parallel": {"tensor": 4}}}, r"autoscaling\.gpuBudget.*raise the budget"),
        (
            {
                "autoscaling": TARGETS | {"decode": {"minReplicas": 0}},
                "decode": {"parallel": {"tensor": 4}},
            },
            r"autoscaling\.gpuBudget.*at least one worker of each",
        ),
        (
            {"autoscaling": TARGETS | {"decode": {"minReplicas": 2, "maxReplicas": 1}}},
            r"autoscaling\.decode\.minReplicas.*above maxReplicas",
        ),
    ],
)
def test_apply_refuses_a_bad_combination(cluster, release, module_namespace, fields, words):
    spec = {"model": {"name": "org/model"}, "autoscaling": TARGETS} | fields
    with pytest.raises(CommandError, match=words):
        cluster.apply(module_namespace, manifest("bad", spec))
