"""Pods with no shared cache, whose model is on a hub that then goes down."""

import pytest

from disagg_api.spec import merged
from e2e.harness.client import PROMPTS, Client
from e2e.harness.deployment import TINY_MODEL, Deployment, tiny_spec
from tests.support.hub import COMMIT, NAME, running_hub


def test_a_scale_up_with_the_hub_down_gets_its_weights_from_a_peer(
    cluster, release, namespace, request
):
    if request.config.getoption("--cluster") != "local":
        pytest.skip("the hub is on this machine's loopback")
    with running_hub() as hub:
        hub.push_folder(COMMIT, cluster.shared / TINY_MODEL)
        hub.errors["api"] = [(429, {"Retry-After": "1"})] * 4
        spec = merged(tiny_spec(), {"prefill": {"replicas": 0}, "model": {"name": NAME}})
        del spec["model"]["cache"]
        for role in ("prefill", "decode", "router"):
            (container,) = spec[role]["template"]["spec"]["containers"]
            container["env"] = [{"name": "HF_ENDPOINT", "value": hub.url}]
        chat = Deployment(cluster, namespace, "chat")
        chat.apply(spec)
        chat.wait_until_ready()
    client = Client(chat)
    expected = client.tokens(PROMPTS[0])
    (first,) = chat.owned("pods", "decode")

    chat.scale("decode", 2)

    client.wait_until_ready(workers=2)
    (new,) = (
        p for p in chat.owned("pods", "decode") if p["metadata"]["uid"] != first["metadata"]["uid"]
    )
    assert f"took model.safetensors from peer {first['status']['podIP']}:" in cluster.logs(new)
    assert len(client.fingerprints()) == 1
    assert [client.tokens(PROMPTS[0]) for _ in range(4)] == [expected] * 4
    assert not any(restarts for _, _, restarts in chat.incarnations())
