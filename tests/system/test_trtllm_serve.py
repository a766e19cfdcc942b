"""TensorRT-LLM's documented launch, with `disagg` put before each command."""

import asyncio
import os
import signal

from tests.support.deployment import wait_until_gone
from tests.support.ports import reserved_port
from tests.support.scripts import health
from tests.support.traffic import all_at_once, client, wait_until_no_block_is_held


def _ids(chunk):
    return getattr(chunk.choices[0], "token_ids", None) or ()


async def streamed(server, request):
    async with client(server) as api:
        chunks = await api.completions.create(**request, stream=True)
        return [token async for chunk in chunks for token in _ids(chunk)]


def test_two_context_servers_one_generation_server_and_an_orchestrator(script, model, workload):
    requests = [each for each in workload if len(each["prompt"]) > 1][:24]
    port, *ports = (reserved_port() for _ in range(4))
    transceiver = "cache_transceiver_config:\n  backend: NIXL\n"
    (script.folder / "context_config.yml").write_text(
        f"disable_overlap_scheduler: True\n{transceiver}"
    )
    (script.folder / "gen_config.yml").write_text(transceiver)
    (script.folder / "disagg_config.yaml").write_text(
        f"hostname: localhost\nport: {port}\nbackend: pytorch\n"
        f"context_servers:\n  num_instances: 2\n  urls:\n"
        f'      - "localhost:{ports[0]}"\n      - "localhost:{ports[1]}"\n'
        f'generation_servers:\n  num_instances: 1\n  urls:\n      - "localhost:{ports[2]}"\n'
    )

    def start_server(index):
        config = "gen_config.yml" if index == 2 else "context_config.yml"
        line = (
            f"trtllm-serve {model} --host localhost --port {ports[index]} --backend pytorch "
            f"--config ./{config}"
        )
        # Where there is a driver, a GPU that is missing would be an error.
        gpu = "" if os.path.exists("/dev/nvidiactl") else str(index)  # noqa: PTH110
        return script.start(line, ports[index], CUDA_VISIBLE_DEVICES=gpu)

    servers = [start_server(index) for index in range(3)]
    assert [health(server)["state"] for server in servers] == ["standby"] * 3
    assert "runs on the CPU" in servers[0].log

    # Until it is claimed, a server answers by itself, which gives the answers without a split.
    unsplit = asyncio.run(all_at_once(servers[0], requests))
    assert len(set(map(tuple, unsplit))) > 15, "the model must heed its context"
    assert asyncio.run(streamed(servers[0], requests[0] | {"model": "any"})) == unsplit[0]
    serving = [each for each in servers[0].processes() if "disagg_cli" in each.cmdline()]
    assert len(serving) == 2

    orchestrator = script.start("trtllm-serve disaggregated -c disagg_config.yaml", port)
    assert health(orchestrator)["state"] == "ready"
    assert [health(server)["role"] for server in servers] == ["prefill", "prefill", "decode"]
    assert not any(each.is_running() for each in serving)

    assert asyncio.run(all_at_once(orchestrator, requests)) == unsplit
    wait_until_no_block_is_held(orchestrator)
    assert all(worker["handoffs"] > 2 for worker in orchestrator.workers("prefill"))
    assert {worker["transport"] for worker in orchestrator.workers()} == {"nixl"}

    children = servers[0].processes()
    servers[0].process.send_signal(signal.SIGTERM)
    assert servers[0].process.wait(60) == 0
    wait_until_gone(children)
