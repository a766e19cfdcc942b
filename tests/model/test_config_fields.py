"""Each field of a config is honoured, refused or pointed out, and none is demanded in vain."""

import json

import pytest
import transformers

from disagg_api.errors import ConfigError
from disagg_api.spec.speculation import Speculation
from disagg_worker.checkpoint.config import Config
from disagg_worker.loader.load_model import identify
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.sizing import ANY_MEMORY_BYTES, estimate
from disagg_worker.models.registry import describe
from tests.model.harness import runner_for, settings_for
from tests.support.families import FAMILIES, tiny_config

CLASSES = {
    "LlamaForCausalLM": "LlamaConfig",
    "MistralForCausalLM": "MistralConfig",
    "MixtralForCausalLM": "MixtralConfig",
    "Qwen2ForCausalLM": "Qwen2Config",
    "Qwen3ForCausalLM": "Qwen3Config",
    "Qwen3MoeForCausalLM": "Qwen3MoeConfig",
    "Qwen3NextForCausalLM": "Qwen3NextConfig",
    "Qwen3_5ForCausalLM": "Qwen3_5TextConfig",
    "Qwen3_5MoeForCausalLM": "Qwen3_5MoeTextConfig",
    "DeepseekV3ForCausalLM": "DeepseekV3Config",
    "DeepseekV32ForCausalLM": "DeepseekV32Config",
    "GlmMoeDsaForCausalLM": "GlmMoeDsaConfig",
    "Glm4MoeForCausalLM": "Glm4MoeConfig",
    "MiniMaxM2ForCausalLM": "MiniMaxM2Config",
    "GptOssForCausalLM": "GptOssConfig",
    "Llama4ForCausalLM": "Llama4TextConfig",
    "DeepseekV4ForCausalLM": "DeepseekV4Config",
}


def sized(folder, family="llama", **changes):
    (folder / "config.json").write_text(json.dumps(tiny_config(family, vocab_size=512, **changes)))
    model_config = ModelConfig.read(Speculation(), folder)
    return estimate(settings_for(folder), model_config, ANY_MEMORY_BYTES)


@pytest.mark.parametrize("architecture", CLASSES)
def test_an_empty_config_means_what_it_does_to_transformers(tmp_path, architecture):
    given = {"architectures": [architecture], "num_nextn_predict_layers": 0}
    theirs = getattr(transformers, CLASSES[architecture])().to_dict()
    if "Glm4" in architecture:
        given["head_dim"] = 128  # Its default heads would rotate 21 features.
    if "V4" in architecture:
        given["compress_ratios"] = [0, 4, 128] * 15
        # transformers' own form of these is not the published one.
        del theirs["rope_parameters"], theirs["partial_rotary_factor"]
    assert describe(Config(tmp_path, given)) == describe(Config(tmp_path, theirs | given))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_usual_config_has_no_notes(tmp_path, family):
    assert sized(tmp_path, family).notes == ()


@pytest.mark.parametrize("family", ["qwen2", "llama4_scout"])
@pytest.mark.parametrize(
    ("field", "value", "idle"),
    [("attn_logit_softcapping", 50.0, None), ("is_causal", False, True), ("logit_scale", 0.5, 1.0)],
)
def test_a_field_that_changes_the_result_elsewhere_is_refused(tmp_path, family, field, value, idle):
    with pytest.raises(ConfigError, match=f"{field} is {value}; it changes the result"):
        sized(tmp_path, family, **{field: value})
    assert sized(tmp_path, family, **{field: idle}).notes == ()


@pytest.mark.parametrize("family", ["minimax_m2", "gpt_oss"])
def test_a_family_whose_published_configs_name_no_dtype_is_bfloat16(tmp_path, family):
    assert sized(tmp_path, family, dtype=None).dtype == "bfloat16"
    assert sized(tmp_path, family, dtype="float32").dtype == "float32"


def test_fields_that_later_and_quantized_checkpoints_repeat_get_no_note(tmp_path):
    rope = {"rope_type": "default", "partial_rotary_factor": 0.25}
    later = {"rope_parameters": rope, "partial_rotary_factor": 0.25, "output_gate_type": "swish"}
    assert sized(tmp_path, "qwen3_5", **later).notes == ()
    assert sized(tmp_path, "glm_moe_dsa", num_experts=8).notes == ()


def test_another_gate_after_the_delta_rule_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"output_gate_type is 'sigmoid'; .* swish, silu"):
        sized(tmp_path, "qwen3_5", output_gate_type="sigmoid")


def test_an_unknown_field_is_pointed_out(tmp_path):
    scaling = {"rope_type": "linear", "factor": 2.0, "twist": 1}
    (note,) = sized(tmp_path, mystery=3, rope_scaling=scaling).notes
    assert note.endswith("have no effect: 'mystery', 'rope_scaling.twist'")


def test_dual_chunk_attention_limits_the_context_to_where_it_changes_nothing(tmp_path):
    seqs = {"chunk_size": 1024, "local_size": 64, "original_max_position_embeddings": 1024}
    sizing = sized(tmp_path, "qwen2", dual_chunk_attention_config=seqs)
    assert sizing.max_seq_len == 1024
    assert "limited to the 1024 tokens" in sizing.notes[0]


def test_the_digests_are_those_of_earlier_releases(tmp_path, folder):
    """A new fingerprint splits a fleet as it upgrades. New weights digests stop the upgrade."""
    assert identify(sized(tmp_path, "llama4_scout"), [1])[1:] == (
        "05e64db1fb670fbf26dce1751039755f",
        "40ae80487a95907c612c946e151e30b4",
    )
    assert runner_for(folder).model.identity[1:] == (
        "4880e35f5f07ea243c03548bc13967ef",
        "1bc98736d1a6f58abf746eab4ef01736",
    )
