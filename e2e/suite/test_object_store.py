"""Models in a bucket of SeaweedFS, a real S3 server that checks signatures. No cluster is used."""

import contextlib
import json
import os
import subprocess
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from huggingface_hub import constants
from obstore.exceptions import BaseError
from obstore.store import S3Store

from disagg_api.errors import ConfigError, DownloadError
from disagg_api.model_files import fetch, object_store
from disagg_api.model_files.adapters import fetch_version, find_version
from disagg_cli.main import main
from e2e.harness.deployment import manifest
from e2e.harness.tools import installed_tools
from e2e.harness.waiting import wait_for
from tests.support.adapters import random_adapter
from tests.support.deployment import deploy
from tests.support.models import tiny_model
from tests.support.ports import reserved_port
from tests.support.workers import worker_process

URL = "s3://models/team/tiny"
KEYS = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its endpoint, and a client for its one bucket."""
    folder, port = tmp_path_factory.mktemp("s3"), reserved_port()
    command = [installed_tools() / "weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32"]
    command += ["-master.peers=none", "-volume.minFreeSpace=1MiB", "-s3.port.iceberg=0"]
    command += [f"-s3.port={port}", f"-s3.port.grpc={reserved_port()}"]
    for part in ("master", "volume", "filer"):
        command += [f"-{part}.port={reserved_port()}", f"-{part}.port.grpc={reserved_port()}"]
    endpoint = f"http://127.0.0.1:{port}"
    bucket = S3Store(
        "models",
        endpoint=endpoint,
        access_key_id="key",
        secret_access_key="secret",
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )

    def takes_files():
        assert process.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(BaseError, OSError):
            return bucket.put("first", b"This makes the bucket.")

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=KEYS, stdout=log, stderr=log) as process,
    ):
        try:
            wait_for("SeaweedFS to take a file", takes_files, poll_s=0.2)
            yield endpoint, bucket
        finally:
            process.kill()


@pytest.fixture
def store(server, tmp_path, monkeypatch):
    (endpoint, bucket), folder = server, tiny_model(tmp_path / "tiny", small_vocabulary=True)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    # With an endpoint and keys, the client asks nothing else for either.
    variables = KEYS | {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "true"}
    for name, value in (variables | {"HF_ASSETS_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(object_store, "RANGE_BYTES", 20_000)

    def upload(to="team/tiny"):
        for name, data in contents(folder).items():
            bucket.put(f"{to}/{name}", data)

    def stop():
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{reserved_port()}")

    upload()
    yield SimpleNamespace(folder=folder, upload=upload, stop=stop)
    for name in contents(folder):
        bucket.delete(f"team/tiny/{name}")


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_router_gets_no_weights_and_a_worker_only_the_model_s_files(store):
    (store.folder / "additional_chat_templates").mkdir()
    (store.folder / "additional_chat_templates/tool use.jinja").write_text("{{ tools }}")
    (store.folder / "merges.txt").touch()
    wanted = contents(store.folder)
    assert len(wanted[WEIGHTS]) > object_store.RANGES_AT_ONCE * object_store.RANGE_BYTES
    (store.folder / "optimizer.pt").write_text("not wanted")
    store.upload()
    store.upload("team/tiny-2")
    assert contents(fetch(URL, None, weights=False)).keys() == wanted.keys() - {WEIGHTS}
    assert contents(fetch(f"{URL}/", None, weights=True)) == wanted


def test_changed_files_are_a_new_commit_and_the_old_one_stays_for_its_deployment(store):
    old, before = fetch(URL, None, weights=True), contents(store.folder)
    (store.folder / "README.md").write_text("no part of the model")
    store.upload()
    assert fetch(URL, None, weights=True) == old
    (store.folder / "generation_config.json").write_text('{"temperature": 0.5}')
    store.upload()
    lines = []
    new = fetch(URL, None, weights=True, progress=lines.append)
    assert new != old
    assert contents(new)["generation_config.json"] == b'{"temperature": 0.5}'
    assert not lines, "the weights are the same, and were downloaded again"
    assert contents(fetch(URL, None, weights=True, commit=old.name)) == before


def test_an_adapter_in_a_bucket_has_a_new_version_with_each_upload(store, server, tmp_path):
    def upload(seed):
        files = contents(random_adapter(store.folder, tmp_path / "adapter", 4, seed))
        for name, data in files.items():
            server[1].put(f"team/adapter/{name}", data)
        return files, find_version(url, None)

    url = "s3://models/team/adapter"
    files, fetched = upload(0)
    assert contents(fetch_version(url, fetched)) == files
    (_, missed), (_, latest) = upload(1), upload(2)
    assert len({fetched, missed, latest}) == 3
    with pytest.raises(DownloadError, match="changed"):
        fetch_version(url, missed)
    assert contents(fetch_version(url, fetched)) == files


def test_weights_that_change_after_the_config_was_read_are_not_mixed_with_it(store, tmp_path):
    commit = fetch(URL, None, weights=False).name
    tiny_model(store.folder, seed=1, small_vocabulary=True)
    store.upload()
    with pytest.raises(DownloadError, match="has changed since it was listed"):
        fetch(URL, None, weights=True, commit=commit)
    assert not [*tmp_path.glob("cache/**/*.incomplete"), *tmp_path.glob(f"cache/**/{WEIGHTS}")]
    assert contents(fetch(URL, None, weights=True)) == contents(store.folder)


def test_without_the_store_the_cache_is_used_and_a_miss_is_no_config_error(store):
    folder = fetch(URL, None, weights=True)
    store.stop()
    assert fetch(URL, None, weights=True) == folder
    with pytest.raises(DownloadError, match="check the network"):
        fetch("s3://models/other", None, weights=True, patience_s=0)


@pytest.mark.parametrize(
    ("url", "variables", "words"),
    [
        ("s3://typo/team/tiny", {}, "404.*check the bucket's name"),
        ("s3://models/team", {}, "has no config.json"),
        (URL, {"AWS_SECRET_ACCESS_KEY": "wrong"}, "403.*credentials may list and read"),
        (URL, {"AWS_ALLOW_HTTP": "false"}, "AWS_ALLOW_HTTP=true"),
    ],
)
def test_a_mistake_is_refused_with_the_fix(store, monkeypatch, url, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=words):
        fetch(url, None, weights=True, patience_s=0)


def test_check_reads_the_bucket_only_with_fetch_and_then_the_cache(store, tmp_path):
    (file := tmp_path / "spec.json").write_text(json.dumps(manifest("a", {"model": {"name": URL}})))

    def check(*flags):
        result = CliRunner().invoke(main, ["check", "-f", str(file), "--memory=8GiB", *flags])
        assert result.exit_code == 0, result.output
        return result.output

    assert "was not checked" in check()
    fit = check("--fetch")
    store.stop()
    assert "was not checked" not in fit
    assert check() == fit
    assert not list(tmp_path.glob(f"cache/**/{WEIGHTS}"))


@pytest.mark.long
def test_a_worker_and_a_whole_deployment_start_from_a_bucket(store, tmp_path):
    spec = {"model": {"name": URL}, "engine": {"device": "cpu", "transport": "tcp"}}
    with worker_process(tmp_path / "worker", spec) as worker:
        worker.wait_until_it_says("ready")
    with deploy(URL, prefill=0) as deployment:
        body = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
        with deployment.open_completion(body) as response:
            assert json.load(response)["usage"]["completion_tokens"] == 4
