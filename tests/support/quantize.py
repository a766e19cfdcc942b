"""Rewrites a plain checkpoint in each quantized format, and widens one back to a plain twin.

It shares nothing with the worker, not even torch: each number format is spelled out from its bits.
"""

import json
import re
import shutil
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from tests.support.integer_formats import INTEGERS, Integers
from tests.support.safetensors_files import Stored, read_tensors, write_tensors

# What NVIDIA's checkpoints of these models leave in bfloat16, beside the head and any MTP layer.
DEEPSEEK_SKIPS = ("*.self_attn.q_*", "*.self_attn.kv_*")
KIMI_SKIPS = ("*.layers.0.*", "*.self_attn*", "*.shared_experts*")

_NEVER = re.compile(r"(^|\.)(embed\w*|\w*head|gate|router|eh_proj|compressor\..*|weights_proj)$")
_FUSED = ("experts.gate_up_proj", "experts.down_proj")


def _minifloats(exponent_bits, mantissa_bits):
    """The value of every code. The top bit is the sign."""
    codes = np.arange(2 ** (exponent_bits + mantissa_bits))
    exponent, fraction = codes >> mantissa_bits, codes % 2**mantissa_bits / 2**mantissa_bits
    bias = 2 ** (exponent_bits - 1) - 1
    values = ((exponent > 0) + fraction) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([values, -values])


E2M1, E4M3 = _minifloats(2, 1), _minifloats(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan


def as_floats(stored):
    dtype, data = stored
    if dtype == "BF16":
        data = (data.astype(np.uint32) << 16).view(np.float32)
    elif dtype == "F8_E4M3":
        data = E4M3[data]
    elif dtype in ("F8_E8M0", "U8"):
        data = 2.0 ** (data.astype(int) - 127)
    return data.astype(np.float64)


# ---- Writing. Each encoder turns an [out, in] matrix into its tensors, by their last names. ----


def _nearest(values, table):
    magnitudes = table[: len(table) // 2]
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    codes = np.searchsorted((magnitudes[1:] + magnitudes[:-1]) / 2, np.abs(values))
    return (codes + (values < 0) * (len(table) // 2)).astype(np.uint8)


def _largest(weight, block):
    starts = [np.arange(0, size, step) for size, step in zip(weight.shape, block, strict=True)]
    by_rows = np.maximum.reduceat(np.abs(weight), starts[0], axis=0)
    return np.maximum.reduceat(by_rows, starts[1], axis=1).clip(1e-12)


def _spread(scales, block, shape):
    return np.kron(scales, np.ones(block))[: shape[0], : shape[1]]


def _codes(weight, scales, block, table):
    codes = _nearest(weight / _spread(as_floats(scales), block, weight.shape), table)
    if table is E4M3:
        return Stored("F8_E4M3", codes)
    return Stored("U8", codes[:, 0::2] | codes[:, 1::2] << 4)


def _f32(values):
    return Stored("F32", np.array(values, np.float32))


def _bf16(values):
    return Stored("BF16", (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16))


def _e8m0(values):
    return Stored("F8_E8M0", (np.ceil(np.log2(values)) + 127).astype(np.uint8))


def _nvfp4(weight, block):
    overall = np.abs(weight).max() / (6 * 448)
    wanted = (_largest(weight, (1, 16)) / (6 * overall)).clip(2**-9, 448)
    scales = Stored("F8_E4M3", _nearest(wanted, E4M3))
    codes = _codes(weight / overall, scales, (1, 16), E2M1)
    return {
        "weight": codes,
        "weight_scale": scales,
        "weight_scale_2": _f32(overall),
        "input_scale": _f32(0.01),
    }


def _compressed_nvfp4(weight, block):
    tensors = _nvfp4(weight, block)
    return {
        "weight_packed": tensors["weight"],
        "weight_scale": tensors["weight_scale"],
        "weight_global_scale": _f32([1 / tensors["weight_scale_2"].data]),
        "input_global_scale": _f32([100]),
    }


def _mxfp4(weight, block):
    scales = _e8m0(_largest(weight, (1, 32)) / 6)
    return {"weight": Stored("I8", _codes(weight, scales, (1, 32), E2M1).data), "scale": scales}


def _compressed_mxfp4(weight, block):
    codes, scales = (Stored("U8", each.data) for each in _mxfp4(weight, block).values())
    return {"weight_packed": codes, "weight_scale": scales}


def _int4(weight, block):
    scales = _bf16(_largest(weight, (1, 32)) / 7.5)
    values = np.rint(weight / _spread(as_floats(scales), (1, 32), weight.shape)).clip(-8, 7)
    words = (values + 8).astype(np.int64).reshape(len(weight), -1, 8) @ 16 ** np.arange(8)
    return {
        "weight_packed": Stored("I32", words.astype(np.uint32).view(np.int32)),
        "weight_scale": scales,
        "weight_shape": Stored("I32", np.array(weight.shape, np.int32)),
    }


def _fp8(weight, block, name, store):
    scales = store(_largest(weight, block) / 448)
    return {"weight": _codes(weight, scales, block, E4M3), name: scales}


def _tensor_fp8(weight, block):
    tensors = _fp8(weight, weight.shape, "weight_scale", _f32)
    scalar = _f32(tensors["weight_scale"].data.item())
    return tensors | {"weight_scale": scalar, "input_scale": _f32(0.01)}


def _channel_fp8(weight, block):
    return _fp8(weight, (1, weight.shape[1]), "weight_scale", _bf16)


def _block_fp8(weight, block):
    return _fp8(weight, block, "weight_scale_inv", _f32)


def _compressed_block_fp8(weight, block):
    return _fp8(weight, block, "weight_scale", _bf16)


def _e8m0_fp8(weight, block):
    return _fp8(weight, block, "scale", _e8m0)


# The encoder of routed experts, that of other modules, and the multiple of columns they need.
_ENCODERS = {
    "nvfp4": (_nvfp4, _nvfp4, 16),
    "nvfp4-both-configs": (_nvfp4, _nvfp4, 16),
    "compressed-nvfp4": (_compressed_nvfp4, _compressed_nvfp4, 16),
    "compressed-mxfp4": (_compressed_mxfp4, _compressed_mxfp4, 32),
    "int4": (_int4, _int4, 32),
    "fp8-tensor": (_tensor_fp8, _tensor_fp8, 1),
    "fp8-channel": (_channel_fp8, _channel_fp8, 1),
    "fp8-block": (_block_fp8, _block_fp8, 1),
    "compressed-fp8-block": (_compressed_block_fp8, _compressed_block_fp8, 1),
    "v4": (_mxfp4, _e8m0_fp8, 1),
    "v4-nvfp4": (_nvfp4, _e8m0_fp8, 1),
    **{kind: (each, each, 16) for kind, each in INTEGERS.items()},
}
FORMATS = tuple(_ENCODERS)


def quantize(plain, folder, kind, *, skip=(), block=(128, 128), kv_scales=None):
    """Writes the checkpoint in `plain` to `folder` as one of FORMATS, and gives that folder.

    `skip` has shell patterns of modules that stay plain, and `kv_scales` is (key, value)."""
    config, tensors = _copy_all_but_weights(plain, folder), {}
    for_experts, for_others, multiple = _ENCODERS[kind]
    skip = ["*lm_head", *skip]
    if for_others is _nvfp4:
        skip.append(f"*.layers.{config.get('text_config', config).get('num_hidden_layers')}.*")
    for name, stored in read_tensors(plain).items():
        module, fused = name.removesuffix(".weight"), name.endswith(_FUSED)
        if kv_scales and module.endswith(".o_proj"):
            for part, scale in zip("kv", kv_scales, strict=True):
                tensors[f"{module.removesuffix('o_proj')}{part}_proj.{part}_scale"] = _f32(scale)
        linear = fused or (name != module and stored.data.ndim == 2 and not _NEVER.search(module))
        if linear and stored.data.shape[1] % multiple:
            skip.append(module)
        if not linear or any(fnmatchcase(module, pattern) for pattern in skip):
            tensors[name] = stored
            continue
        encode = for_experts if ".experts." in name else for_others
        tensors |= (_fused if fused else _single)(module, as_floats(stored), encode, block)
    write_tensors(folder, tensors)
    declare(folder, kind, skip=skip, block=block, fp8_cache=bool(kv_scales))
    return folder


def as_gpt_oss(plain, folder):
    """Writes only the experts in MXFP4, as [expert, out, group, byte], which OpenAI publishes."""
    config, tensors = _copy_all_but_weights(plain, folder), read_tensors(plain)
    for name in [name for name in tensors if name.endswith(_FUSED)]:
        weights = as_floats(tensors.pop(name)).swapaxes(1, 2)
        codes, scales = (each.data for each in _mxfp4(np.concatenate(weights), None).values())
        groups = (*weights.shape[:2], -1)
        tensors[f"{name}_blocks"] = Stored("U8", codes.reshape(*groups, 16))
        tensors[f"{name}_scales"] = Stored("U8", scales.reshape(groups))
    write_tensors(folder, tensors)
    plain_modules = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": plain_modules}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    return folder


def _single(module, weight, encode, block):
    parts = (
        encode.tensors(module, weight) if isinstance(encode, Integers) else encode(weight, block)
    )
    return {f"{module}.{part}": stored for part, stored in parts.items()}


def _fused(name, weights, encode, block):
    """ModelOpt keeps Llama 4's [expert, in, out] tensors whole. Other tools take them apart."""
    count, _, rows = weights.shape
    tensors = {}
    if encode in (_nvfp4, _tensor_fp8):
        for part, (dtype, data) in encode(np.concatenate(weights.swapaxes(1, 2)), block).items():
            laid_out = data.reshape(count, rows, -1).swapaxes(1, 2) if data.ndim else data
            tensors[name if part == "weight" else f"{name}_{part}"] = Stored(dtype, laid_out)
        return tensors
    experts, _, last = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
    for index, weight in enumerate(weights):
        for part, half in zip(parts, np.split(weight.T, len(parts)), strict=True):
            tensors |= _single(f"{experts}.{index}.{part}", half, encode, block)
    return tensors


def declare(folder, kind, *, skip=(), block=(128, 128), fp8_cache=False):
    """Writes the quantization configs, in the shapes that published checkpoints have."""
    config, skip = json.loads((folder / "config.json").read_text()), list(skip)
    cache = {"dynamic": False, "num_bits": 8, "type": "float"} if fp8_cache else None
    fp4 = {"num_bits": 4, "type": "float", "group_size": 16}
    fp8 = {"num_bits": 8, "type": "float"}

    def flat(method, weights, **fields):
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        shared = {"config_groups": groups, "ignore": skip, "kv_cache_scheme": cache}
        return {"quant_method": method, **shared, **fields}

    def compressed(container, weights):
        return flat("compressed-tensors", weights, format=f"{container}-quantized")

    deepseek = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "weight_block_size": block,
        "modules_to_not_convert": skip,
    }
    experts = {"quant_algo": "NVFP4", "group_size": 16}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"*.experts": experts}}
    inline, beside = {
        "nvfp4": (None, experts),
        "nvfp4-both-configs": (flat("modelopt", fp4, quant_algo="NVFP4"), experts),
        "compressed-nvfp4": (compressed("nvfp4-pack", fp4), None),
        "compressed-mxfp4": (compressed("mxfp4-pack", fp4 | {"group_size": 32}), None),
        "int4": (compressed("pack", {"num_bits": 4, "type": "int", "group_size": 32}), None),
        "fp8-tensor": (None, {"quant_algo": "FP8"}),
        "fp8-channel": (compressed("float", fp8 | {"strategy": "channel"}), None),
        "fp8-block": (deepseek, None),
        "compressed-fp8-block": (
            compressed("float", fp8 | {"strategy": "block", "block_structure": block}),
            None,
        ),
        "v4": (deepseek | {"scale_fmt": "ue8m0"}, None),
        "v4-nvfp4": (deepseek | mixed | {"ignore": skip}, mixed),
        **{name: (each.config(skip), None) for name, each in INTEGERS.items()},
    }[kind]
    if kind.startswith("v4"):
        config["expert_dtype"] = "fp4"
    if inline:
        # Moonshot's own checkpoint has it inside the wrapped model's section.
        section = config.get("text_config", config) if kind == "int4" else config
        section["quantization_config"] = inline
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if beside:
        rest = {"exclude_modules": skip, "kv_cache_quant_algo": "FP8" if fp8_cache else None}
        nested = {"producer": {"name": "modelopt"}, "quantization": beside | rest}
        (folder / "hf_quant_config.json").write_text(json.dumps(nested, indent=2))


def _copy_all_but_weights(source, folder):
    ignored = shutil.ignore_patterns("*.safetensors*", "hf_quant_config.json")
    shutil.copytree(source, folder, ignore=ignored, dirs_exist_ok=True)
    return json.loads((folder / "config.json").read_text())


# ---- Reading back, by the formulas that each format's makers give. ----


def dequantize(parts, block=(128, 128)):
    """A module's [out, in] weight in float64, from its tensors by their last names."""
    dtype, codes = parts.get("weight") or parts["weight_packed"]
    names = ("weight_scale", "weight_scale_inv", "scale")
    scales = as_floats(next(parts[name] for name in names if name in parts))
    if dtype == "I32":
        nibbles = (codes.astype(np.int64)[..., None] >> 4 * np.arange(8)) & 15
        values = nibbles.reshape(len(codes), -1) - 8
    elif dtype == "F8_E4M3":
        values = E4M3[codes]
    else:
        values = np.empty((len(codes), 2 * codes.shape[1]))
        values[:, 0::2], values[:, 1::2] = E2M1[codes % 16], E2M1[codes // 16]
    if dtype != "F8_E4M3":
        scales = np.repeat(scales, values.shape[1] // scales.shape[1], axis=1)
    elif scales.shape not in ((), (len(values), 1)):
        scales = _spread(scales, block, values.shape)
    if "weight_global_scale" in parts:
        scales = scales / parts["weight_global_scale"].data
    if "weight_scale_2" in parts:
        scales = scales * parts["weight_scale_2"].data
    return values * scales


def dequantized_tensors(folder, block=(128, 128), kind=None):
    """Every tensor that a plain checkpoint would have. Widened ones are float32.

    The tensors of INTEGERS do not tell their `kind`."""
    widen = INTEGERS[kind].dequantize if kind in INTEGERS else partial(dequantize, block=block)
    tensors, plain = read_tensors(folder), {}
    coded = ("U8", "I8", "F8_E4M3")
    for name in sorted(tensors, key=len):
        if name not in tensors:
            continue
        module, _, last = name.rpartition(".")
        if name.endswith(_FUSED) and tensors[name].dtype in coded:
            parts = {"weight": tensors.pop(name), **_take(tensors, f"{name}_")}
            planes = (_plane(parts, index) for index in range(len(parts["weight"].data)))
            plain[name] = _f32([dequantize(plane).T for plane in planes])
        elif last in ("weight_packed", "qweight") or (
            last == "weight" and tensors[name].dtype in coded
        ):
            parts = _take(tensors, f"{module}.")
            plain[f"{module}.weight"] = _f32(widen(parts))
            if "bias" in parts:
                plain[f"{module}.bias"] = parts["bias"]
    unscaled = {name: each for name, each in tensors.items() if not re.search("[kv]_scale$", name)}
    return unscaled | plain


def _take(tensors, prefix):
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}


def _plane(parts, index):
    return {
        part: Stored(dtype, data[index].T if data.ndim else data)
        for part, (dtype, data) in parts.items()
    }


def plain_twin(quantized, folder, *, block=(128, 128), kind=None):
    """Writes the checkpoint that has exactly the quantized one's weights, for transformers."""
    config = _copy_all_but_weights(quantized, folder)
    for section in (config, config.get("text_config", {})):
        section.pop("quantization_config", None)
        section.pop("expert_dtype", None)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tensors = dequantized_tensors(quantized, block, kind)
    suffix = "feed_forward.experts.0.down_proj.weight"
    for name in [name for name in tensors if name.endswith(suffix)]:
        _fuse_experts(tensors, name.removesuffix("0.down_proj.weight"))
    write_tensors(folder, tensors)
    return folder


def _fuse_experts(tensors, prefix):
    """transformers reads Llama 4's plain experts only as two tensors."""
    parts = _take(tensors, prefix)

    def stacked(part):
        experts = range(len(parts) // 3)
        return np.stack([as_floats(parts[f"{i}.{part}_proj.weight"]).T for i in experts])

    tensors[f"{prefix}gate_up_proj"] = _f32(np.concatenate([stacked("gate"), stacked("up")], 2))
    tensors[f"{prefix}down_proj"] = _f32(stacked("down"))
