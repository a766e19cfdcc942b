"""The families that a worker can run, by the class name in config.json's `architectures`."""

from collections.abc import Callable

from disagg_worker.checkpoint.config import Config
from disagg_worker.models import (
    deepseek_v3,
    deepseek_v4,
    llama,
    llama4,
    mistral,
    qwen2,
    qwen3,
    qwen3_moe,
)
from disagg_worker.models.architecture import Architecture

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "DeepseekV3ForCausalLM": deepseek_v3.describe,
    "DeepseekV4ForCausalLM": deepseek_v4.describe,
    "KimiK25ForConditionalGeneration": deepseek_v3.describe,
    # As transformers saves it.
    "Kimi_K25ForConditionalGeneration": deepseek_v3.describe,
    "Llama4ForCausalLM": llama4.describe,
    "Llama4ForConditionalGeneration": llama4.describe,
    "LlamaForCausalLM": llama.describe,
    "MistralForCausalLM": mistral.describe,
    "Qwen2ForCausalLM": qwen2.describe,
    "Qwen3ForCausalLM": qwen3.describe,
    "Qwen3MoeForCausalLM": qwen3_moe.describe,
}


def describe(config: Config) -> Architecture:
    for name, family in FAMILIES.items():
        if config.get("architectures") == [name]:
            return family(config)
    raise config.error("architectures", f"use a model with one of: {', '.join(FAMILIES)}")
