"""What the commands do before they start anything."""

import socket
import subprocess
import sys

import pytest

from disagg_api.errors import ConfigError
from disagg_cli.failure import reporting_to
from disagg_cli.main import COMMANDS
from tests.support.deployment import DISAGG


def test_help_imports_no_command_and_no_large_library():
    command = [sys.executable, "-X", "importtime", *DISAGG[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"disagg_cli.commands", "pydantic", "rich", "grpc", "aiohttp", "torch"}
    assert all(name in result.stdout for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_listed_command_loads(disagg, name):
    assert f" {name} [OPTIONS]" in disagg(name, "--help").stdout


def test_a_misspelt_command_gets_the_nearest_one(disagg):
    result = disagg("sevre")
    assert result.exit_code == 2
    assert "did you mean `disagg serve`?" in result.stderr


def test_without_torch_serve_and_worker_say_what_to_install(disagg, spec_file, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    for arguments in (["serve"], ["worker", "--role=decode"]):
        result = disagg(*arguments, "-f", spec_file(model))
        assert result.exit_code == 2
        assert "pip install '.[worker]'" in result.stderr


def test_a_busy_port_is_found_before_the_model_is_looked_for(disagg, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        result = disagg("serve", tmp_path / "absent", "--port", port)
    assert result.exit_code == 2
    assert f"port {port}: the port is already in use" in result.stderr
    assert "--port" in result.stderr


def test_a_missing_model_is_named(disagg, tmp_path):
    result = disagg("serve", tmp_path / "absent", "--port=0")
    assert result.exit_code == 2
    assert f"'{tmp_path}/absent' does not exist" in result.stderr


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("engine.maxSeqLenn=9", "did you mean spec.engine.maxSeqLen?"),
        ("decode.replicas=0", "add --decode 1"),
        ("engine.device=cuda", "set it to cpu (with several ranks, cuda is the default)"),
        ("engine.maxSeqLen=5000", "beyond the model's limit of 4096"),
        ("engine.kvCache.memoryFraction=1e-9", "does not fit"),
    ],
)
def test_serve_refuses_a_spec_that_cannot_run_here(disagg, model, setting, expected):
    result = disagg("serve", model, "--port=0", "--set", setting)
    assert result.exit_code == 2
    assert expected in result.stderr
    assert "exited with code" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "give either --worker"),
        (["--pods=app=chat"], "both --pods and --namespace"),
        (["--worker=decode=127.0.0.1:1", "--pods=app=chat", "--namespace=a"], "give either"),
        (["--worker=127.0.0.1:1"], "write prefill=HOST:PORT or decode=HOST:PORT"),
        (["--worker=decode=127.0.0.1"], "write prefill=HOST:PORT"),
        (["--worker=decode=127.0.0.1:70000"], "write prefill=HOST:PORT"),
    ],
)
def test_a_router_with_wrong_workers_says_so_in_its_termination_log(
    disagg, spec_file, model, tmp_path, arguments, expected
):
    log = tmp_path / "termination-log"
    result = disagg("router", "-f", spec_file(model), "--termination-log", log, *arguments)
    assert result.exit_code == 2
    assert expected in result.stderr
    assert expected in log.read_text()


def test_a_long_reason_keeps_its_start_within_what_kubernetes_reads(tmp_path):
    with pytest.raises(ConfigError), reporting_to(tmp_path / "log"):
        raise ConfigError("the reason" + "." * 5000)
    words = (tmp_path / "log").read_text()
    assert words.startswith("the reason")
    assert len(words) <= 4096
