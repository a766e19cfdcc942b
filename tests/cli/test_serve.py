"""`disagg serve` with real processes. Starting is slow, so one deployment meets several faults."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time

import psutil
import pytest

from disagg_api.rpc import TOKEN_VARIABLE
from disagg_cli.client import printable
from disagg_cli.launcher.context import SAME_SIGNAL_S
from disagg_worker.utils.resources import usable_cores
from tests.support.deployment import TIMEOUT_S, deploy, wait_until_gone
from tests.support.injection import Injector
from tests.support.models import tiny_model


def complete(deployment, model, **fields):
    body = {"model": str(model), "prompt": "Hello", "temperature": 0, "ignore_eos": True, **fields}
    return deployment.open_completion(body)


def ready_pid(deployment, role):
    (worker,) = deployment.workers(role)
    return worker["state"] == "ready" and worker["pid"]


def replaced(deployment, role, pid):
    return deployment.wait_for(lambda: ready_pid(deployment, role) not in (False, pid))


def cores_of(pid):
    cores = set()
    for thread in psutil.Process(pid).threads():
        # gRPC's threads come and go.
        with contextlib.suppress(ProcessLookupError):
            cores |= os.sched_getaffinity(thread.id)
    return cores


def children_with(deployment, argument):
    """Not their children, which may end at any moment, and begin with their parent's arguments."""
    children = psutil.Process(deployment.process.pid).children()
    return [each for each in children if argument in each.cmdline()]


@pytest.fixture(scope="class")
def deployment(model):
    with deploy(model, flags=["--own-cores"] if usable_cores() > 1 else []) as deployment:
        yield deployment


class TestOneDeployment:
    def test_the_printed_curl_line_works_as_it_stands(self, deployment, model):
        line = re.search(r"(?m)^  (curl .*)$", deployment.log)[1]
        reply = json.loads(
            subprocess.check_output(line, shell=True, env={**os.environ, "no_proxy": "*"})
        )
        assert reply["model"] == str(model)
        assert reply["usage"]["completion_tokens"] > 0

    def test_the_log_shows_progress_and_names_each_writer(self, deployment):
        for name in ("serve", "router", "prefill-0", "decode-0"):
            assert re.search(rf"(?m)^{name} +\| ", deployment.log)
        assert re.search(r"(?m)^serve .* decode-0: ready$", deployment.log)

    def test_the_token_is_only_in_the_environment(self, deployment):
        token = psutil.Process(deployment.router_pid()).environ()[TOKEN_VARIABLE]
        assert len(token) >= 32
        assert token not in deployment.log
        assert not any(token in " ".join(each.cmdline()) for each in deployment.processes())

    def test_status_shows_each_worker(self, deployment, disagg):
        rows = [row.split() for row in disagg("status", "--url", deployment.url).stdout.split("\n")]
        for worker in deployment.workers():
            expected = [worker["role"], worker["address"], str(worker["pid"]), "ready"]
            assert expected in [row[:4] for row in rows]
        as_json = json.loads(disagg("status", "--url", deployment.url, "--json").stdout)
        assert [each["id"] for each in as_json["workers"]] == [
            each["id"] for each in deployment.workers()
        ]

    def test_chat_prints_what_the_router_answers(self, deployment, disagg, model):
        arguments = ("--url", deployment.url, "--max-tokens=12", "--temperature=0")
        result = disagg("chat", *arguments, stdin="Hi")
        prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        with complete(deployment, model, prompt=prompt, max_tokens=12, ignore_eos=False) as reply:
            expected = json.load(reply)["choices"][0]["text"]
        assert expected
        assert result.stdout == f"{printable(expected)}\n"

    def test_what_dies_or_freezes_comes_back_at_the_same_address(self, deployment, model):
        with complete(deployment, model) as reply:
            before = json.load(reply)["choices"]
        decode, prefill = ready_pid(deployment, "decode"), ready_pid(deployment, "prefill")
        addresses = [worker["address"] for worker in deployment.workers()]
        router = deployment.router_pid()
        os.kill(prefill, signal.SIGSTOP)
        os.kill(decode, signal.SIGKILL)
        os.kill(router, signal.SIGKILL)
        deployment.wait_for(lambda: "router is back" in deployment.log)
        replaced(deployment, "decode", decode)
        replaced(deployment, "prefill", prefill)
        assert "prefill-0 has not answered /livez for 20 s; killing it" in deployment.log
        assert "decode-0 was ended by signal 9 (Killed); restarting it\n" in deployment.log
        assert [worker["address"] for worker in deployment.workers()] == addresses
        with complete(deployment, model) as reply:
            assert json.load(reply)["choices"] == before

    @pytest.mark.skipif(usable_cores() < 2, reason="needs a core for each worker")
    def test_with_own_cores_no_thread_may_run_on_the_other_workers(self, deployment):
        prefill, decode = (cores_of(each["pid"]) for each in deployment.workers())
        assert not prefill & decode
        assert len(prefill | decode) == usable_cores()


@pytest.fixture
def temporary_folder(tmp_path):
    """To be the deployment's TMPDIR, which must end as empty as it began."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    yield folder
    assert not list(folder.iterdir())


def test_sigterm_finishes_the_request_in_flight_and_leaves_nothing(model, temporary_folder):
    with deploy(model, prefill=0, env={"TMPDIR": str(temporary_folder)}) as deployment:
        children = deployment.processes()
        with complete(deployment, model, max_tokens=400, stream=True) as stream:
            stream.readline()
            deployment.process.terminate()
            *_, last, done = stream.read().decode().strip().split("\n\n")
        assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"
        assert done == "data: [DONE]"
        assert deployment.process.wait(TIMEOUT_S) == 0
        wait_until_gone(children)
        assert re.findall(r"(?m)^(\S+) +\| .* draining", deployment.log) == ["router", "decode-0"]


def test_a_second_ctrl_c_ends_a_drain_that_hangs(model):
    with deploy(model, prefill=0) as deployment:
        children = deployment.processes()
        os.kill(deployment.router_pid(), signal.SIGSTOP)
        deployment.process.send_signal(signal.SIGINT)
        deployment.wait_for(lambda: "Ctrl-C again stops at once" in deployment.log)
        # Any sooner, and it would count as the same signal.
        time.sleep(SAME_SIGNAL_S)
        deployment.process.send_signal(signal.SIGINT)
        assert deployment.process.wait(TIMEOUT_S) == 1
        assert "stopped at once by a second signal" in deployment.log
        wait_until_gone(children)


@pytest.mark.parametrize(
    ("number", "exit_code"),
    [(signal.SIGINT, 0), (signal.SIGHUP, 0), (signal.SIGKILL, -signal.SIGKILL)],
    ids=lambda value: getattr(value, "name", ""),
)
def test_no_signal_to_the_launcher_leaves_even_a_frozen_child(
    model, temporary_folder, number, exit_code
):
    with deploy(model, wait=False, env={"TMPDIR": str(temporary_folder)}) as deployment:
        deployment.wait_for(lambda: len(children_with(deployment, "--file")) == 3)
        children = deployment.processes()
        children_with(deployment, "--file")[-1].suspend()
        deployment.process.send_signal(number)
        assert deployment.process.wait(TIMEOUT_S) == exit_code
        wait_until_gone(children)


def test_a_death_before_the_deployment_was_ready_ends_it(model):
    with deploy(model, wait=False) as deployment:
        workers = deployment.wait_for(lambda: children_with(deployment, "decode"))
        workers[0].kill()
        assert deployment.process.wait(TIMEOUT_S) == 1
        assert "Error: decode-0 was ended by signal 9 (Killed) before the" in deployment.log


def test_a_stalled_worker_is_killed_and_the_rest_serve_while_it_cannot_return(tmp_path):
    model, faults = tiny_model(tmp_path / "model", small_vocabulary=True), Injector(tmp_path)
    settings = {"engine.stallTimeout": "2s"}
    with deploy(model, settings=settings, env=faults.env) as deployment:
        (prefill,), (decode,) = deployment.workers("prefill"), deployment.workers("decode")
        weights = (model / "model.safetensors").rename(tmp_path / "weights")
        (model / "model.safetensors").write_bytes(b"not yet whole")
        with faults.order("hang", pid=prefill["pid"]):
            complete(deployment, model)
        deployment.wait_for(lambda: "degraded: prefill-0 cannot start" in deployment.log)
        assert "prefill-0 has stalled (/livez answered 503); killing it" in deployment.log
        deployment.wait_for(lambda: "model.safetensors" in deployment.status()["detail"])
        assert deployment.status()["state"] == "degraded"
        complete(deployment, model)

        weights.replace(model / "model.safetensors")
        deployment.wait_for(lambda: deployment.status()["state"] == "ready")
        assert deployment.workers("decode")[0]["id"] == decode["id"]
