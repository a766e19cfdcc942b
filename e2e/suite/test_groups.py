"""A real decode worker whose two ranks are in two pods."""

import re
import time

from e2e.harness.client import PROMPTS, Client
from e2e.harness.deployment import Deployment, tiny_spec
from e2e.harness.waiting import wait_for
from e2e.suite.injection import ordered, with_faults

GROUP = {"engine": {"device": "cpu"}, "decode": {"nodes": 2, "parallel": {"tensor": 2}}}


def test_a_group_waits_for_its_second_pod_serves_and_is_replaced_when_that_is_killed(
    cluster, release, namespace
):
    chat = Deployment(cluster, namespace, "chat")

    def waiting_leaders():
        pods = [pod for pod in chat.owned("pods", "decode") if pod["status"]["phase"] == "Running"]
        return [pod for pod in pods if "to join, from the group's pod 1" in cluster.logs(pod)]

    with ordered(cluster, "hold-pod-1"):
        chat.apply(with_faults(chat, tiny_spec(GROUP)))
        leader = wait_for("the leader to wait", waiting_leaders)[0]["metadata"]
        with ordered(cluster, f"short-limits-{leader['name']}"):
            time.sleep(5)
    chat.wait_until_ready()
    assert (leader["name"], leader["uid"], 0) in chat.incarnations("decode")
    client = Client(chat)
    client.wait_until_ready(workers=2)
    expected = client.tokens(PROMPTS[0])
    assert client.handoffs() == 1

    def networks():
        conditions = chat.get()["status"]["conditions"]
        return [c for c in conditions if re.match(r"KV: \w+/.*; collectives: gloo", c["message"])]

    assert wait_for("the network's report", networks)[0]["type"] == "NetworkDegraded"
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
