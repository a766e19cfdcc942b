"""A follower that differs from its leader is told in what."""

from types import SimpleNamespace

import pytest

from disagg_api.spec_file import parse_spec
from disagg_worker.server.pod import difference, shared_settings


def terms(*overrides):
    spec = parse_spec({"model": {"name": "m"}}, overrides)
    engine = spec.engine_for("decode")
    return shared_settings(
        SimpleNamespace(spec=spec, role="decode", nodes=2, engine=engine, device="cpu")
    )


@pytest.mark.parametrize(
    "setting",
    ["model.name=n", "model.revision=v2", "model.dtype=float32", "model.quantization=int8"],
)
def test_each_field_that_changes_the_weights_is_named(setting):
    assert difference(terms(), terms(setting)).startswith(setting.partition("=")[0] + ": ")


def test_threads_may_differ():
    assert difference(terms(), terms("engine.threads=3")) is None
