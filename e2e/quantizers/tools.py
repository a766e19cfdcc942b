"""Quantizes small models with other people's tools. It runs among their libraries, not ours.

    python tools.py TOOL PLAIN_MODELS OUT

Each recipe leaves a checkpoint in OUT. Beside it are the logits that the tool's own reading of that
checkpoint gives in float32, with exact activations.
"""

import random
import sys
from pathlib import Path

import numpy as np
import torch

TOKENS = random.Random(0).choices(range(256), k=60)
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
_INT8 = {"type": "int", "num_bits": 8}
_STATIC = _INT8 | {"strategy": "tensor"}
_CHANNEL = _INT8 | {"strategy": "channel"}
_DYNAMIC = _INT8 | {"strategy": "token", "dynamic": True}
_ASYMMETRIC = {"symmetric": False}
# By tool and name: the model's family, and the tool's options.
RECIPES = {
    "llmcompressor": {
        "w8a8": ("llama", {"scheme": "W8A8"}),
        "w8a8-static": ("llama", {"weights": _STATIC, "input_activations": _STATIC | _ASYMMETRIC}),
        "w8a16": ("llama", {"scheme": "W8A16"}),
        "w8a16-channel": ("llama", {"weights": _CHANNEL | _ASYMMETRIC}),
        "w8a16-groups": ("llama", {"weights": _INT4 | _INT8}),
        "w4a16-asymmetric": ("llama", {"scheme": "W4A16_ASYM"}),
        "w4a16-actorder": ("llama", {"weights": _INT4 | {"actorder": "weight"}}),
        "experts-w8a8": ("qwen3_moe", {"weights": _CHANNEL, "input_activations": _DYNAMIC}),
        "experts-asymmetric": ("qwen3_moe", {"weights": _INT4 | _ASYMMETRIC}),
    },
    "older_llmcompressor": {
        "actorder": ("llama", {"weights": _INT4 | {"actorder": "group"}}),
        "experts-actorder": ("qwen3_moe", {"weights": _INT4 | {"actorder": "group"}}),
    },
    "gptqmodel": {
        "int4": ("llama", {"bits": 4, "group_size": 128}),
        "whole-rows": ("llama", {"group_size": -1, "sym": False, "act_group_aware": False}),
        "v2-desc-act": ("llama", {"sym": False, "desc_act": True, "format": "gptq_v2"}),
        "int8-desc-act": ("llama", {"bits": 8, "group_size": 32, "sym": False, "desc_act": True}),
        "dynamic": ("llama", {"dynamic": {"-:.*k_proj": {}, "+:.*mlp": {"bits": 8}}}),
        "experts-desc-act": ("qwen3_moe", {"bits": 4, "group_size": 64, "desc_act": True}),
    },
    "autoawq": {"gemm": ("llama", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"})},
}


def samples():
    rng = random.Random(1)
    rows = [rng.choices(range(256), k=128) for _ in range(8)]
    return [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]


def _oneshot(plain, options, dtype):
    import pyarrow
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from transformers import AutoModelForCausalLM

    skipped = {"ignore": ["lm_head", "re:.*mlp.gate$"]}
    if "scheme" in options:
        recipe, data = QuantizationModifier(targets="Linear", **options, **skipped), {}
    else:
        groups = {"group_0": {"targets": ["Linear"], **options}}
        order = options["weights"].get("actorder")
        recipe = GPTQModifier(config_groups=groups, actorder=order, **skipped)
        # Without a fingerprint the table is pickled, which fails with the newest pyarrow.
        dataset = Dataset(pyarrow.Table.from_pylist(samples()), fingerprint="samples")
        data = {"dataset": dataset, "num_calibration_samples": len(dataset)}
    model = AutoModelForCausalLM.from_pretrained(plain, dtype=dtype)
    return oneshot(model=model, recipe=recipe, **data)


def llmcompressor(plain, out, options):
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    if "qwen3_moe" in plain.name:
        return older_llmcompressor(plain, out, options)
    _oneshot(plain, options, "bfloat16").save_pretrained(out, save_compressed=True)
    widened = CompressedTensorsConfig(run_compressed=False)
    return _logits(
        AutoModelForCausalLM.from_pretrained(out, dtype="float32", quantization_config=widened)
    )


def older_llmcompressor(plain, out, options):
    """For what transformers cannot load again, the logits are those of the model as it is saved."""
    model = _oneshot(plain, options, "float32")
    logits = _logits(model)
    model.save_pretrained(out, save_compressed=True)
    return logits


def gptqmodel(plain, out, options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(**options, device="cpu", offload_to_disk=False)
    # In bfloat16 it would round the scales as it loads them.
    model = GPTQModel.load(str(plain), config, dtype=torch.float16)
    model.quantize(samples())
    model.save(str(out))
    model = GPTQModel.load(str(out), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
    return _logits(_widened(model.model, lambda module: module.dequantize_weight()))


def autoawq(plain, out, options):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(str(plain), device_map="cpu")
    rows = [sample["input_ids"] for sample in samples()]
    model.quantize(None, options, calib_data=rows, max_calib_seq_len=128)
    model.save_quantized(str(out))
    plain_again = _widened(
        model.model, lambda m: dequantize_gemm(m.qweight, m.qzeros, m.scales, 4, m.group_size)
    )
    return _logits(plain_again)


def _widened(model, dequantize):
    """Puts a plain layer in the place of each quantized one. `dequantize` gives [in, out]."""
    for name, module in list(model.named_modules()):
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            weight = dequantize(module)
            layer = torch.nn.Linear(*weight.shape, bias=False)
            layer.weight.data = weight.T
            model.set_submodule(name, layer)
    return model.float()


def _logits(model):
    for module in model.modules():
        module.quantization_enabled = False  # compressed-tensors would round the activations.
    with torch.no_grad():
        return model.eval()(torch.tensor([TOKENS])).logits[0].numpy()


def main(tool, plain_models, out):
    for name, (family, options) in RECIPES[tool].items():
        logits = globals()[tool](Path(plain_models, family), Path(out, name), options)
        np.save(Path(out, f"{name}.npy"), logits)


if __name__ == "__main__":
    main(*sys.argv[1:])
