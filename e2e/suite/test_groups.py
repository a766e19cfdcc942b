"""A real decode worker whose two ranks are in two pods."""

from e2e.harness.client import PROMPTS, Client
from e2e.harness.deployment import Deployment, tiny_spec
from e2e.suite.injection import ordered, with_faults

GROUP = {"engine": {"device": "cpu"}, "decode": {"nodes": 2, "parallel": {"tensor": 2}}}


def test_a_group_of_two_pods_serves_and_is_replaced_when_its_follower_is_killed(
    cluster, release, namespace
):
    chat = Deployment(cluster, namespace, "chat")
    chat.apply(with_faults(chat, tiny_spec(GROUP)))
    chat.wait_until_ready()
    client = Client(chat)
    client.wait_until_ready(workers=2)
    expected = client.tokens(PROMPTS[0])
    assert client.handoffs() == 1
    group = chat.incarnations("decode")
    others = chat.incarnations() - group
    (_, _, _), (follower, _, _) = sorted(group)

    with ordered(cluster, f"die-{follower}"):
        assert client.tokens(PROMPTS[0]) == expected

    chat.wait_until_ready()
    replaced = chat.incarnations("decode")
    assert len(replaced) == 2
    assert {uid for _, uid, _ in replaced}.isdisjoint(uid for _, uid, _ in group)
    assert chat.incarnations() - replaced == others
    client.wait_until_ready(workers=2)
    handoffs = client.handoffs()
    assert len(client.tokens(PROMPTS[1])) == len(expected)
    assert client.handoffs() == handoffs + 1
