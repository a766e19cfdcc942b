"""The families that a worker can run, by the class name in config.json's `architectures`."""

from collections.abc import Callable

from disagg_worker.checkpoint.config import Config
from disagg_worker.models import llama, mistral, qwen2, qwen3
from disagg_worker.models.architecture import Architecture

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "LlamaForCausalLM": llama.describe,
    "MistralForCausalLM": mistral.describe,
    "Qwen2ForCausalLM": qwen2.describe,
    "Qwen3ForCausalLM": qwen3.describe,
}


def describe(config: Config) -> Architecture:
    for name, family in FAMILIES.items():
        if config.get("architectures") == [name]:
            return family(config)
    raise config.error("architectures", f"use a model with one of: {', '.join(FAMILIES)}")
