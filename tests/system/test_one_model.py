"""A deployment serves one model, whatever becomes of the files under its name."""

import contextlib
import json
import os
import signal

import pytest

from disagg_api import rpc
from disagg_api.v1 import worker_pb2 as pb
from tests.support.deployment import deploy
from tests.support.hub import NAME, running_hub
from tests.support.models import tiny_model
from tests.support.workers import TOKEN, worker_process


def write_model(folder, seed):
    """Each seed has its own weights, and its own default of one sampling setting."""
    tiny_model(folder, seed=seed, small_vocabulary=True)
    biased = {"do_sample": False, "repetition_penalty": 1 + seed}
    (folder / "generation_config.json").write_text(json.dumps(biased))
    return folder


def answers(deployment):
    def ask():
        body = {"prompt": "Hello there", "max_tokens": 24, "ignore_eos": True}
        with deployment.open_completion(body | {"return_token_ids": True}) as response:
            return tuple(json.load(response)["choices"][0]["token_ids"])

    return {ask() for _ in range(8)}


def restart(deployment, worker):
    os.kill(worker["pid"], signal.SIGKILL)

    def loaded():
        (now,) = (w for w in deployment.workers() if w["address"] == worker["address"])
        return now["id"] != worker["id"] and now["fingerprint"] and now["pid"] and now

    return deployment.wait_for(loaded)


def test_new_files_are_not_served_until_all_workers_have_them(tmp_path):
    folder, settings = write_model(tmp_path / "model", 0), {"router.placement": "roundRobin"}
    with deploy(folder, prefill=0, decode=2, settings=settings) as deployment:
        (old,), (first, second) = answers(deployment), deployment.workers()
        write_model(folder, 1)

        assert "other weights than the deployment serves" in restart(deployment, first)["detail"]
        assert deployment.status()["state"] == "degraded"
        assert answers(deployment) == {old}

        os.kill(deployment.router_pid(), signal.SIGKILL)
        deployment.wait_for(lambda: "router is back" in deployment.log)
        deployment.wait_for(lambda: deployment.status()["state"] == "degraded")
        assert answers(deployment) == {old}

        restart(deployment, second)
        deployment.wait_for(lambda: deployment.status()["state"] == "ready")
        (new,) = answers(deployment)
    with deploy(folder, prefill=0) as fresh:
        assert answers(fresh) == {new} != {old}


@pytest.mark.parametrize("told", ["a" * 40, ""])
async def test_a_new_worker_loads_the_deployment_s_commit_and_not_the_branch_s(tmp_path, told):
    with running_hub() as hub:
        for seed, commit in enumerate(["a" * 40, "b" * 40]):
            folder = write_model(tmp_path / commit, seed)
            hub.push(commit, {file.name: file.read_bytes() for file in folder.iterdir()})
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
        }
        env["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
        spec = {"model": {"name": NAME}, "engine": {"transport": "tcp"}}
        with worker_process(tmp_path, spec, env=env) as worker:
            worker.wait_until_it_says("starting")
            address = f"127.0.0.1:{worker.port}"
            with contextlib.closing(rpc.GrpcDialer(TOKEN).session(address)) as call:
                await call.write(pb.RouterFrame(commit=told))
                while not (commit := (await call.read()).info.source.commit):
                    pass
    assert commit == (told or "b" * 40)
