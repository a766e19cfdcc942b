"""Fetching a model, with the real hub client against a small hub on loopback."""

import threading
from collections import Counter
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

from disagg_api import model_files
from disagg_api.errors import ConfigError, DownloadError
from disagg_api.model_files import fetch, read_json
from disagg_api.sizes import format_bytes
from tests.support.hub import INDEX, NAME, SHARDS, SMALL, Hub


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = Hub()
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    # The client reads its variables once, on import. They are set for the processes that we start.
    for variable, constant, value in [
        ("HF_ENDPOINT", "ENDPOINT", server.url),
        ("HF_HUB_CACHE", "HF_HUB_CACHE", str(tmp_path / "cache")),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
        ("HF_HUB_OFFLINE", "HF_HUB_OFFLINE", False),
    ]:
        monkeypatch.setenv(variable, str(value))
        monkeypatch.setattr(constants, constant, value)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    # The client's own retries would take half a minute.
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda seconds: None))
    yield server
    server.stop()


def refusal(name=NAME, revision=None):
    with pytest.raises(ConfigError) as caught:
        fetch(str(name), revision, weights=True)
    return str(caught.value)


def test_only_the_files_that_are_needed_are_downloaded_and_only_once(hub):
    folder = fetch(NAME, None, weights=False)
    assert set(hub.downloads) == {path.name for path in folder.iterdir()} == SMALL
    assert fetch(NAME, None, weights=True) == folder
    assert hub.downloads == Counter(SMALL | SHARDS | {INDEX})
    assert all((folder / name).read_bytes() == hub.files[name] for name in hub.downloads)


def test_a_whole_file_is_taken_before_shards(hub):
    hub.files["model.safetensors"] = b"whole"
    fetch(NAME, None, weights=True)
    assert set(hub.downloads) == SMALL | {"model.safetensors"}


def test_progress_is_told_in_bytes_and_nothing_is_printed(capfd):
    lines = []
    fetch(NAME, None, weights=True, progress=lines.append)
    assert "downloading model-1.safetensors: 0 B of 3 MiB" in lines
    assert lines[-1] == "downloading model-2.safetensors: 3 MiB of 3 MiB"
    assert capfd.readouterr() == ("", "")


@pytest.fixture(params=["down", "failing", "silent", "offline mode"])
def lose_hub(request, hub, monkeypatch):
    def hang():
        monkeypatch.setattr(model_files.hub, "HUB_TIMEOUT_S", 0.1)
        hub.answering.clear()

    return {
        "down": hub.stop,
        "failing": lambda: setattr(hub, "broken", True),
        "silent": hang,
        "offline mode": lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
    }[request.param]


@pytest.mark.parametrize("revision", [None, "v1"])
def test_without_the_hub_the_cached_copy_is_used_and_logged(lose_hub, revision, caplog):
    folder = fetch(NAME, revision, weights=True)
    lose_hub()
    assert fetch(NAME, revision, weights=True) == folder
    assert "Using the cached copy" in caplog.text


def test_without_the_hub_a_copy_that_lacks_weights_serves_only_the_router(lose_hub):
    folder = fetch(NAME, None, weights=False)
    lose_hub()
    assert fetch(NAME, None, weights=False) == folder
    # Only offline mode is a setting, which no restart changes.
    kind = ConfigError if constants.HF_HUB_OFFLINE else DownloadError
    for name in (NAME, "owner/never-fetched"):
        with pytest.raises(kind, match="check the network"):
            fetch(name, None, weights=True, patience_s=0)


def test_a_missing_model_a_bad_revision_and_a_gate_are_told_apart(hub):
    assert "model.name: 'owner/typo' was not found" in refusal("owner/typo")
    assert "has no branch, tag or commit 'v2'" in refusal(revision="v2")
    assert "neither a folder nor a hub id" in refusal("a/b/c")
    hub.gated = True
    assert "is gated; accept its terms on the hub, and set HF_TOKEN" in refusal()


@pytest.mark.parametrize(
    ("missing", "words"),
    [
        (INDEX, "a revision with safetensors weights"),
        ("config.json", "has no config.json"),
        ("model-2.safetensors", "lacks model-2.safetensors"),
    ],
)
def test_a_hub_model_that_lacks_a_file_is_refused_before_any_weights_come(hub, missing, words):
    del hub.files[missing]
    assert words in refusal()
    assert not SHARDS & set(hub.downloads)


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert str(tmp_path / "cache") in refusal()


def test_a_folder_is_used_in_place_however_it_is_spelt(folder, hub, monkeypatch):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("HOME", str(folder.parent))
    hub.stop()
    for name in (str(folder), "model", "./model/", "~/model"):
        assert fetch(name, None, weights=True) == folder


def test_a_wrong_folder_is_refused_with_the_fix(folder):
    assert "does not exist; check the path" in refusal(folder / "typo")
    assert "is a file; name the folder" in refusal(folder / "model.safetensors")
    assert "has no config.json" in refusal(folder.parent)
    assert "model.revision" in refusal(folder, "main")
    assert "model.name" in refusal("x" * 1000)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "only safetensors files are read" in refusal(folder)
    assert fetch(str(folder), None, weights=False) == folder


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b'{\n"a": 1,\n"b" 2}', "not valid JSON.*line 3"),
        (b"", "not valid JSON"),
        (b'{"a": "\xe9"}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "must hold a JSON object"),
    ],
    ids=["syntax", "empty", "latin-1", "deep", "list"],
)
def test_bad_json_is_refused_with_its_path(tmp_path, data, words):
    (tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(ConfigError, match=f"bad.json.*{words}"):
        read_json(tmp_path / "bad.json")


def test_a_missing_or_huge_json_file_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        read_json(tmp_path / "huge.json")
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(model_files.folder.MAX_JSON_BYTES + 1)
    with pytest.raises(ConfigError, match="over 128 MiB"):
        read_json(tmp_path / "huge.json")


def test_sizes_read_as_three_digits_and_a_unit():
    counts = [0, 999, 1000, 269_030_016, 3 << 39, 5000 << 40]
    expected = ["0 B", "999 B", "0.977 KiB", "257 MiB", "1.5 TiB", "4.88 PiB"]
    assert [format_bytes(count) for count in counts] == expected
