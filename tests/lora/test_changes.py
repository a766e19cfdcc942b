"""Files that change, and sources that hang, while adapters are served."""

import shutil
import threading
import time

import pytest
from obstore.store import MemoryStore

from disagg_api.errors import Code, ConfigError, DownloadError
from disagg_api.model_files import object_store
from disagg_api.model_files.adapters import fetch_version, find_version
from disagg_api.spec import Spec
from disagg_router import adapters as routed
from disagg_worker.core.adapters import Adapter, LoraLimits
from disagg_worker.server.adapters import local_agent
from tests.model.harness import runner_for

URL = "s3://bucket/adapter"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    monkeypatch.setattr(object_store.ObjectStore, "_client", store := MemoryStore())
    monkeypatch.setattr(object_store, "store_caches", lambda: tmp_path / "cache")
    return store


def upload(bucket, folder):
    for name in (CONFIG, WEIGHTS):
        bucket.put(name, (folder / name).read_bytes())


def test_an_upload_that_follows_a_delete_is_noticed_at_once(bucket, adapters):
    upload(bucket, adapters["plain"])
    first = find_version(URL, None)
    bucket.delete(WEIGHTS)
    with pytest.raises(ConfigError, match="has no adapter_model"):
        find_version(URL, None)
    upload(bucket, adapters["stabilized"])
    second = find_version(URL, None)
    assert second != first
    fetched = fetch_version(URL, second) / WEIGHTS
    assert fetched.read_bytes() == (adapters["stabilized"] / WEIGHTS).read_bytes()


def test_a_version_that_has_left_its_bucket_is_unavailable_and_not_refused(bucket, adapters):
    upload(bucket, adapters["plain"])
    bucket.delete(WEIGHTS)
    with pytest.raises(DownloadError, match="may have changed"):
        fetch_version(URL, "a1" * 20)


async def test_one_overwritten_as_it_loads_is_unavailable_and_not_refused(
    base, adapters, tmp_path, monkeypatch
):
    folder = shutil.copytree(adapters["plain"], tmp_path / "adapter")
    runner = runner_for(base, kernels="reference", lora=LoraLimits(1, 16), max_seq_len=64)
    monkeypatch.setattr(runner, "write_weights", lambda _: (folder / WEIGHTS).write_bytes(b""))
    error = await local_agent(runner)(
        Adapter("sql", str(folder), find_version(str(folder), None)), 0
    )
    assert error.code == Code.UNAVAILABLE
    assert "may have changed" in error.message


async def test_a_source_that_hangs_delays_requests_only_as_it_begins_to(adapters, monkeypatch):
    monkeypatch.setattr(routed, "RECHECK_S", 0)
    listed = [{"name": "sql", "path": str(adapters["plain"])}]
    models = routed.ServedModels(
        Spec.model_validate({"model": {"name": "a/b", "adapters": listed}})
    )
    found, answers = await models.adapter_for("sql"), threading.Event()
    monkeypatch.setattr(routed, "find_version", lambda *_: answers.wait(60) and found.version)
    try:
        assert await models.adapter_for("sql") == found
        start = time.monotonic()
        assert [await models.adapter_for("sql") for _ in range(10)] == [found] * 10
        assert time.monotonic() - start < 5 * routed.RECHECK_WAIT_S
    finally:
        answers.set()
        models.close()
