"""What `disagg trtllm-serve` does before it starts a worker."""

import asyncio
import socket
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from disagg_api.errors import ConfigError
from disagg_cli.importer.report import Report
from disagg_cli.trtllm.arguments import NIXL_PACKAGE, ServerArguments, read_orchestrator
from disagg_cli.trtllm.serving import claims
from disagg_cli.trtllm.serving.claims import shared_token
from disagg_cli.trtllm.serving.tasks import is_spare_task


@pytest.fixture(autouse=True)
def token_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("DISAGG_WORKER_TOKEN", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path / "disagg/worker-token"


def read(tmp_path, text="", flags=None, settings=(), **environment):
    (tmp_path / "options.yaml").write_text(text)
    report, flags = Report(), {"model": "a/b", **(flags or {})}
    arguments = ServerArguments.of(flags, tmp_path / "options.yaml", settings, environment, report)
    return arguments, arguments.spec("decode", "cpu", report), report.text()


def test_set_wins_over_flags_and_flags_over_the_file(tmp_path):
    _, spec, report = read(
        tmp_path,
        "max_batch_size: 1\nmax_seq_len: 100\nkv_cache_config: {free_gpu_memory_fraction: 0.1}\n"
        "speculative_config: {decoding_type: MTP}",
        {"max_batch_size": "2", "max_seq_len": "200", "free_gpu_memory_fraction": "0.2"},
        ["max_seq_len=300", "speculative_config=null", "spec.engine.threads=1"],
    )
    engine = spec.engine_for("decode")
    assert (engine.max_batch_size, engine.max_seq_len, engine.threads) == (2, 300, 1)
    assert (engine.kv_cache.memory_fraction, engine.speculation.method) == (0.2, "none")
    assert "max_batch_size: --max_batch_size takes its place" in report


def test_variables_are_mapped_or_reported(tmp_path):
    arguments, spec, report = read(
        tmp_path,
        TRTLLM_USE_MPI_KVCACHE="1",
        TLLM_BENCHMARK_REQ_QUEUES_SIZE="16",
        TRTLLM_RUNTIME_CONTROL_API_KEY="hunter2",
    )
    assert arguments.hands_off
    assert (spec.engine.transport, spec.engine.batch_gate) == ("ucx", 16)
    assert "runs over UCX" in report
    assert "$TRTLLM_RUNTIME_CONTROL_API_KEY: only TensorRT-LLM reads it" in report
    assert "hunter2" not in report
    assert not read(tmp_path, TRTLLM_USE_UCX_KVCACHE="0")[0].hands_off
    text = "cache_transceiver_config: {backend: UCX}"
    assert read(tmp_path, text, TRTLLM_USE_NIXL_KVCACHE="1")[1].engine.transport == "ucx"


def test_without_nixl_a_server_that_asks_for_it_says_so_and_uses_ucx(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, NIXL_PACKAGE, None)
    _, spec, report = read(tmp_path, "cache_transceiver_config: {backend: NIXL}")
    assert spec.engine.transport == "ucx"
    assert "NIXL is not installed" in report


def test_the_router_gets_what_servers_were_told_and_then_its_own_settings(tmp_path):
    (tmp_path / "disagg.yaml").write_text(
        "model: a/b\nconditional_disagg_config: {max_local_prefill_length: 9}\n"
        "context_servers: {urls: ['a:1']}\ngeneration_servers: {urls: ['a:2']}"
    )
    model = {"name": "/on/another/host", "servedName": "chat"}
    routers = {"prefill": {"chatTemplate": "x"}, "decode": {"toolFormat": "kimi"}}
    servers = SimpleNamespace(specs=lambda role: [{"model": model, "router": routers[role]}])
    orchestrator = read_orchestrator(tmp_path / "disagg.yaml", 30, {}, Report())
    spec = orchestrator.router_spec(servers, ["router.fallback=never"])
    assert (spec.model.name, spec.served_name) == ("a/b", "chat")
    assert spec.router.as_written() == {
        **routers["prefill"],
        **routers["decode"],
        "localPrefillTokens": 9,
        "queueTimeout": "30s",
        "fallback": "never",
    }


def test_a_chat_template_is_a_file_or_itself(tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}\n")
    for given in (str(tmp_path / "chat.jinja"), "{{ messages }}\n"):
        flags = {"chat_template": given, "tool_parser": "qwen3", "reasoning_parser": "deepseek-r1"}
        router = read(tmp_path, flags=flags)[1].router
        assert router.chat_template == "{{ messages }}\n"
        assert (router.tool_format, router.reasoning) == ("hermes", "think")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["m", "--tp_sise=2"], "--tp_size"),
        (["serve", "m", "--cp_size", "2"], "--cp_size: there is only tensor"),
        (["--max_batch_size", "many", "m"], '--max_batch_size: "many" is not a whole number'),
        (["m", "--extra_llm_api_options", "absent.yaml"], "absent.yaml: No such file"),
        (["m", "--fail_fast_on_attention_window_too_large", "--cp_size=2"], "only tensor"),
        (["m", "--set", "max_seq_len"], "write PATH=VALUE"),
        (["m", "--tp_size=8", "--gpus_per_node=4"], "on several hosts"),
        (["disaggregated_mpi_worker", "-c", "x"], "disagg serve -f"),
    ],
)
def test_wrong_arguments(disagg, arguments, expected):
    result = disagg("trtllm-serve", *arguments)
    assert result.exit_code == 2
    assert expected in result.stderr


def test_under_mpirun_or_srun_only_the_first_task_serves():
    def mpirun(task, here=4):
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE"))
        return dict(zip(names, map(str, (task, 4, here)), strict=True))

    assert [is_spare_task(mpirun(task), 4) for task in (0, 3)] == [False, True]
    assert not is_spare_task(mpirun(3), 1), "each task runs a server of its own"
    srun = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "1"}
    assert is_spare_task(srun, 4)
    for environment in (mpirun(0, here=2), srun | {"SLURM_STEP_NUM_NODES": "2"}):
        with pytest.raises(ConfigError, match="several hosts"):
            is_spare_task(environment, 4)


def test_processes_that_start_together_share_one_private_token(token_file, monkeypatch):
    with ThreadPoolExecutor(8) as threads:
        (token,) = set(threads.map(lambda _: shared_token(), range(8)))
    assert len(token) > 32
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
    assert list(token_file.parent.iterdir()) == [token_file]
    token_file.chmod(0o644)
    with pytest.raises(ConfigError, match="another user may know"):
        shared_token()
    monkeypatch.setenv("DISAGG_WORKER_TOKEN", "given")
    assert shared_token() == "given"


def test_a_stranger_on_a_listed_port_gets_no_token_and_is_not_believed():
    heard = []

    async def grant(request):
        heard.append(f"{request.raw_headers} {await request.read()}")
        return web.json_response({"address": "127.0.0.1:1", "spec": {}})

    async def ask():
        app = web.Application()
        app.router.add_post(claims.PATH, grant)
        async with TestServer(app) as server, aiohttp.ClientSession() as http:
            await claims.claim(
                http, "hunter2", claims.Claim(role="decode"), f"127.0.0.1:{server.port}"
            )

    with pytest.raises(ConfigError, match="takes no part in hand-offs"):
        asyncio.run(ask())
    assert "decode" in heard[0]
    assert "hunter2" not in heard[0]


def test_an_orchestrator_names_the_servers_that_never_answered(disagg, tmp_path):
    with socket.socket() as silent, socket.socket() as own:
        for each in (silent, own):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(("127.0.0.1", 0))
        url, file = f"127.0.0.1:{silent.getsockname()[1]}", tmp_path / "disagg.yaml"
        text = f"port: {own.getsockname()[1]}\ngeneration_servers: {{urls: ['{url}']}}\n"
        file.write_text(text)
        assert (
            "context_servers.urls: list"
            in disagg("trtllm-serve", "disaggregated", "-c", file).stderr
        )
        file.write_text(text + "context_servers: {num_instances: 0}\nmax_batch_size: 4")
        result = disagg(
            "trtllm-serve", "disaggregated", "-c", file, "-t1", "--metrics-log-interval=5"
        )
    assert result.exit_code == 1
    assert f"no answer from {url} in 1 s" in result.stderr
    assert "max_batch_size: each server has its own arguments" in result.stderr
