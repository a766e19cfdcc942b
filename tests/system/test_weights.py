"""Real workers get their files: from one shared download, and from a peer."""

import contextlib
import signal
import socket
from collections import Counter

import pytest

from disagg_api import rpc
from disagg_api.v1 import worker_pb2 as pb
from tests.support.hub import COMMIT, NAME, running_hub
from tests.support.models import tiny_model
from tests.support.polling import attempts
from tests.support.workers import TIMEOUT_S, TOKEN, worker_process

ENGINE = {"device": "cpu", "threads": 1, "transport": "tcp", "kvCache": {"maxTokens": 1024}}
SPEC = {"model": {"name": NAME}, "engine": ENGINE}


@pytest.fixture
def hub(tmp_path):
    with running_hub() as server:
        server.push_folder(COMMIT, tiny_model(tmp_path / "model", small_vocabulary=True))
        # So that one file takes several messages.
        server.files["merges.txt"] = bytes(range(251)) * 40_000
        yield server


async def loaded(worker, **told):
    """Plays the router until the worker is ready, and returns what it loaded."""
    # Its probes answer before it listens for routers.
    for _ in attempts(TIMEOUT_S):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", worker.port)):
            break
    with contextlib.closing(rpc.GrpcDialer(TOKEN).session(worker.address)) as call:
        await call.write(pb.RouterFrame(**told))
        while (info := (await call.read()).info).state != pb.WORKER_STATE_READY:
            assert info.state == pb.WORKER_STATE_STARTING, info.detail
    return info


@pytest.mark.parametrize("transport", ["ucx", pytest.param("nixl", marks=pytest.mark.long)])
async def test_a_worker_of_two_ranks_starts_from_a_peer_with_the_hub_down(
    hub, tmp_path, capfd, transport
):
    def start(name, spec):
        spec = spec | {"engine": ENGINE | {"transport": transport}}
        return worker_process(tmp_path / name, spec, env=hub.environment(tmp_path / name / "cache"))

    with start("old", SPEC) as old:
        theirs = await loaded(old, commit="")
        assert hub.requests["api"] == 1
        hub.stop()
        with start("new", SPEC | {"prefill": {"parallel": {"tensor": 2}}}) as new:
            peers = pb.WeightPeers(addresses=[old.address])
            ours = await loaded(new, commit=COMMIT, weight_peers=peers)
    assert (ours.fingerprint, ours.source.commit) == (theirs.fingerprint, COMMIT)
    log = capfd.readouterr().err
    assert log.count("took the list of files") == log.count("took model.safetensors") == 1
    assert "rank 1: took" not in log


@pytest.mark.long
async def test_each_pod_of_a_group_copies_the_files_once_and_a_frozen_peer_is_passed_over(
    hub, tmp_path, capfd
):
    with contextlib.ExitStack() as stack:

        def start(name, spec, **options):
            env = hub.environment(tmp_path / name / "cache")
            return stack.enter_context(worker_process(tmp_path / name, spec, env=env, **options))

        frozen, old = start("frozen", SPEC), start("old", SPEC)
        await loaded(frozen, commit="")
        theirs = await loaded(old, commit="")
        frozen.send_signal(signal.SIGSTOP)
        hub.stop()
        spec = SPEC | {"prefill": {"nodes": 2, "parallel": {"tensor": 2}}}
        leader = start("leader", spec, flags=["--nodes=2"])
        start(
            "follower",
            spec,
            port=leader.port,
            flags=["--nodes=2", "--node=1", "--leader=127.0.0.1"],
        )
        peers = pb.WeightPeers(addresses=[frozen.address, old.address])
        ours = await loaded(leader, commit=COMMIT, weight_peers=peers)
    assert ours.fingerprint == theirs.fingerprint
    assert capfd.readouterr().err.count(f"took model.safetensors from peer {old.address}") == 2


@pytest.mark.long
async def test_sixteen_workers_on_a_slow_hub_that_answers_429_make_one_download(hub, tmp_path):
    hub.delay_s = 0.5
    hub.errors["api"] = [(429, {"Retry-After": "1"})] * 24
    hub.errors["file"] = [(429, {"Retry-After": "1"})] * 2
    env = hub.environment(tmp_path / "cache")
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(worker_process(tmp_path / str(n), SPEC, env=env)) for n in range(16)
        ]
        for worker in workers:
            worker.wait_until_it_says("ready")
    assert hub.downloads == Counter(hub.files.keys())
    assert hub.requests["api"] == 24 + 16
    assert not list(tmp_path.rglob("*.incomplete"))
