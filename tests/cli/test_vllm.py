"""vLLM's arguments, through `disagg import` and as `disagg vllm serve` reads them."""

import json
import random
import shlex
from pathlib import Path

import pytest
import trustme
import yaml
from huggingface_hub import constants, get_token

from disagg_api.errors import ConfigError
from disagg_api.security.certificates import router_tls
from disagg_api.security.keys import api_keys
from disagg_api.spec_file.fields import FIELDS
from disagg_api.spec_file.vllm_names import VLLM_NAMES, paths_for
from disagg_cli import preflight
from disagg_cli.commands import serve, vllm
from disagg_cli.importer.rules import Choice, Instead
from disagg_cli.vllm import flags, manual
from disagg_cli.vllm.arguments import as_flag, flag_named
from disagg_worker.utils import cuda_driver
from tests.support.saved_files import SAVED_AS

SCRIPT = r"""#!/bin/bash
# Don't start two of these: vllm serve takes every GPU.
set -e
export VLLM_USE_DEEP_GEMM=1
MODEL=acme/Chat-MoE
SIZES="--max-num-seqs 32 --max-model-len 16K"
NCCL_DEBUG=warn \
nohup /opt/venv/bin/vllm serve "$MODEL" $SIZES \
    -dp 4 -tp 2 -ep \
    --served-model-name "chat#1" \
    --speculative-config '{"method": "deepseek_mtp",
                           "num_speculative_tokens": 2}' \
    --override-generation-config "{\"temperature\": 0.6}" \
    --tool-call-parser deepseek_v31 --enable-auto-tool-choice \
    --reasoning-parser deepseek_r1 --port ${PORT:-8000} > log 2>&1 &
curl --silent localhost:8000/health
"""
CONFIG = """model: acme/Chat-8B
tensor-parallel-size: 2
max_model_len: 8k
no-enable-prefix-caching: true
enforce-eager: false
served-model-name: [chat, old-chat]
compilation-config: '{"pass_config": {"fuse_allreduce_rms": true}}'
speculative-config:
  method: ngram
  prompt_lookup_max: 2
"""


@pytest.fixture
def imported(disagg, tmp_path):
    """Gives the spec, once `disagg check` has passed it, and the report."""

    def run(*words):
        result = disagg("import", *words)
        assert result.exit_code == 0, result.stderr
        (tmp_path / "imported.yaml").write_text(result.stdout)
        assert disagg("check", "-f", tmp_path / "imported.yaml").exit_code == 0
        return yaml.safe_load(result.stdout)["spec"], result.stderr

    return run


@pytest.fixture
def saved(tmp_path):
    def write(text, name="serve.sh"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def at(spec, path):
    for name in path.split("."):
        spec = spec.get(name) if spec else None
    return spec


def test_a_launch_script(imported, saved):
    spec, report = imported(saved(SCRIPT))
    layout = {"tensor": 8, "attentionData": True, "expert": 8}
    assert spec == {
        "model": {"name": "acme/Chat-MoE", "servedName": "chat#1"},
        "engine": {
            "device": "cuda",
            "maxSeqLen": 16384,
            "maxBatchSize": 128,
            "speculation": {"method": "mtp", "draftTokens": 2},
        },
        "prefill": {"replicas": 0, "parallel": layout},
        "decode": {"parallel": layout},
        "router": {
            "maxQueue": 65536,
            "queueTimeout": "1h",
            "vllmMetrics": True,
            "sampling": {"temperature": 0.6},
            "toolFormat": "deepseek",
            "reasoning": "think",
        },
    }
    for subject in ("$VLLM_USE_DEEP_GEMM", "$NCCL_DEBUG", "--enable-auto-tool-choice"):
        assert f"no effect  {subject}: " in report
    assert "$SIZES" not in report


def test_a_config_file_and_the_flags_that_win_over_it(imported, saved):
    config = saved(CONFIG, "config.yaml")
    spec, report = imported(config)
    assert spec["model"] == {"name": "acme/Chat-8B", "servedName": "chat"}
    assert spec["engine"] == {
        "device": "cuda",
        "maxSeqLen": 8000,
        "maxBatchSize": 256,
        "kvCache": {"prefixReuse": False},
        "cudaGraphs": {"enabled": True},
        "speculation": {"method": "ngram", "ngram": {"minMatch": 2, "maxMatch": 2}},
    }
    assert (spec["router"]["anyModel"], spec["router"]["reasoning"]) == (True, "none")
    assert all(f" {key}" in report for key in yaml.safe_load(CONFIG))

    spec, report = imported("vllm", "serve", "a/b", "-tp", 4, "--config", config, "-sc.method=mtp")
    assert (spec["model"]["name"], spec["decode"]["parallel"]) == ("a/b", {"tensor": 4})
    assert spec["engine"]["speculation"] == {"method": "mtp"}
    assert "tensor-parallel-size: -tp takes its place" in report


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_config_file_as_people_save_it(disagg, saved, tmp_path, form):
    (tmp_path / "saved.yaml").write_bytes(SAVED_AS[form](CONFIG))
    plain = disagg("import", saved(CONFIG, "plain.yaml"))
    assert disagg("import", tmp_path / "saved.yaml").output == plain.output


@pytest.mark.parametrize(
    "text",
    [
        "$ vllm serve a/b -tp 2",
        "```bash\r\nvllm serve a/b \\  \r\n\t-tp\xa02\r\n```",
        "pip install vllm && VLLM_X=1 uv run vllm serve -tp 2 a/b | tee log",
        "vllm serve --trust-remote-code a/b --tensor_parallel 2  # two GPUs",
        "python3 -m vllm.entrypoints.openai.api_server --model=a/b --tensor-parallel-size=2",
        "docker pull vllm/vllm-openai\ndocker run -p 80:80 vllm/vllm-openai:v1 --model a/b -tp 2",
        "vllm serve a/b -tp 8 -tp 2 -O3 --port <port> --master-addr $(hostname -i)",
        'MODEL=${1:-a/b}\nTP="${TP:-2}"\nvllm serve $MODEL -tp ${TP:-8}',
        'ARGS=(\n  a/b  # the model\n  -tp "2")\nexec vllm serve "${ARGS[@]}"',
        "echo Starting vllm serve now\n( vllm serve a/b -tp 2) &",
    ],
)
def test_a_command_as_people_paste_it(imported, saved, text):
    spec, _ = imported(saved(text))
    assert (spec["model"], spec["decode"]) == ({"name": "a/b"}, {"parallel": {"tensor": 2}})


@pytest.mark.parametrize(
    ("arguments", "path", "value"),
    [
        ("--max-model-len 25.6k", "engine.maxSeqLen", 25600),
        ("--max-model-len -1", "engine.maxSeqLen", None),
        ("--max-model-len auto", "engine.maxSeqLen", None),
        ("--max-num-batched-tokens=1M", "engine.maxBatchTokens", 1 << 20),
        ("--max-num-seqs 4096", "engine.maxBatchTokens", 4096),
        ("--no-enable-prefix-caching", "engine.kvCache.prefixReuse", False),
        ("--disable-prefix-caching", "engine.kvCache.prefixReuse", False),
        ("--no-async-scheduling --async_scheduling", "engine.overlap", True),
        ("--enforce-eager", "engine.cudaGraphs.enabled", False),
        ("-cc.cudagraph_mode=NONE -cc.custom_ops+ all", "engine.cudaGraphs.enabled", False),
        ("--device-memory-utilization 0.5", "engine.kvCache.memoryFraction", 0.5),
        ("--num-gpu-blocks-override 10 --block-size 32", "engine.kvCache.maxTokens", 320),
        ("--block-size 1", "engine.kvCache.blockSize", None),
        ("--revision None", "model.revision", None),
        ("--generation-config vllm", "router.sampling.useGenerationConfig", False),
        ("--override-generation-config.top_k 20", "router.sampling.topK", 20),
        ("--structured-outputs-config.reasoning_parser qwen3", "router.reasoning", "think"),
        (
            """--default-chat-template-kwargs '{"enable_thinking":false,"a.b":{"c_d":[1]}}'""",
            "router.chatTemplateKwargs",
            {"enable_thinking": False, "a.b": {"c_d": [1]}},
        ),
        (
            "--default-chat-template-kwargs.thinking=true --default-chat-template-kwargs.effort no",
            "router.chatTemplateKwargs",
            {"thinking": True, "effort": "no"},
        ),
        ("--allowed-origins '[\"*\"]'", "router.allowedOrigins", ["*"]),
        ("--spec-method eagle3 --spec-model c/d", "engine.speculation.model", "c/d"),
        ("-q int8_per_channel_weight_only --device cpu", "model.quantization", "int8"),
        ("--enable-lora", "model.adapters", []),
        (
            "--enable-lora --max-lora-rank 8 --max-loras 2",
            "engine.lora",
            {"maxRank": 8, "slots": 2},
        ),
        (
            """--enable-lora --lora-modules sql=c/d '{"name": "law", "path": "/e=f"}'""",
            "model.adapters",
            [{"name": "sql", "path": "c/d"}, {"name": "law", "path": "/e=f"}],
        ),
        ("-q awq_marlin --dtype half", "model", {"name": "a/b", "dtype": "auto"}),
        ("-dp 4 -tp 2", "decode", {"replicas": 4, "parallel": {"tensor": 2}}),
        ("-tp 4 -ep", "decode.parallel", {"tensor": 4, "expert": 4}),
        ("-tp 4 --no-enable-expert-parallel", "decode.parallel", {"tensor": 4}),
        ("-tp 8 -pp 2", "decode.nodes", 2),
        ("-tp 8 --nnodes 2 --node-rank 0", "decode.nodes", 2),
        ("-dp 16 -dpl 4 -ep", "decode.nodes", 4),
        (
            "-dp 2 -tp 8 --nnodes 2",
            "decode",
            {"replicas": 2, "nodes": 1, "parallel": {"tensor": 8}},
        ),
        ("--kv-transfer-config.kv_connector NixlConnector", "prefill.replicas", None),
        ("--kv-transfer-config.kv_connector OffloadingConnector", "prefill.replicas", 0),
    ],
)
def test_a_flag_sets_its_field(imported, arguments, path, value):
    spec, _ = imported("VLLM_X=1", "vllm", "serve", "a/b", *shlex.split(arguments))
    assert at(spec, path) == value


def test_a_server_for_each_role(imported):
    both = "vllm serve a/b --max-model-len 512 --kv-transfer-config.kv_connector NixlConnector"
    decode = f"{both} -dp 4 -ep --max-num-seqs 8 --reasoning-parser qwen3"
    spec, _ = imported("--prefill", f"{both} -tp 2 --max-num-seqs 4", "--decode", decode)
    assert spec["engine"] == {"device": "cuda", "maxSeqLen": 512}
    assert spec["prefill"] == {"parallel": {"tensor": 2}, "engine": {"maxBatchSize": 4}}
    assert spec["decode"]["engine"] == {"maxBatchSize": 32}
    assert spec["router"]["reasoning"] == "think"


def test_a_file_that_both_servers_could_read(imported, saved):
    file = saved("model: a/b\ntensor_parallel_size: 2", "either.yaml")
    assert "vllmMetrics" not in imported(file)[0]["router"]
    assert imported(file, "--from", "vllm")[0]["router"]["vllmMetrics"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--max-num-seq 4 --tensor-paralel-size 2", "did you mean --tensor-parallel-size?"),
        ("--max-model-len", "--max-model-len: it needs a value"),
        ("--max-model-len 1.5K", "is not a count; write one such as 8192"),
        ("--enforce-eager=false", "--no-enforce-eager turns it off"),
        ("--enforce-eager false", "a word besides the model"),
        ("--max-num-seqs 9000", "engine.maxBatchSize comes from --max-num-seqs"),
        ("--hf-overrides.rope_theta 0", "runs as its config.json says"),
        ("--default-chat-template-kwargs thinking", "is not JSON such as"),
        ("--override-generation-config.max_new_tokens 9", "send max_tokens in each request"),
        ("--override-generation-config.skip_special_tokens false", "send it in each request"),
        ("--logprobs-mode processed_logprobs", "logprobs are the model's own"),
        ("--tool-call-parser granite", "the choices are hermes"),
        ("--tokenizer c/d", '--tokenizer: "c/d" is not the model'),
        ("-q bitsandbytes", "is not read here"),
        ("--chat-template absent.jinja", "cannot be read"),
        ("--ssl-keyfile key.pem", "it needs --ssl-certfile"),
        ('-sc \'{"method": "mtp"\'', "-sc: this is not JSON"),
        ("-sc mtp", "-sc: this is not JSON"),
        ("-sc.model c/d", "add `method`"),
        (
            "-sc.method mtp -sc.num_speculative_token 2",
            "speculative_config.num_speculative_tokens?",
        ),
        ("-sc.method mtp -sc.rejection_sample_method synthetic", "verified exactly"),
        ("--lora-modules sql", "is not NAME=PATH"),
        ("--lora-modules a=b --no-enable-lora", "it contradicts --lora-modules"),
        ("--lora-modules a=b --served-model-name c d", "would answer for a misspelt adapter"),
        ("--dtype.x 1", "--dtype has no such key"),
        ("-dp 16 -dpr 8", "for a further node"),
        ("--kv-transfer-config.kv_connector LMCacheConnectorV1", "engine.kvCache.hostTokens"),
        ("--config a.yaml --config b.yaml", "there are several"),
        ("--config $FILE", "add a line FILE=VALUE above the command"),
        ('--revision "v$N"', '--revision: "$N" is not set in the script; add a line N=VALUE'),
        ('"$@"', "comes from the script's arguments"),
        ("--api-key $KEY $MORE", "add a line MORE=VALUE"),
        ("-tp <n>", "is a placeholder; write the value"),
        ("-tp=$((2 * 4))", "write the result in its place"),
        ("-tp $(wc -l < $(ls)) -ep", "write the result in its place"),
        ("\n  -tp 2", "line 2 starts with a flag"),
        ("\\\n  # -tp 4 \\\n  -tp 2", "put no comment or empty line between them"),
        ("\u2014max-model-len 9", "argument 2 starts with \u2014; retype it"),
        ("--served-model-name \u201cchat\u201d", "retype it"),
        ("-tp 2\n  --max-model-len 99", "line 2 starts with a flag"),
        ("--revision 'main", "a quote in this command is never closed"),
        ("&\nvllm serve c/d", "there are several vLLM commands"),
        ("-ep " * 2001, "over 2000 arguments"),
    ],
    ids=lambda text: text[:40],
)
def test_refusals_name_the_flag_and_the_fix(disagg, saved, text, expected):
    result = disagg("import", saved(f"vllm serve a/b {text}"))
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected in result.stderr


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("if x; then N=2; else N=4; fi", "set it once"),
        ("N=2 VLLM_USE_MODELSCOPE=$X", "add a line X=VALUE"),
        ("N=2; N+=0", "set it once"),
        ("N=2; for N in 4 8; do", "set it once"),
        ("docker run --env-file .env \\", "a file of variables is not read"),
        ("export VLLM_USE_MODELSCOPE=true N=2", "a model's name is a Hugging Face id"),
        ("A0=xx\n" + "".join(f"A{n + 1}=$A{n}$A{n}\n" for n in range(40)), "expand to over 1 MiB"),
    ],
    ids=["branches", "unset", "added", "loop", "file", "hub", "growth"],
)
def test_variables_that_cannot_be_followed(disagg, saved, before, expected):
    assert expected in disagg("import", saved(f"{before}\nvllm serve a/b -tp $N")).stderr


@pytest.mark.parametrize(
    "declared",
    [
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"},
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
    ],
)
def test_a_plain_checkpoint_is_not_served_as_if_it_were_quantized(
    disagg, model, tmp_path, declared
):
    flag = f"--quantization={declared['quant_method']}"
    assert "the checkpoint is plain" in disagg("import", "vllm", "serve", model, flag).stderr
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = declared
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert disagg("import", "vllm", "serve", tmp_path, flag).exit_code == 0


def test_an_import_names_secrets_and_never_shows_them(disagg, imported):
    spec, report = imported("HF_TOKEN=hunter2", "vllm", "serve", "a/b", "--api-key", "hunter2")
    assert spec["security"] == {"apiKeys": {"secret": "api-keys"}}
    assert spec["model"]["tokenSecret"] == {"name": "hub-token"}
    refused = disagg("import", "vllm", "serve", "a/b", "--api-key", "hunter2 operator")
    assert refused.exit_code == 2
    assert "hunter2" not in report + str(spec) + refused.output


@pytest.mark.parametrize(
    "text",
    [
        "docker run --env=VLLM_API_KEY=hunter2 vllm/vllm-openai a/b",
        "docker run -e VLLM_API_KEY vllm/vllm-openai a/b",
        '[Service]\nEnvironment="VLLM_API_KEY=hunter2"\nExecStart=/bin/vllm serve a/b',
        "export VLLM_API_KEY=$(cat key)\nvllm serve a/b",
    ],
)
def test_a_guarded_server_is_never_imported_as_an_open_one(imported, saved, text):
    spec, report = imported(saved(text))
    assert spec["security"] == {"apiKeys": {"secret": "api-keys"}}
    assert "hunter2" not in report


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve a/b --api-key -hunter2",
        "vllm serve a/b --api-key one -hunter2",
        "vllm serve a/b --api-key:hunter2",
        "vllm serve '--api-key hunter2'",
        "vllm srve a/b --api-key hunter2",
    ],
)
def test_a_mistyped_command_does_not_show_its_key(disagg, text):
    result = disagg("import", text)
    assert result.exit_code == 2
    assert "hunter2" not in result.output


@pytest.mark.parametrize(
    "key",
    [
        "*hunter2",
        "!hunter2",
        "!!hunter2",
        "!hunter2!x",
        "[&hunter2, &hunter2]",
        "&hunter2",
        "#hunter2",
    ],
)
def test_a_key_that_needed_quotes_is_refused_and_not_shown(disagg, tmp_path, key):
    config = tmp_path / "config.yaml"
    config.write_text(f"api-key: {key}\n")
    result = disagg("import", "vllm", "serve", "a/b", "--config", config)
    assert result.exit_code == 2
    assert "in quotes" in result.output
    assert "hunter2" not in result.output


@pytest.fixture
def served(disagg, monkeypatch):
    """Runs `disagg vllm serve` up to its launch, and gives what `look` finds in the spec."""

    def run(*words, look=lambda spec: spec):
        found = []
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(vllm, "launch", lambda spec, *_: found.append(look(spec)))
        result = disagg("vllm", "serve", *words, "--port", 0)
        if result.exit_code:
            raise ConfigError(result.stderr)
        return found[0]

    return run


def test_a_server_has_no_split_until_it_is_asked_for(served):
    spec = served("a/b", "-tp", 2, "-dph")
    assert (spec.prefill.replicas, spec.decode.replicas, spec.engine.device) == (0, 1, "cpu")
    spec = served("a/b", "--set", "spec.prefill.replicas=1", "-tp", 2)
    assert (spec.prefill.replicas, spec.prefill.parallel.tensor) == (1, 2)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-tp 2", "give a model"),
        ("a/b -tp 16 --nnodes 2", "on several hosts"),
        ("a/b -dp 4 --data-parallel-rank 0 -ep", "on several hosts"),
        ("a/b --kv-transfer-config.kv_connector NixlConnector", "spec.prefill.replicas=1"),
        ("a/b --ssl-certfile absent.pem", "there is no file"),
    ],
)
def test_what_one_server_cannot_be(served, arguments, expected):
    with pytest.raises(ConfigError, match=expected):
        served(*arguments.split())


@pytest.fixture
def on_a_gpu(disagg, model, monkeypatch):
    """Gives the spec that a command would launch on one GPU of 8 GiB."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(cuda_driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(cuda_driver, "total_memory_bytes", lambda: 8 << 30)

    def run(command, *flags):
        found = []
        for module in (serve, vllm):
            monkeypatch.setattr(module, "launch", lambda spec, *_: found.append(spec))
        result = disagg(*command.split(), model, "--port", 0, *flags)
        if result.exit_code:
            raise ConfigError(result.stderr)
        return found[0]

    return run


@pytest.mark.parametrize(
    ("command", "roles"),
    [
        ("vllm serve --device cuda", ["decode"]),
        ("serve --set engine.device=cuda", ["prefill", "decode"]),
    ],
)
def test_workers_fill_their_share_of_a_gpu_and_no_more(on_a_gpu, model, command, roles):
    spec = on_a_gpu(command, "--gpu-memory-utilization", 0.5)
    # A worker sees the whole GPU, or what another program has left of it.
    for memory_bytes in (8 << 30, 4 << 30):
        sizings = [
            preflight.size_role(spec, role, model, memory_bytes, len(roles), None)[1]
            for role in roles
        ]
        taken = sum(each.weight_bytes + each.working_bytes + each.pool_bytes for each in sizings)
        assert 0.499 < taken / (8 << 30) <= 0.5
    with pytest.raises(ConfigError, match=r"(?s)does not fit.*utilization 0.125 is 1(\.0*)? GiB"):
        on_a_gpu(command, "--gpu-memory-utilization", 0.125)


def test_a_count_of_blocks_wins_over_a_share_of_the_gpu(on_a_gpu):
    flags = ("--gpu-memory-utilization", 0.5, "--num-gpu-blocks-override", 10)
    assert (
        on_a_gpu("vllm serve --device cuda", *flags).engine_for("decode").kv_cache.max_tokens == 160
    )


def test_check_takes_a_share_of_the_memory_that_it_is_given(disagg, model):
    def pool(share, memory):
        flags = ("--gpu-memory-utilization", share, "--memory", memory)
        result = disagg("check", model, "--set", "engine.device=cuda", *flags)
        return [line for line in result.stdout.splitlines() if "pool holds" in line]

    assert pool(0.5, "8GiB") == pool(1, "4GiB") != pool(1, "8GiB")


def test_a_key_comes_from_the_flag_or_else_the_environment(served, monkeypatch):
    def accepted(spec):
        keyring = api_keys(spec.security.api_keys).current()
        return [key for key in ("one", "two", "three") if keyring.find(key)]

    monkeypatch.setenv("VLLM_API_KEY", "three")
    assert served("a/b", look=accepted) == ["three"]
    assert served("a/b", "--api-key", "one", "two", look=accepted) == ["one", "two"]


def test_a_certificate_and_its_key_may_have_any_names(served, tmp_path):
    certificate = trustme.CA().issue_cert("llm.example.com")
    certificate.cert_chain_pems[0].write_to_path(chain := tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    flags = ("--ssl-certfile", chain, "--ssl-keyfile", key)
    names = served("a/b", *flags, look=lambda spec: router_tls(spec.security.tls).current().names)
    assert names == ("llm.example.com",)


def test_the_hub_gets_its_token_and_its_folder(served, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)
    for name in ("HF_TOKEN", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, "")
    served("a/b", "--hf-token", "mine", "--download-dir", tmp_path)
    assert (get_token(), constants.HF_HUB_CACHE) == ("mine", str(tmp_path))


def test_every_rule_names_a_field_and_values_that_the_spec_has():
    for key, rule in (flags.FLAGS.table | flags.VARIABLES).items():
        if not hasattr(rule, "field"):
            continue
        path = tuple(rule.field.split("."))
        field = FIELDS.get(("spec", *path)) or FIELDS[("spec", "decode", *path)]
        if isinstance(rule, Choice):
            ours = [e.value if isinstance(e, Instead) else e for e in rule.choices.values()]
            assert {each for each in ours if isinstance(each, str)} <= set(field.choices)
        if key.islower() and "." not in key and key not in ("model", "device"):
            assert VLLM_NAMES[key] == rule.field
    for name in VLLM_NAMES:
        assert flag_named(name) or f"speculative_config.{name}" in flags.FLAGS.table
        assert all(("spec", *path.split(".")) in FIELDS for path in paths_for(name))


def test_any_mix_of_flags_and_values_gives_a_spec_or_a_refusal(disagg, saved):
    rng, codes = random.Random(25), []
    keys = [key for key, rule in flags.FLAGS.table.items() if not hasattr(rule, "why")]
    odd = [None, True, 0, -1, 0.5, 1e300, 10**30, "", "mtp", "\0", "{", [], [4, {}], {}, {"a": 1}]
    for _ in range(150):
        options = {key: rng.choice(odd + [1, 2, 8] * 8) for key in rng.sample(keys, 2)}
        words = [word for key, value in options.items() for word in (as_flag(key), value)]
        file = saved(yaml.safe_dump(options), "mix.yaml")
        codes += [disagg("import", "vllm", "serve", "a/b", *words).exit_code]
        codes += [disagg("import", file, "--from=vllm", "--model=a/b").exit_code]
    assert set(codes) == {0, 2}


def test_the_manual_has_the_current_tables():
    page = (Path(__file__).parents[2] / manual.PAGE).read_text()
    assert manual.with_tables(page) == page, "run `python -m disagg_cli.vllm.manual`"


def test_check_takes_a_model_and_the_usual_flags(disagg, model):
    flags = ("--max-model-len", "0.2k", "-tp", 2, "--kv-cache-dtype", "fp8", "--prefill", 0)
    result = disagg("check", model, *flags, "--memory", "8GiB")
    assert f"{model}: the spec is valid (0 prefill, 1 decode)" in result.stdout
    assert all(words in result.stdout for words in ("on 2 ranks", "(fp8)", "up to 200 tokens"))


@pytest.mark.parametrize("command", ["serve", "check"])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a/b --enforce-eager", "Here it is engine.cudaGraphs.enabled"),
        ("a/b -pp 2", "prefill.parallel.pipeline and decode.parallel.pipeline"),
        ("a/b --trust-remote-code", "`disagg vllm serve` and `disagg import vllm serve` take"),
        ("a/b --max_model_len=9", "Write --max-model-len."),
        ("--model a/b", "with no flag before it"),
        ("a/b --dtype int4", '--dtype: "int4" is not known'),
        ("a/b --kv-cache-dtype fp8_e5m2", "use fp8"),
        ("a/b --set engine.maxNumSeqs=8", "did you mean spec.engine.maxBatchSize?"),
        ("a/b --set decode.engine.max_num_seqs=8", "did you mean spec.decode.engine.maxBatchSize?"),
        ("a/b --set model.maxModelLen=8", "did you mean spec.engine.maxSeqLen?"),
        ("a/b --set tensorParallelSize=8", "spec.prefill.parallel.tensor and spec.decode.parallel"),
        (__file__, "or -f before a spec"),
    ],
)
def test_our_commands_point_from_vllms_names_to_ours(disagg, command, arguments, expected):
    result = disagg(command, *arguments.split())
    assert result.exit_code == 2
    assert expected in result.stderr
