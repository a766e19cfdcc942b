"""The spec's own rules."""

import pytest
from pydantic import ValidationError

from disagg_api.errors import ConfigError
from disagg_api.spec import Spec, check_name, seconds


def spec(**fields):
    return Spec.model_validate({"model": {"name": "m"}} | fields)


def asking(limits, container="worker"):
    containers = [{"name": container, "resources": {"limits": limits}}]
    return {"template": {"spec": {"containers": containers}}}


def test_a_roles_engine_overrides_field_by_field_even_with_a_default_value():
    shared = {"maxBatchSize": 8, "kvCache": {"blockSize": 32, "prefixReuse": False}}
    engine = spec(engine=shared, decode={"engine": {"kvCache": {"blockSize": 16}}}).engine_for(
        "decode"
    )
    assert engine.max_batch_size == 8
    assert (engine.kv_cache.block_size, engine.kv_cache.prefix_reuse) == (16, False)


@pytest.mark.parametrize(
    ("role", "device"),
    [
        ({}, "cpu"),
        ({"parallel": {"tensor": 2}}, "cuda"),
        (asking({"nvidia.com/gpu": 1}), "cuda"),
        (asking({"nvidia.com/mig-3g.40gb": "1"}), "cuda"),
        (asking({"nvidia.com/gpu": 1}) | {"engine": {"device": "cpu"}}, "cpu"),
        (asking({"nvidia.com/gpu": "0"}), "cpu"),
        (asking({"nvidia.com/hostdev": 1}), "cpu"),
        (asking({"nvidia.com/gpu": 1}, container="sidecar"), "cpu"),
        (asking("malformed"), "cpu"),
    ],
)
def test_the_device_follows_the_ranks_and_the_template(role, device):
    assert spec(decode=role).device_for("decode") == device


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"decode": {"engine": {"transport": "tcp"}}}, "engine.transport: the roles differ"),
        ({"prefill": {"engine": {"kvCache": {"dtype": "float32"}}}}, "kvCache.dtype: the roles"),
        ({"engine": {"device": "cuda", "kernels": "cpu"}}, "engine.kernels: prefill runs on cuda"),
        ({"engine": {"cudaGraphs": {"batchSizes": [8, 65]}}}, "batchSizes: 65 is beyond"),
        ({"engine": {"cudaGraphs": {"batchSizes": [0]}}}, "batchSizes.0"),
        ({"decode": {"engine": {"lora": {"maxRank": 8}}}}, "lora.maxRank: the roles differ"),
        (
            {"model": {"name": "m", "adapters": [{"name": "m", "path": "a/b"}]}},
            "'m' is also the name of the model",
        ),
        (
            {"model": {"name": "m", "adapters": [{"name": "sql", "path": "a/b"}] * 2}},
            "'sql' is also the name of another adapter",
        ),
        ({"rollout": {"maxSurge": 0}}, "are both 0"),
        ({"decode": {"nodes": 3, "parallel": {"tensor": 4}}}, "decode.nodes: 3 must divide"),
        ({"prefill": {"parallel": {"expert": 2}}}, "prefill.parallel.expert: 2 must divide"),
        ({"engine": {"maxSeqLen": 99, "kvCache": {"maxTokens": 64}}}, "cannot hold one request"),
        ({"model": {"name": "m", "cache": {"claimName": "My Disk"}}}, "claimName"),
        ({"model": {"name": "m", "tokenSecret": {}}}, "tokenSecret.name"),
    ],
)
def test_an_impossible_spec_is_refused_with_its_field(fields, words):
    with pytest.raises(ValidationError, match=words):
        spec(**fields)


@pytest.mark.parametrize(("text", "value"), [("500ms", 0.5), ("1.5m", 90), ("1h", 3600)])
def test_a_duration_has_a_unit(text, value):
    assert seconds(text) == value


@pytest.mark.parametrize("text", ["60", "0s", "0.0m", "-1s", "1m30s", "1s\n"])
def test_anything_else_is_no_duration(text):
    with pytest.raises(ValueError, match="a positive number and a unit"):
        seconds(text)


@pytest.mark.parametrize("name", ["a" * 33, "7b", "Chat", "chat-", "llama-3.1", "chat\n", ""])
def test_a_name_that_would_break_a_child_object_is_refused(name):
    check_name("a" * 30 + "-1")
    with pytest.raises(ConfigError, match=r"metadata\.name: use at most 32"):
        check_name(name)
