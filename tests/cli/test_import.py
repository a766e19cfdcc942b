"""`disagg import`."""

import random
from pathlib import Path

import pytest
import yaml

from disagg_api.errors import ConfigError
from disagg_api.spec_file.fields import FIELDS
from disagg_cli.importer.report import Report
from disagg_cli.importer.rules import Choice, Instead, Switch
from disagg_cli.importer.translation import nested
from disagg_cli.trtllm import keys, manual
from disagg_cli.trtllm.arguments import read_orchestrator
from tests.support.saved_files import SAVED_AS
from tests.support.trtllm import import_text

SAMPLES = Path(__file__).parent / "trtllm_samples"
NAMES = sorted(path.name for path in SAMPLES.iterdir())


def spec_of(text):
    return yaml.safe_load(import_text(text))["spec"]


def leaves(options, prefix=""):
    for key, value in options.items():
        if isinstance(value, dict) and key not in keys.ALL_KEYS:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def test_an_orchestrators_file(disagg):
    result = disagg("import", SAMPLES / "orchestrator.yaml")
    document = yaml.safe_load(result.stdout)
    assert document["metadata"] == {"name": "chat-8b"}
    spec = document["spec"]
    assert spec["model"] == {"name": "acme/Chat-8B"}
    assert spec["engine"] == {
        "device": "cuda",
        "transport": "ucx",
        "cudaGraphs": {"enabled": False},
    }
    assert spec["prefill"] == {
        "replicas": 2,
        "parallel": {"tensor": 2, "pipeline": 2},
        "engine": {
            "overlap": False,
            "maxBatchTokens": 4096,
            "chunking": "equalShare",
            "kvCache": {"memoryFraction": 0.3},
        },
    }
    assert spec["decode"] == {
        "replicas": 1,
        "engine": {"maxBatchSize": 32, "admission": "reserve", "kvCache": {"memoryFraction": 0.5}},
    }
    assert spec["router"]["localPrefillTokens"] == 48
    assert spec["tracing"] == {"endpoint": "http://collector:4318"}
    assert "MPI transport, which its makers deprecated, runs over UCX" in result.stderr


def test_sizes_for_each_rank_become_the_workers():
    spec = spec_of((SAMPLES / "worker.yaml").read_text())
    assert spec["prefill"] == {"replicas": 0}
    assert spec["decode"] == {
        "nodes": 2,
        "parallel": {"tensor": 8, "expert": 4, "attentionData": True},
    }
    assert spec["engine"] == {
        "device": "cuda",
        "maxSeqLen": 4096,
        "maxBatchSize": 128,
        "maxBatchTokens": 256,
        "cudaGraphs": {"batchSizes": [8, 32, 128]},
        "kvCache": {"dtype": "fp8", "blockSize": 64, "prefixReuse": False},
        "speculation": {
            "method": "mtp",
            "draftTokens": 2,
            "acceptance": "relaxed",
            "relaxed": {
                "topK": 1,
                "delta": 0.4,
                "beginThinkingToken": 128798,
                "endThinkingToken": 128799,
            },
        },
    }


def test_old_spellings():
    spec = spec_of((SAMPLES / "worker_0_20.yaml").read_text())
    assert "prefill" not in spec, "a transceiver means one worker of each role"
    assert spec["engine"] == {
        "device": "cuda",
        "overlap": False,
        "cudaGraphs": {"enabled": True, "batchSizes": [1, 2, 4, 8]},
        "kvCache": {"dtype": "fp8"},
        "speculation": {"method": "eagle3", "draftTokens": 4, "model": "acme/Chat-8B-Eagle3"},
    }


@pytest.mark.parametrize("name", NAMES)
def test_every_key_is_reported_and_the_result_passes_check(disagg, tmp_path, name):
    result = disagg("import", SAMPLES / name, "--model", tmp_path / "absent")
    for key in leaves(yaml.safe_load((SAMPLES / name).read_text())):
        assert f" {key}: " in result.stderr
    (tmp_path / "spec.yaml").write_text(result.stdout)
    assert disagg("check", "-f", tmp_path / "spec.yaml").exit_code == 0


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(disagg, tmp_path, form):
    for name in NAMES:
        text = (SAMPLES / name).read_text()
        assert SAVED_AS[form](text) != text.encode()
        (tmp_path / name).write_bytes(SAVED_AS[form](text))
        saved, plain = (disagg("import", each / name, "--model=m") for each in (tmp_path, SAMPLES))
        assert (saved.exit_code, saved.stdout, saved.stderr) == (0, plain.stdout, plain.stderr)


def test_a_file_for_each_role(disagg, tmp_path):
    prefill, decode = tmp_path / "prefill.yaml", tmp_path / "decode.yaml"
    prefill.write_text("max_seq_len: 512\nmax_batch_size: 2\ntensor_parallel_size: 4")
    decode.write_text("max_seq_len: 512\nmax_batch_size: 8")
    pair = ("--prefill", prefill, "--decode", decode, "--model=m", "--device=cpu")
    spec = yaml.safe_load(disagg("import", *pair).stdout)["spec"]
    assert spec["engine"] == {"device": "cpu", "maxSeqLen": 512}
    assert spec["prefill"] == {"parallel": {"tensor": 4}, "engine": {"maxBatchSize": 2}}
    assert spec["decode"] == {"engine": {"maxBatchSize": 8}}

    result = disagg("import", SAMPLES / "orchestrator.yaml", *pair)
    assert yaml.safe_load(result.stdout)["spec"]["prefill"]["parallel"]["tensor"] == 4
    assert "(prefill) tensor_parallel_size takes its place" in result.stderr

    decode.write_text("kv_cache_dtype: fp8")
    result = disagg("import", *pair)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "the roles differ" in result.stderr
    assert "engine.kvCache.dtype comes from (decode) kv_cache_dtype" in result.stderr


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("speculative_config: {decoding_type: MTP}", {"method": "mtp", "draftTokens": 1}),
        (
            "speculative_config: {decoding_type: MTP, speculative_model: a/b, relaxed_topk: 5}",
            {"method": "mtp", "draftTokens": 1},
        ),
        (
            "speculative_config: {decoding_type: DraftTarget, speculative_model_dir: a/b, "
            "use_rejection_sampling: true}",
            {"method": "draft", "model": "a/b", "acceptance": "rejection"},
        ),
        (
            "speculative_config: {decoding_type: NGram, max_matching_ngram_size: 4}",
            {"method": "ngram", "ngram": {"minMatch": 1, "maxMatch": 4}},
        ),
        ("speculative_config: null", None),
    ],
)
def test_speculation(text, expected):
    assert spec_of(text)["engine"].get("speculation") == expected


@pytest.mark.parametrize(
    ("prefill", "decode", "placement"),
    [
        ("{type: round_robin}", "null", "roundRobin"),
        ("{use_tokens: true}", "{type: round_robin}", "roundRobin"),
        ("null", "{type: load_balancing, use_tokens: true}", "cacheAndLoad"),
        ("{type: kv_cache_aware}", "{type: round_robin}", "cacheAndLoad"),
        ("{type: round_robin}", "{type: conversation}", "cacheAndLoad"),
        ("null", "null", None),
    ],
)
def test_the_roles_routers_become_one_placement(tmp_path, prefill, decode, placement):
    text = f"context_servers: {{urls: ['a:1'], router: {prefill}}}\n"
    text += f"generation_servers: {{urls: ['a:2'], router: {decode}}}"
    assert spec_of(text)["router"].get("placement") == placement
    (tmp_path / "disagg.yaml").write_text(text)
    orchestrator = read_orchestrator(tmp_path / "disagg.yaml", 180, {}, Report())
    assert orchestrator.settings["router"].get("placement") == placement


def test_an_empty_section_takes_nothing_from_an_old_spelling():
    assert spec_of("kv_cache_dtype: fp8\nkv_cache_config:")["engine"]["kvCache"] == {"dtype": "fp8"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("max_batchsize: 4", "max_batchsize: unknown key; did you mean max_batch_size?"),
        ("tokens_per_block: 32", "did you mean kv_cache_config.tokens_per_block?"),
        ("kv_cache_config: {d_type: fp8}", "did you mean kv_cache_config.dtype?"),
        ("context_server: {num_instances: 2}", "did you mean context_servers?"),
        ("kv_cache_config: 0.5", "kv_cache_config: 0.5 is not a section"),
        ("max_batch_size: true", "max_batch_size: true is not a whole number"),
        ("max_batch_size: 9000", "engine.maxBatchSize comes from max_batch_size"),
        ("kv_cache_dtype: nvfp4", "no 4-bit form; use fp8"),
        ("max_beam_width: 4", "there is no beam search"),
        ("kv_connector_config: {connector_module: os}", "names Python code"),
        ("cache_transceiver_config: {backend: NXIL}", "did you mean NIXL?"),
        ("otlp_traces_endpoint: grpc://collector:4317", "traces go over HTTP"),
        ("tokenizer: another/one", "is not the model"),
        ("tensor_parallel_size: 4\nmoe_tensor_parallel_size: 3", "must be tensor_parallel_size"),
        (
            "speculative_config: {decoding_type: MTP, use_rejection_sampling: true, "
            "use_relaxed_acceptance_for_thinking: true}",
            "it contradicts speculative_config.use_rejection_sampling",
        ),
        ("context_servers: {urls: ['a:1', 'a:2']}", "num_instances: it is 1, and urls has 2"),
        ("context_servers: {urls: [a]}", "addresses such as localhost:8001"),
        ("context_servers: {urls: ['a:1']}\ngeneration_servers: {urls: ['A:1']}", "listed twice"),
        ("context_servers: {router: {type: roundrobin}}", "did you mean round_robin?"),
        ("context_servers: {router: round_robin}", "write `type: NAME` below it"),
        ("- a", "not a file of options"),
        (
            "a: &a [x, x]\n"
            + "".join(
                f"{'a' * (n + 1)}: &{'a' * (n + 1)} [*{'a' * n}, *{'a' * n}]\n"
                for n in range(1, 20)
            ),
            "use fewer aliases",
        ),
    ],
)
def test_refusals_name_the_key_and_the_fix(text, expected):
    with pytest.raises(ConfigError) as refusal:
        import_text(text)
    assert expected in str(refusal.value)


def test_a_secret_is_not_repeated_and_a_model_is_asked_for(disagg, tmp_path):
    (tmp_path / "options.yaml").write_text("internal_request_auth_key: hunter2")
    result = disagg("import", tmp_path / "options.yaml")
    assert result.exit_code == 2
    assert "add --model" in result.stderr
    assert "internal_request_auth_key" in result.stderr
    assert "hunter2" not in result.output


def test_an_empty_file_is_not_taken_for_the_defaults(disagg, tmp_path):
    (tmp_path / "empty.yaml").touch()
    assert "no options in it" in disagg("import", tmp_path / "empty.yaml", "--model=m").stderr


def test_every_rule_names_a_field_and_values_that_the_spec_has():
    for rule in (keys.ALL_KEYS | keys.VARIABLES).values():
        if not hasattr(rule, "field"):
            continue
        path = tuple(rule.field.split("."))
        field = FIELDS.get(("spec", *path)) or FIELDS[("spec", "decode", *path)]
        if isinstance(rule, Choice):
            ours = [e.value if isinstance(e, Instead) else e for e in rule.choices.values()]
            assert {each for each in ours if isinstance(each, str)} <= set(field.choices)
        elif isinstance(rule, Switch) and field.choices:
            assert rule.value in field.choices
    assert set(keys.SPELLINGS.values()) <= set(keys.WORKER)


def test_any_mix_of_keys_and_values_gives_a_spec_or_a_refusal():
    rng, imported = random.Random(8), 0
    names = [*keys.SPELLINGS, *(k for k, rule in keys.ALL_KEYS.items() if not hasattr(rule, "why"))]
    odd = [None, True, 0, -1, 0.5, 1e300, 10**30, "", "MTP", "\0", [], [4, "x"], [2], {}, {"a": 1}]
    for _ in range(800):
        fields = {
            rng.choice(["", "", "generation_servers."]) + name: rng.choice(odd + [1, 2, 8] * 8)
            for name in rng.sample(names, 3)
        }
        try:
            imported += "DisaggDeployment" in import_text(yaml.safe_dump(nested(fields)))
        except ConfigError:
            continue
    assert imported > 10


def test_the_manual_has_the_current_tables():
    page = (Path(__file__).parents[2] / manual.PAGE).read_text()
    assert manual.with_tables(page) == page, "run `python -m disagg_cli.trtllm.manual`"


RECIPE = """
name: mine
model: {path: acme/V4, precision: fp4}
resources: {gpus_per_node: 4, prefill_workers: 2, decode_workers: 3}
backend:
  type: trtllm
  trtllm_config:
    prefill:
      tensor_parallel_size: 8
      kv_cache_config: {pool_ratio: [0.5, 0.5], block_reuse_config: {policy: per_conversation}}
    decode:
      kv_cache_config: {avg_seq_len: 5000}
      sparse_attention_config: {algorithm: deepseek_v4, enable_heuristic_topk: true}
"""


def test_a_recipe_for_deepseek_v4():
    spec = spec_of(RECIPE)
    assert spec["prefill"] == {"replicas": 2, "nodes": 2, "parallel": {"tensor": 8}}
    assert spec["decode"] == {"replicas": 3}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("deepseek_v4", "rocket", "runs as its config.json says"),
        ("    decode:", "    aggregated:", "needs the sections `prefill` and `decode`"),
        ("{path: acme/V4, precision: fp4}", "acme/V4", "model: in a recipe this is a section"),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_refused(old, new, words):
    with pytest.raises(ConfigError, match=words):
        import_text(RECIPE.replace(old, new))
