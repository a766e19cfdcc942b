"""The precisions that are measured, and the checkpoints that are made for them. All are cached."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, MixtralConfig, MixtralForCausalLM

from tests.support.quantize import as_floats, quantize
from tests.support.safetensors_files import Stored, read_tensors, write_tensors

CACHE = Path(__file__).parents[2] / ".cache" / "checkpoints"
EXPERTS, ACTIVE_EXPERTS = 8, 2


@dataclass(frozen=True)
class Precision:
    name: str
    # Ours is a checkpoint in one of the tests' formats, or a plain one with `model.quantization`.
    stored: str | None = None
    quantization: str = "none"
    multiplies_bytes: bool = True
    # For each of the head's weights.
    table_bytes: int = 2
    # The peers' names for it, if they have it.
    gguf: str | None = None
    openvino: str | None = None

    def checkpoint(self, plain: Path) -> Path:
        if self.stored is None:
            return plain
        return cached(plain, f"{self.stored}-{self.table_bytes}", partial(self._write, plain))

    def _write(self, plain: Path, folder: Path) -> None:
        quantize(plain, folder, self.stored)
        if self.table_bytes == 1:
            _round_head(folder)


BFLOAT16 = Precision("bfloat16", multiplies_bytes=False, gguf="bf16", openvino="fp16")
INT8 = Precision("int8", quantization="int8", table_bytes=1, gguf="q8_0", openvino="int8")
INT4 = Precision(
    "INT4", "int4", table_bytes=1, gguf="q4_0", openvino="int4 --sym --group-size 32 --ratio 1"
)
PRECISIONS = (
    BFLOAT16,
    INT8,
    INT4,
    Precision("MXFP4", "compressed-mxfp4"),
    Precision("NVFP4", "compressed-nvfp4"),
    Precision("FP8", "fp8-channel", multiplies_bytes=False),
    Precision("block FP8", "fp8-block", multiplies_bytes=False),
)


def cached(source: Path, name: str, write: Callable[[Path], object]) -> Path:
    """A file or folder that `write` makes from `source`, once."""
    path = CACHE / f"{hashlib.sha256(bytes(source.resolve())).hexdigest()[:16]}-{name}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        write(unfinished := path.with_name(f"partial-{path.name}"))
        unfinished.replace(path)
    return path


def _round_head(folder: Path) -> None:
    """To int8, apart from the embedding. The peers' 4-bit models have 6 or 8 bits there."""
    config, tensors = json.loads((folder / "config.json").read_text()), read_tensors(folder)
    head = as_floats(tensors.get("lm_head.weight") or tensors["model.embed_tokens.weight"])
    scales = np.abs(head).max(1, keepdims=True).astype(np.float32) / 127
    tensors["lm_head.weight"] = Stored("I8", np.rint(head / scales).astype(np.int8).view(np.uint8))
    tensors["lm_head.weight_scale"] = Stored("F32", scales)
    write_tensors(folder, tensors)
    declared, weights = config["quantization_config"], {"num_bits": 8, "type": "int"}
    declared["config_groups"]["head"] = {"targets": ["lm_head"], "weights": weights}
    declared["ignore"].remove("*lm_head")
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))


def small_moe(dense: Path) -> Path:
    return cached(dense, "moe", partial(_write_moe, dense))


def _write_moe(source: Path, folder: Path) -> None:
    """A Mixtral whose experts are all the dense model's MLP, so it writes that model's text."""
    torch.manual_seed(0)
    dense = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    shared = set(MixtralConfig().to_dict()) - {"model_type", "architectures"}
    fields = {name: value for name, value in dense.config.to_dict().items() if name in shared}
    config = MixtralConfig(**fields, num_local_experts=EXPERTS, num_experts_per_tok=ACTIVE_EXPERTS)
    moe = MixtralForCausalLM(config).to(torch.bfloat16).requires_grad_(False)
    moe.load_state_dict(dense.state_dict(), strict=False)
    for own, given in zip(moe.model.layers, dense.model.layers, strict=True):
        mlp = given.mlp.requires_grad_(False)
        own.mlp.experts.gate_up_proj.copy_(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
        own.mlp.experts.down_proj.copy_(mlp.down_proj.weight)
    ignored = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(source, folder, ignore=ignored, dirs_exist_ok=True)
    moe.save_pretrained(folder)
