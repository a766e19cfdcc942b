"""TensorRT-LLM's documented launch, with `disagg` put before each command."""

import asyncio
import contextlib
import json
import os
import shlex
import signal
import subprocess

import openai
import pytest

from disagg_api.errors import ConfigError
from disagg_cli.launcher.ports import Ports
from disagg_cli.trtllm.serving.orchestrator import Servers
from tests.support.deployment import DIRECT, DISAGG, Deployment, wait_until_gone
from tests.support.traffic import all_at_once, client, one_by_one, wait_until_no_block_is_held


class Script:
    """Runs commands in the background, in one folder, with no token set."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.ports = stack.enter_context(Ports())
        self._environment = {**os.environ, "XDG_STATE_HOME": str(folder), "DISAGG_WORKER_TOKEN": ""}

    def free_port(self):
        return self.ports.reserve("127.0.0.1")

    def start(self, line, port, **environment):
        path = self.folder / f"log_{port}"
        with path.open("ab") as log:
            process = subprocess.Popen(
                [*DISAGG, *shlex.split(line)],
                cwd=self.folder,
                env=self._environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        started = Deployment(process, path)
        started.url = f"http://localhost:{port}"
        self._stack.callback(self._end, started)
        return started

    def _end(self, started):
        if started.process.poll() is None:
            children = started.processes()
            started.process.kill()
            started.process.wait()
            wait_until_gone(children)
        print(started.log)


def health(started):
    """As scripts wait: an error status raises, and so counts as not yet."""
    return started.wait_for(lambda: json.load(DIRECT.open(f"{started.url}/health", timeout=30)))


def _ids(chunk):
    return getattr(chunk.choices[0], "token_ids", None) or ()


@pytest.fixture
def script(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Script(tmp_path, stack)


@pytest.fixture(scope="module")
def requests(workload):
    return [each for each in workload if len(each["prompt"]) > 1][:40]


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory, model, requests):
    """The answers of a server with no transceiver, which is a whole deployment."""
    with contextlib.ExitStack() as stack:
        script = Script(tmp_path_factory.mktemp("alone"), stack)
        line = f"trtllm-serve {model} --port 0 --report_addr address --max_batch_size 4"
        server = script.start(line, 0, CUDA_VISIBLE_DEVICES="")
        server.url = "http://" + server.wait_for((script.folder / "address").read_text).strip()
        health(server)
        assert [worker["role"] for worker in server.workers()] == ["decode"]
        answers = asyncio.run(one_by_one(server, requests))
    assert len(set(map(tuple, answers))) > 25, "the model must heed its context"
    return answers


def test_two_context_servers_one_generation_server_and_an_orchestrator(
    script, model, requests, unsplit
):
    port, *ports = (script.free_port() for _ in range(4))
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
    orchestrator = script.start("trtllm-serve disaggregated -c disagg_config.yaml", port)
    assert health(orchestrator)["state"] == "ready"
    assert [health(server)["role"] for server in servers] == ["prefill", "prefill", "decode"]

    assert asyncio.run(all_at_once(orchestrator, requests)) == unsplit
    wait_until_no_block_is_held(orchestrator)
    assert all(worker["handoffs"] > 2 for worker in orchestrator.workers("prefill"))
    assert {worker["transport"] for worker in orchestrator.workers()} == {"nixl"}

    # A role is for life, and only the token's holders can give one.
    with pytest.raises(openai.BadRequestError, match="this is a context server"):
        asyncio.run(one_by_one(servers[0], requests[:1]))
    token = (script.folder / "disagg/worker-token").read_text()
    for secret, words in ((token, "gave it the other role"), ("guess", "has another token")):
        with pytest.raises(ConfigError, match=words):
            asyncio.run(Servers({"decode": [f"localhost:{ports[0]}"]}, secret).wait_for_all(60))

    # A server that is started again has no role and other ports, and is found all the same.
    children = servers[0].processes()
    servers[0].process.send_signal(signal.SIGTERM)
    assert servers[0].process.wait(60) == 0
    wait_until_gone(children)
    before = {worker["id"] for worker in orchestrator.workers()}
    start_server(0)
    orchestrator.wait_for(
        lambda: (
            sorted((each["state"], each["id"] in before) for each in orchestrator.workers())
            == [("ready", False), ("ready", True), ("ready", True)]
        )
    )
    assert asyncio.run(all_at_once(orchestrator, requests)) == unsplit


def test_a_server_answers_clients_itself_until_it_is_claimed_for_context(
    script, model, requests, unsplit
):
    port = script.free_port()
    line = (
        f"trtllm-serve serve {model} --port {port} --set cache_transceiver_config.backend=default"
    )
    server = script.start(line, port, CUDA_VISIBLE_DEVICES="")
    assert health(server)["state"] == "standby"

    async def streamed(request):
        async with client(server) as api:
            assert [card.id async for card in api.models.list()] == [str(model)]
            chunks = await api.completions.create(**request, stream=True)
            return [token async for chunk in chunks for token in _ids(chunk)]

    assert asyncio.run(streamed(requests[0] | {"model": "any"})) == unsplit[0]
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        asyncio.run(one_by_one(server, [requests[0] | {"max_tokens": -1}]))

    serving = [each for each in server.processes() if "disagg_cli" in each.cmdline()]
    assert len(serving) == 2
    token = (script.folder / "disagg/worker-token").read_text()
    asyncio.run(Servers({"prefill": [f"localhost:{port}"]}, token).wait_for_all(60))
    assert health(server)["role"] == "prefill"
    assert not any(each.is_running() for each in serving)
