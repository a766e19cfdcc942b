"""Real workers and a real router, while workers hang and the control plane comes and goes."""

import time

import pytest

from e2e.harness.client import PROMPTS, Client, Load
from e2e.harness.deployment import Deployment, tiny_spec
from e2e.suite.injection import ordered, with_faults

STALL_TIMEOUT_S = 5
LIVENESS = {"periodSeconds": 1, "failureThreshold": 3}
# Longer than a stall takes to be noticed and to fail liveness.
SLOW_S = STALL_TIMEOUT_S + LIVENESS["periodSeconds"] * LIVENESS["failureThreshold"] + 3
CHUNK_TOKENS = 32
SETTINGS = {"engine": {"stallTimeout": f"{STALL_TIMEOUT_S}s", "maxBatchTokens": CHUNK_TOKENS}}


@pytest.fixture(scope="module")
def chat(cluster, release, module_namespace):
    """A deployment whose workers took SLOW_S longer to load."""
    chat = Deployment(cluster, module_namespace, "chat")
    spec = with_faults(chat, tiny_spec(SETTINGS), livenessProbe=LIVENESS)
    with ordered(cluster, "load-seconds", SLOW_S):
        started_s = time.monotonic()
        chat.apply(spec)
        chat.wait_until_ready()
        assert time.monotonic() - started_s > SLOW_S
    return chat


@pytest.fixture(scope="module")
def client(chat):
    client = Client(chat)
    client.wait_until_ready(workers=2)
    return client


def test_a_worker_that_loads_slowly_is_not_restarted(chat):
    assert [restarts for _, _, restarts in chat.incarnations()] == [0, 0, 0]


def test_a_worker_in_a_long_prefill_is_not_restarted(cluster, chat, client):
    before = chat.incarnations()
    prompt = [3 + n % 251 for n in range(CHUNK_TOKENS * SLOW_S + 1)]

    with ordered(cluster, "chunk-seconds", 1):
        started_s = time.monotonic()
        slow_answer = client.tokens(prompt)
        assert time.monotonic() - started_s > SLOW_S

    assert slow_answer == client.tokens(prompt)
    assert chat.incarnations() == before


def test_a_worker_whose_loop_hangs_fails_liveness_and_is_restarted(cluster, chat, client):
    expected = client.tokens(PROMPTS[0])
    ((name, uid, restarts),) = chat.incarnations("decode")
    others = chat.incarnations() - chat.incarnations("decode")

    with ordered(cluster, f"hang-{name}"):
        assert client.tokens(PROMPTS[0]) == expected

    assert chat.incarnations() == others | {(name, uid, restarts + 1)}
    assert "failed liveness probe" in chat.events("Killing", about=name)[0]
    (status,) = chat.owned("pods", "decode")[0]["status"]["containerStatuses"]
    assert "stalled" in status["lastState"]["terminated"]["message"]
    assert status["lastState"]["terminated"]["exitCode"] == 1
    chat.wait_until_ready()
    client.wait_until_ready(workers=2)


def test_restarting_the_api_server_loses_no_request_and_no_watch(cluster, chat, client):
    client.wait_until_ready(workers=2)
    before = chat.incarnations()

    with Load(client).running() as load:
        with cluster.api_server_down():
            load.wait_for_answers(50)
        chat.change({"decode": {"replicas": 2}})
        chat.wait_until_ready()
        client.wait_until_ready(workers=3)

    assert before < chat.incarnations()
