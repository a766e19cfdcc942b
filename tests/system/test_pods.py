"""A real worker whose ranks are in two `disagg worker` processes, as in two pods."""

import os
import signal
import time

import psutil
import pytest

from disagg_api import rpc
from disagg_api.spec import merged
from tests.support.deployment import wait_until_gone
from tests.support.workers import worker_process


def group_of(model, tensor=2):
    return {
        "model": {"name": str(model)},
        "engine": {"device": "cpu", "transport": "tcp"},
        "prefill": {"nodes": 2, "parallel": {"tensor": tensor}},
    }


@pytest.fixture
def follower_of(tmp_path):
    def start(leader, spec, **env):
        place = {"LWS_LEADER_ADDRESS": "localhost", "LWS_WORKER_INDEX": "1", "LWS_GROUP_SIZE": "2"}
        return worker_process(tmp_path / "follower", spec, leader.port, env=place | env)

    return start


def test_a_leader_refuses_the_wrong_followers_and_drains_when_the_right_one_is_to_stop(
    model, tmp_path, follower_of
):
    spec = group_of(model)
    with worker_process(tmp_path, spec) as leader:
        leader.wait_until_it_says("waiting for rank 1 to join, from the group's pod 1")
        with follower_of(leader, spec, **{rpc.TOKEN_VARIABLE: "another"}) as stranger:
            assert stranger.wait() == 2
            assert f"another {rpc.TOKEN_VARIABLE}" in stranger.last_words
        with follower_of(leader, merged(spec, {"engine": {"maxBatchSize": 32}})) as odd:
            assert odd.wait() == 2
            assert "engine.maxBatchSize: the follower has 32, and its leader 64" in odd.last_words
        assert leader.probe("livez")[0] == 200
        assert "rank 1 is refused: engine.maxBatchSize" in leader.probe("readyz")[1]

        with follower_of(leader, spec) as follower:
            follower.wait_until_it_says("ready: ")
            assert follower.probe("livez")[0] == follower.probe("readyz")[0] == 200
            assert leader.probe("readyz")[0] == 200
            follower.send_signal(signal.SIGTERM)
            assert follower.wait() == leader.wait() == 0


def test_a_follower_waits_for_its_leader_and_its_config_error_ends_both(
    model, tmp_path, follower_of
):
    (tmp_path / "weights").symlink_to(model)
    spec = group_of("./weights")
    with worker_process(tmp_path, spec) as leader:
        leader.send_signal(signal.SIGSTOP)
        with follower_of(leader, spec) as follower:
            follower.wait_until_it_says("waiting for its leader at localhost")
            assert (follower.probe("livez")[0], follower.probe("readyz")[0]) == (200, 503)
            leader.send_signal(signal.SIGCONT)
            assert leader.wait() == follower.wait() == 2
    assert leader.last_words.startswith("rank 1: model.name")
    assert "weights" in leader.last_words


def test_no_rank_outlives_its_leader(model, tmp_path, follower_of):
    spec = group_of(model, tensor=4)
    with worker_process(tmp_path, spec) as leader, follower_of(leader, spec) as follower:
        follower.wait_until_it_says("ready: ")
        forked = [
            child for pod in (leader, follower) for child in psutil.Process(pod.pid).children()
        ]
        assert len(forked) == 2
        for rank in forked:
            rank.suspend()
        leader.kill()
        assert follower.wait() == 1
        wait_until_gone(forked)
    assert "its leader, rank 0, is gone" in follower.last_words


# `importlib.import_module` raises no audit event, so this holds torch's own first import.
SLOW_IMPORT = """
import os, sys, time

def hold(event, arguments):
    while event == "import" and arguments[0].startswith("torch.") and os.path.exists("hold"):
        time.sleep(0.05)

sys.addaudithook(hold)
"""


@pytest.mark.parametrize("node", [0, 1])
def test_a_pod_of_several_ranks_is_live_while_it_imports_torch_and_until_it_has_hung(
    model, tmp_path, node
):
    (tmp_path / "sitecustomize.py").write_text(SLOW_IMPORT)
    (tmp_path / "hold").touch()
    spec = merged(group_of(model, tensor=4), {"engine": {"loadTimeout": "200s" if node else "1s"}})
    flags, env = (f"--node={node}", "--leader=localhost"), {"PYTHONPATH": str(tmp_path)}
    env["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    with worker_process(tmp_path, spec, flags=flags, env=env) as pod:
        if node:
            pod.wait_until_it_says("starting: importing torch")
            assert (pod.probe("livez")[0], pod.probe("readyz")[0]) == (200, 503)
        else:
            pod.wait_until_it_says("importing torch has taken 1 s (loadTimeout)")
            assert pod.probe("livez")[0] == 503
        answering = psutil.Process(pod.pid).children()
    wait_until_gone(answering)


def test_a_follower_waits_for_its_leader_past_the_load_timeout(model, tmp_path):
    spec = merged(group_of(model), {"engine": {"loadTimeout": "100ms"}})
    with worker_process(tmp_path, spec, flags=("--node=1", "--leader=localhost")) as follower:
        follower.wait_until_it_says("waiting for its leader at localhost")
        time.sleep(1)
        assert follower.probe("livez")[0] == 200


def test_a_node_that_cannot_keep_the_model_is_refused_before_the_hub_is_asked(tmp_path):
    (tmp_path / "cache").touch()
    env = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    with worker_process(tmp_path, group_of("owner/model"), env=env) as leader:
        assert leader.wait() == 2
    assert f"must be downloaded, and {tmp_path}/cache cannot be written" in leader.last_words
