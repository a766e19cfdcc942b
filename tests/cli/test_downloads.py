"""What `serve` says, and how long it waits, while it looks for a model on the hub."""

from disagg_api.model_files import fetch
from tests.model.test_model_files import NAME, SHARDS, hub  # noqa: F401


def test_only_weights_get_lines_of_progress():
    lines = []
    fetch(NAME, None, weights=True, progress=lines.append)
    assert {line.split()[1].rstrip(":") for line in lines} == SHARDS


def test_a_hub_that_has_just_failed_is_asked_again_only_for_what_the_cache_lacks(hub, caplog):  # noqa: F811
    folder = fetch(NAME, None, weights=False)
    hub.broken = True
    assert fetch(NAME, None, weights=False) == fetch(NAME, None, weights=False) == folder
    assert caplog.text.count("Using the cached copy") == 1
    hub.broken = False
    assert fetch(NAME, None, weights=True) == folder
    assert set(hub.downloads) >= SHARDS
