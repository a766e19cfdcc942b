"""Real configs build on the meta device at their published sizes, and pass `disagg check`."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoConfig, Llama4ForConditionalGeneration

from disagg_api.errors import ConfigError
from disagg_api.spec.speculation import Speculation
from disagg_cli.main import main
from disagg_worker.checkpoint.formats import BLOCK_FP8, FP8, INT4, MXFP4, NVFP4
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.loader.model_config import Checkpoint, ModelConfig
from tests.support.meta_weights import MetaWeights
from tests.support.weighing import Weighing, WeighingLoader

R1, V31 = "deepseek-ai--DeepSeek-R1", "nvidia--DeepSeek-V3.1-NVFP4"
K2, K25 = "moonshotai--Kimi-K2-Instruct", "moonshotai--Kimi-K2.5"
K25_FP4, K26 = "nvidia--Kimi-K2.5-NVFP4", "nvidia--Kimi-K2.6-NVFP4"
FLASH, PRO = "deepseek-ai--DeepSeek-V4-Flash", "deepseek-ai--DeepSeek-V4-Pro"
FLASH_FP4 = "nvidia--DeepSeek-V4-Flash-NVFP4"
SCOUT, MAVERICK = "llama4-scout-17b-16e", "llama4-maverick-fp8"
LLAMA_70B = "nvidia--Llama-3.1-70B-Instruct-FP8"

# The text model's parameters, without MTP, and how far the source has rounded them.
PARAMETERS = {
    # "671B" in README_WEIGHTS.md of github.com/deepseek-ai/DeepSeek-V3. The digits, here and for
    # Kimi, are those that several public recounts of the checkpoints agree on.
    **dict.fromkeys([R1, V31], (671_026_419_200, 0)),
    **dict.fromkeys([K2, K25, K25_FP4, K26], (1_026_408_232_448, 0)),
    # "284B" and "1.6T" at openrouter.ai/deepseek/deepseek-v4-flash and docs.venice.ai/models.
    **dict.fromkeys([FLASH, FLASH_FP4], (284e9, 0.5e9)),
    PRO: (1.6e12, 0.05e12),
    # "109B" and "402B" at huggingface.co/docs/transformers/model_doc/llama4, with the vision tower.
    SCOUT: (109e9, 0.5e9),
    MAVERICK: (402e9, 0.5e9),
}
NO_DRAFTS = Speculation()


def build_on_meta(model_config, shard):
    ops = Weighing()
    weights = [MetaWeights(each.quantization) for each in model_config.checkpoints]
    model_config.build([WeighingLoader(each, ops, "bfloat16", shard, 16) for each in weights])
    return ops.values, ops.size_bytes


def vision_parameters(folder):
    with torch.device("meta"):
        model = Llama4ForConditionalGeneration(AutoConfig.from_pretrained(folder))
    text = model.language_model.num_parameters()
    return text, model.num_parameters() - text


@pytest.fixture
def check(published, tmp_path):
    def check(name, *arguments, memory="139GiB", **spec):
        document = {
            "apiVersion": "serving.disagg.dev/v1alpha1",
            "kind": "DisaggDeployment",
            "metadata": {"name": "big"},
            "spec": {"model": {"name": str(published / name)}, "engine": {"device": "cuda"}} | spec,
        }
        (tmp_path / "big.json").write_text(json.dumps(document))
        line = ["check", "-f", tmp_path / "big.json", "--memory", memory, *arguments]
        return CliRunner().invoke(main, list(map(str, line)), catch_exceptions=False)

    return check


def test_no_published_config_is_left_out(published):
    assert {path.name for path in published.iterdir() if path.is_dir()} == {
        *PARAMETERS,
        LLAMA_70B,
        "eagle3",
    }
    assert {path.stem for path in (published / "eagle3").iterdir()} == {*HEADS}


@pytest.mark.parametrize("name", PARAMETERS)
def test_it_builds_on_the_meta_device_with_the_published_parameters(published, name):
    model_config = ModelConfig.read(NO_DRAFTS, published / name)
    values, size_bytes = build_on_meta(model_config, Shard())
    tally = model_config.count_weights(Shard(), "bfloat16")
    assert (values, size_bytes) == (tally.parameters, tally.weight_bytes)
    if name in (SCOUT, MAVERICK):
        text, vision = vision_parameters(published / name)
        assert values == text
        values += vision
    expected, rounding = PARAMETERS[name]
    assert abs(values - expected) <= rounding


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        (R1, {"model.layers.3.self_attn.kv_b_proj": BLOCK_FP8, "lm_head": None}),
        (
            V31,
            {
                "model.layers.3.self_attn.o_proj": NVFP4,
                "model.layers.3.self_attn.q_b_proj": None,
                "model.layers.6.mlp.experts.9.up_proj": NVFP4,
                "model.layers.61.mlp.experts.9.up_proj": None,
            },
        ),
        (
            K25,
            {
                "language_model.model.layers.1.mlp.experts.0.up_proj": INT4,
                "language_model.model.layers.1.mlp.shared_experts.up_proj": None,
                "language_model.model.layers.0.mlp.up_proj": None,
            },
        ),
        (K25_FP4, {"language_model.model.layers.0.mlp.up_proj": NVFP4}),
        (
            K26,
            {
                "language_model.model.layers.0.mlp.up_proj": None,
                "language_model.model.layers.10.mlp.experts.0.up_proj": NVFP4,
                "language_model.model.layers.10.mlp.shared_experts.up_proj": None,
            },
        ),
        (FLASH, {"layers.4.ffn.experts.0.w1": MXFP4, "layers.4.attn.compressor.wkv": None}),
        (
            FLASH_FP4,
            {
                "layers.4.ffn.experts.0.w1": NVFP4,
                "layers.4.attn.wq_b": BLOCK_FP8,
                "mtp.0.ffn.experts.0.w1": MXFP4,
            },
        ),
        (MAVERICK, {"language_model.model.layers.1.feed_forward.experts.0.up_proj": FP8}),
    ],
)
def test_its_configs_agree_and_give_each_module_its_format(published, name, formats):
    quantization = Checkpoint.read(published / name).quantization
    assert {module: quantization.format_of(module) for module in formats} == formats
    assert quantization.notes == ()


def test_a_quantization_file_is_enough_beside_a_plain_config(published, tmp_path):
    shutil.copy(published / LLAMA_70B / "hf_quant_config.json", tmp_path)
    config = llama(8192, 28672, layers=80, heads=64)
    (tmp_path / "config.json").write_text(json.dumps(config))
    values, size_bytes = build_on_meta(ModelConfig.read(NO_DRAFTS, tmp_path), Shard())
    assert round(values / 1e9, 1) == 70.6
    # A byte each, but for the embedding and the head.
    assert size_bytes == pytest.approx(values + 2 * 128256 * 8192, rel=1e-3)


def llama(hidden, width, *, layers, heads):
    return {
        "architectures": ["LlamaForCausalLM"],
        "torch_dtype": "bfloat16",
        "vocab_size": 128256,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    }


@pytest.mark.parametrize("name", PARAMETERS)
def test_check_prints_what_each_gpu_holds_and_how_many_requests_fit(check, name):
    wide = {"tensor": 8, "expert": 8, "attentionData": True}
    result = check(name, prefill={"parallel": {"tensor": 8}}, decode={"parallel": wide})
    assert result.exit_code == 0, result.stderr
    for role in ("prefill", "decode"):
        held = r"each GPU holds [\d.]+ GiB of weights .* and [\d.]+ KiB of KV a token"
        assert re.search(rf"{role}: [\d.]+[BT] parameters on 8 ranks .*{held}", result.stdout)
        assert re.search(rf"{role}: the KV pool holds \d+ tokens: [1-9]\d* request", result.stdout)
    assert "not known" not in result.stdout
    if name in (R1, K26):
        # 61 layers of 576 bfloat16 values, whatever the layout.
        assert result.stdout.count("68.6 KiB of KV a token") == 2


@pytest.mark.parametrize(
    ("name", "tensor", "reason", "smallest"),
    [
        (R1, 8, "does not fit: each rank has 78 GiB", 16),
        (V31, 6, "tensor 6 is impossible", 8),
        (SCOUT, 16, "num_attention_heads (40) does not divide among 16", 4),
    ],
)
def test_a_refusal_names_layouts_that_then_pass(check, name, tensor, reason, smallest):
    def on(ranks):
        role = {"parallel": {"tensor": ranks}}
        return check(name, memory="78GiB", prefill=role, decode=role)

    assert reason in (refusal := on(tensor).stderr)
    assert f"these work: tensor {smallest}," in refusal
    assert on(smallest).exit_code == 0


@pytest.mark.parametrize(
    ("example", "name", "head"),
    [
        ("deepseek-v3-mtp", V31, None),
        ("deepseek-v4-attention-data", FLASH, None),
        ("kimi-eagle3", K26, "kimi_k25_eagle3_mla"),
        ("llama4-maverick", MAVERICK, None),
        ("multi-node-rdma", R1, None),
    ],
)
def test_an_example_fits_the_gpus_that_it_names(published, example, name, head):
    file = Path(__file__).parents[2] / f"examples/{example}.yaml"
    (memory,) = re.findall(r"\((\d+ GiB)\)", file.read_text())
    line = ["check", "-f", file, "--model-config", published / name, "--memory", memory]
    line += ["--draft-config", published / f"eagle3/{head}.json"] if head else []
    result = CliRunner().invoke(main, list(map(str, line)), catch_exceptions=False)
    assert result.stdout.count(f"fits in {memory} a GPU") == 2, result.output
    assert "all that the KV pool holds" not in result.stdout


@pytest.mark.parametrize(("name", "billions"), [(R1, 11.6), (V31, 11.6), (FLASH, 6.6)])
def test_its_mtp_layer_builds(published, name, billions):
    shard = Shard(Topology(tensor=8, expert=8))
    plain, drafting = (
        ModelConfig.read(drafts, published / name)
        for drafts in (NO_DRAFTS, Speculation(method="mtp"))
    )
    added = (
        drafting.count_weights(Shard(), "bfloat16")[0] - plain.count_weights(Shard(), "bfloat16")[0]
    )
    assert round(added / 1e9, 1) == billions
    assert build_on_meta(drafting, shard)[0] == drafting.count_weights(shard, "bfloat16").parameters


# Each head's target. None is Llama 3 8B.
HEADS = {
    "kimi_k25_eagle3": K26,
    "kimi_k25_eagle3_mla": K26,
    "llama4-scout-17B-16E-eagle3": SCOUT,
    "llama3-8b-original-eagle3": None,
}


@pytest.mark.parametrize("head", HEADS)
def test_an_eagle3_head_builds_on_its_target_and_is_refused_on_another(published, tmp_path, head):
    (tmp_path / "config.json").write_text(json.dumps(llama(4096, 14336, layers=32, heads=32)))
    target = published / HEADS[head] if HEADS[head] else tmp_path
    drafts, config = Speculation(method="eagle3", model=head), published / f"eagle3/{head}.json"
    model_config, shard = (
        ModelConfig.read(drafts, target, config),
        Shard(Topology(tensor=8, expert=8)),
    )
    assert model_config.caches[-1].layer == model_config.target.layers
    assert (
        build_on_meta(model_config, shard)[0]
        == model_config.count_weights(shard, "bfloat16").parameters
    )
    with pytest.raises(ConfigError, match=r"engine.speculation.model: .*(hidden|vocab)_size"):
        ModelConfig.read(drafts, published / R1, config)
