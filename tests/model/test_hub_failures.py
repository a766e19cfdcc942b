"""Downloads when the hub is slow or refuses, and when many processes share one cache."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from disagg_api.errors import ConfigError, DownloadError
from disagg_api.kubernetes import DISK_LIMIT_VARIABLE
from disagg_api.model_files import SERVER_PATIENCE_S, cache_folder, download, fetch, lock
from disagg_cli.main import main
from tests.model.test_model_files import hub  # noqa: F401
from tests.support.hub import COMMIT, INDEX, NAME, SHARDS, SMALL, sibling
from tests.support.polling import attempts

pytestmark = pytest.mark.usefixtures("hub")

# Forks, so that the imports are paid for once.
FETCHERS = f"""
import multiprocessing, sys
from huggingface_hub import hf_hub_download, model_info
from disagg_api.model_files import SERVER_PATIENCE_S, fetch

def start():
    folder = fetch({NAME!r}, None, weights=True, progress=say, patience_s=SERVER_PATIENCE_S)
    say(f"done {{folder}}")

def say(line):
    sys.stdout.write(f"{{multiprocessing.current_process().name}} {{line}}\\n")
    sys.stdout.flush()

for _ in range(int(sys.argv[1]) - 1):
    multiprocessing.get_context("fork").Process(target=start).start()
start()
"""


@pytest.fixture
def server(request):
    return request.getfixturevalue("hub")


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between attempts, which take no real time."""
    taken = []
    clock = SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken))
    monkeypatch.setattr(download, "time", clock)
    return taken


@contextmanager
def fetchers(count):
    command = [sys.executable, "-c", FETCHERS, str(count)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def partial_files(tmp_path):
    return list(tmp_path.rglob("*.incomplete"))


@pytest.fixture
def holder(server, tmp_path):
    """A process that is half-way through its first shard."""
    server.finishing.clear()
    with fetchers(1) as process:
        assert "downloading model-1" in process.stdout.readline()
        assert partial_files(tmp_path)
        yield process


def test_sixteen_processes_on_a_slow_hub_that_answers_429_make_one_download(server, tmp_path):
    server.delay_s = 0.02
    server.errors["api"] = [(429, {"Retry-After": "1"})] * 12 + [(503, {})] * 4
    server.errors["file"] = [(429, {"Retry-After": "0"})]
    server.finishing.clear()
    with fetchers(16) as processes:
        lines, waiting = [], set()
        while len(waiting) < 15:
            lines.append(line := processes.stdout.readline())
            assert line
            if "waiting for process" in line and "downloading model-1.safetensors" in line:
                waiting.add(line.split()[0])
        server.finishing.set()
        lines += processes.stdout
    folders = [line.split()[2] for line in lines if line.split()[1] == "done"]
    assert (len(folders), len(set(folders))) == (16, 1)
    assert server.downloads == Counter(SMALL | SHARDS | {INDEX})
    assert server.requests["api"] == 16 + 16
    assert not partial_files(tmp_path)


def test_a_killed_download_is_taken_over_and_its_partial_file_removed(server, holder, tmp_path):
    lines = []
    with ThreadPoolExecutor(1) as thread, ExitStack() as on_failure:
        on_failure.callback(server.finishing.set)
        waiter = thread.submit(fetch, NAME, None, weights=True, progress=lines.append)
        for _ in attempts(60):
            if lines:
                break
        assert lines[0].startswith(f"waiting for process {holder.pid} on ")
        assert partial_files(tmp_path), "a live download's file must stay"
        holder.kill()
    assert (waiter.result() / "model-1.safetensors").stat().st_size == 3 << 20
    assert not partial_files(tmp_path)


def test_a_frozen_download_holds_up_no_router_and_no_worker_for_ever(holder, monkeypatch):
    holder.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(lock, "HOLDER_SILENCE_S", 0.3)
    assert fetch(NAME, None, weights=False).name == COMMIT
    with pytest.raises(DownloadError, match=f"has not moved.*process {holder.pid} on"):
        fetch(NAME, None, weights=True)


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": "100"},
        lambda: {"Retry-After": formatdate(time.time() + 101, usegmt=True)},
        lambda: {"RateLimit": '"api";r=0;t=100'},
    ],
    ids=["seconds", "date", "rate limit"],
)
def test_a_429_is_retried_when_the_hub_says_and_with_jitter(server, pauses, headers):
    server.errors["api"] = [(429, headers())] * 3
    fetch(NAME, None, weights=False, patience_s=SERVER_PATIENCE_S)
    assert len(set(pauses)) == 3
    assert all(90 < pause < 112 for pause in pauses)


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503])
def test_errors_that_outlast_the_client_s_own_retries_are_retried(server, pauses, status):
    server.errors["file"] = [(status, {})] * 15
    assert fetch(NAME, None, weights=True, patience_s=SERVER_PATIENCE_S).name == COMMIT
    assert pauses


@pytest.mark.parametrize("after", ["9" * 400, "-1", "soon"])
def test_a_hub_that_stays_down_is_given_up_on_and_is_no_config_error(server, pauses, after):
    server.errors["api"], lines = [(429, {"Retry-After": after})] * 100, []
    with pytest.raises(DownloadError, match="HTTP 429"):
        fetch(NAME, None, weights=True, progress=lines.append, patience_s=SERVER_PATIENCE_S)
    assert SERVER_PATIENCE_S <= sum(pauses) < 2 * SERVER_PATIENCE_S
    # The start-up watchdog takes a line that stays for a stall.
    assert len(set(lines)) == len(pauses)


def test_a_hub_that_fails_between_configs_and_weights_costs_one_request_an_attempt(server):
    fetch(NAME, None, weights=False)
    server.broken = True
    server.requests.clear()
    with pytest.raises(DownloadError, match="HTTP 503"):
        fetch(NAME, None, weights=True, commit=COMMIT, patience_s=0)
    assert server.requests == {"file": 1}


def test_a_command_exits_1_and_not_2_when_the_hub_stays_down(server, pauses):
    server.broken = True
    flags = ["-f", "examples/cpu.yaml", "--set", f"model.name={NAME}", "--fetch"]
    result = CliRunner().invoke(main, ["check", *flags])
    assert result.exit_code == 1
    assert f"Error: model.name: cannot download {NAME!r}" in result.output
    assert sum(pauses) < 60


def test_a_403_is_final_only_if_the_cache_lacks_the_model(server):
    server.errors["api"] = [(403, {})]
    with pytest.raises(ConfigError, match=r"HTTP 403.*proxy"):
        fetch(NAME, None, weights=True)
    folder = fetch(NAME, None, weights=True)
    server.errors["api"] = [(403, {})]
    assert fetch(NAME, None, weights=True) == folder
    assert not server.errors["api"]


def test_a_cached_commit_costs_no_request_and_a_branch_one(server):
    fetch(NAME, None, weights=True)
    server.requests.clear()
    fetch(NAME, COMMIT, weights=True)
    fetch(NAME, None, weights=True, commit=COMMIT)
    assert not server.requests
    fetch(NAME, None, weights=True)
    assert server.requests == {"api": 1}


def test_a_router_s_download_of_a_new_commit_leaves_the_old_one_as_the_fallback(server):
    old = fetch(NAME, None, weights=True)
    server.push("d" * 40, server.files | {"model-1.safetensors": b"new"})
    assert fetch(NAME, None, weights=False) != old
    server.broken = True
    assert fetch(NAME, None, weights=True) == old


def test_a_disk_that_is_too_small_is_named_before_any_shard_comes(server, monkeypatch):
    def free(size_bytes):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size_bytes))

    free(5 << 20)
    with pytest.raises(ConfigError, match=r"needs 6 MiB.*5 MiB free.*model\.volume.*model\.cache"):
        fetch(NAME, None, weights=True)
    assert not SHARDS & set(server.downloads)
    free(7 << 20)
    fetch(NAME, None, weights=True)
    # A new commit needs room only for what it changes.
    free(1 << 20)
    server.push("d" * 40, server.files | {"config.json": b"{}"})
    assert fetch(NAME, None, weights=True).name == "d" * 40


def test_a_disk_that_another_pod_fills_meanwhile_is_named_before_it_is_full(server, monkeypatch):
    def disk_usage(path):
        return SimpleNamespace(free=(1 if SHARDS & set(server.downloads) else 7) << 20)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    with pytest.raises(ConfigError, match=r"needs 3 MiB.*1 MiB free"):
        fetch(NAME, None, weights=True)


def test_the_pod_s_limit_counts_with_all_that_it_has_downloaded(server, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    (blobs := cache_folder("s3://bucket/drafter") / "blobs").mkdir(parents=True)
    (blobs / "drafter").write_bytes(bytes(2 << 20))
    # As a file that is gone by the time that it is measured.
    (blobs / "renamed.incomplete").symlink_to("nothing")
    for limit, words in ((7 << 20, r"needs 6 MiB.*5 MiB free"), ("7Gi", "number of bytes")):
        monkeypatch.setenv(DISK_LIMIT_VARIABLE, str(limit))
        with pytest.raises(ConfigError, match=words):
            fetch(NAME, None, weights=True)
    monkeypatch.setenv(DISK_LIMIT_VARIABLE, str(9 << 20))
    assert fetch(NAME, None, weights=True).name == COMMIT


@pytest.mark.parametrize("weights", [False, True])
def test_a_read_only_cache_still_serves_once_the_branch_has_moved(server, monkeypatch, weights):
    def refuse(path):
        raise OSError(errno.EROFS, "Read-only file system")

    old = fetch(NAME, None, weights=True)
    server.push("d" * 40, server.files)
    monkeypatch.setattr(lock, "try_lock", refuse)
    assert fetch(NAME, None, weights=weights) == old
    with pytest.raises(ConfigError, match="Read-only"):
        fetch(NAME, "d" * 40, weights=weights)


def test_masked_digests_do_not_pass_one_commit_s_weights_for_another_s(server, monkeypatch):
    def masked(name, data):
        entry = sibling(name, data)
        return entry | ({"lfs": entry["lfs"] | {"sha256": "*" * 64}} if "lfs" in entry else {})

    monkeypatch.setattr("tests.support.hub.sibling", masked)
    fetch(NAME, None, weights=True)
    server.push("d" * 40, server.files | {"model-1.safetensors": (new := bytes(3 << 20))})
    is_new = (fetch(NAME, None, weights=True) / "model-1.safetensors").read_bytes() == new
    assert is_new


@pytest.mark.parametrize(
    ("name", "revision", "words"),
    [
        ("https://example.invalid/owner/model", None, "write s3://BUCKET/FOLDER"),
        ("s3://", None, "write s3://BUCKET/FOLDER"),
        ("s3://bucket/model", "main", "model.revision"),
    ],
)
def test_a_wrong_url_is_refused_with_the_fix(name, revision, words):
    with pytest.raises(ConfigError, match=words):
        fetch(name, revision, weights=True)
