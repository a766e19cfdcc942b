"""Writes and reads AWQ, GPTQ and compressed-tensors' integers, for `quantize.py`."""

import zlib
from dataclasses import dataclass

import numpy as np

from tests.support.safetensors_files import Stored

# The output that each four bits of an AWQ word belong to, from the lowest.
_AWQ_OUTPUTS = np.array([0, 2, 4, 6, 1, 3, 5, 7])


@dataclass(frozen=True)
class Integers:
    # awq, gptq, gptq_v2, pack-quantized or int-quantized.
    layout: str
    bits: int
    # -1 for a whole row.
    group: int
    symmetric: bool = True
    reordered: bool = False

    def config(self, skip):
        """`skip` has shell patterns."""
        shared = {"bits": self.bits, "group_size": self.group}
        if self.layout == "awq":
            skipped = {"modules_to_not_convert": [pattern.strip("*") for pattern in skip]}
            return {"quant_method": "awq", "version": "GEMM", "zero_point": True} | shared | skipped
        if self.layout.startswith("gptq"):
            dynamic = {"-:" + each.replace(".", r"\.").replace("*", ".*"): {} for each in skip}
            flags = {"sym": self.symmetric, "desc_act": self.reordered, "dynamic": dynamic}
            return {"quant_method": "gptq", "checkpoint_format": self.layout} | shared | flags
        weights = {
            "type": "int",
            "num_bits": self.bits,
            "strategy": "group" if self.group > 0 else "channel",
            "group_size": self.group if self.group > 0 else None,
            "symmetric": self.symmetric,
            "actorder": "group" if self.reordered else None,
        }
        group = {"targets": ["Linear"], "weights": weights}
        if self.layout == "int-quantized":
            inputs = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}
            group["input_activations"] = inputs
        fields = {"format": self.layout, "config_groups": {"group_0": group}, "ignore": skip}
        return {"quant_method": "compressed-tensors"} | fields

    def tensors(self, module, weight):
        """Rounds an [out, in] matrix. Modules that have one input get one order, as in GPTQ."""
        width, top = weight.shape[1], 2**self.bits - 1
        groups = np.arange(width) // (self.group if self.group > 0 else width)
        if self.reordered:
            seed = zlib.crc32(module.rpartition(".")[0].encode())
            groups = np.random.default_rng(seed).permutation(groups)
        parts = [weight[:, groups == group] for group in range(groups.max() + 1)]
        low = np.stack([part.min(1) for part in parts], 1).clip(max=0)
        high = np.stack([part.max(1) for part in parts], 1).clip(min=1e-3)
        span = 2 * np.maximum(-low, high) if self.symmetric else high - low
        scales = (span / top).astype(np.float16)
        zeros = np.full(low.shape, (top + 1) // 2) if self.symmetric else np.rint(-low / scales)
        zeros = zeros.clip(0, top)
        codes = (np.rint(weight / scales[:, groups]) + zeros[:, groups]).clip(0, top)
        return self.stored(codes, scales, zeros, groups)

    def stored(self, codes, scales, zeros, groups):
        """From unsigned codes [out, in], scales and zero points [out, group], and groups [in]."""
        ids = Stored("I32", groups.astype(np.int32))
        if self.layout == "awq":
            return {
                "qweight": _words(_interleaved(codes.T), 4),
                "qzeros": _words(_interleaved(zeros.T), 4),
                "scales": Stored("F16", scales.T),
            }
        if self.layout.startswith("gptq"):
            return {
                "qweight": _turned(_words(codes, self.bits)),
                "qzeros": _words(zeros.T - (self.layout == "gptq"), self.bits),
                "scales": Stored("F16", scales.T),
                "g_idx": ids,
            }
        if self.layout == "int-quantized":
            tensors, zero_points = {"weight": _signed(codes)}, _signed(zeros)
        else:
            shape = Stored("I64", np.int64(codes.shape))
            tensors = {"weight_packed": _words(codes, self.bits), "weight_shape": shape}
            zero_points = _turned(_words(zeros.T, self.bits))
        tensors["weight_scale"] = Stored("F16", scales)
        tensors |= {} if self.symmetric else {"weight_zero_point": zero_points}
        return tensors | ({"weight_g_idx": ids} if self.reordered else {})

    def dequantize(self, parts):
        """A module's [out, in] weight in float64, from its tensors by their last names."""
        parts, middle = {name: each.data for name, each in parts.items()}, 2 ** (self.bits - 1)
        scales = parts["scales"].T if "scales" in parts else parts["weight_scale"]
        zeros = np.full(scales.shape, middle)
        if self.layout == "awq":
            codes, zeros = (_in_turn(_fields(parts[name], 4)).T for name in ("qweight", "qzeros"))
        elif self.layout.startswith("gptq"):
            codes = _fields(parts["qweight"].T, self.bits)
            ones = (2**32 - 1) // (2**self.bits - 1) * (self.layout == "gptq")
            zeros = _fields(parts["qzeros"].astype(np.int64) + ones, self.bits).T
        elif self.layout == "int-quantized":
            codes = parts["weight"].view(np.int8).astype(int) + middle
            if not self.symmetric:
                zeros += parts["weight_zero_point"].view(np.int8)
        else:
            codes = _fields(parts["weight_packed"], self.bits)
            if not self.symmetric:
                zeros = _fields(parts["weight_zero_point"].T, self.bits).T
        neighbours = np.arange(codes.shape[1]) // (self.group if self.group > 0 else codes.shape[1])
        groups = parts.get("g_idx", parts.get("weight_g_idx", neighbours))
        return (codes - zeros[: len(codes), groups]) * scales[:, groups].astype(np.float64)


INTEGERS = {
    "awq": Integers("awq", 4, 32, symmetric=False),
    "gptq": Integers("gptq", 4, 32),
    "gptq-whole-rows": Integers("gptq", 4, -1, symmetric=False),
    "gptq-desc-act": Integers("gptq", 4, 64, reordered=True),
    "gptq-int8": Integers("gptq", 8, 32, symmetric=False),
    "gptq-v2-int8-desc-act": Integers("gptq_v2", 8, 32, symmetric=False, reordered=True),
    "w8a8": Integers("int-quantized", 8, -1),
    "w8a8-asymmetric": Integers("int-quantized", 8, -1, symmetric=False),
    "w8a16": Integers("pack-quantized", 8, -1),
    "w8a16-groups": Integers("pack-quantized", 8, 64),
    "w4a16-channel": Integers("pack-quantized", 4, -1),
    "w4a16-asymmetric": Integers("pack-quantized", 4, 32, symmetric=False),
    "w4a16-actorder": Integers("pack-quantized", 4, 32, symmetric=False, reordered=True),
}


def _words(fields, bits):
    """Packs each row. A field of -1 borrows from the next, as in GPTQModel."""
    count = 32 // bits
    padded = np.pad(fields.astype(np.int64), ((0, 0), (0, -fields.shape[1] % count)))
    words = padded.reshape(len(fields), -1, count) @ 2 ** (bits * np.arange(count))
    return Stored("I32", words.astype(np.uint32).view(np.int32))


def _fields(words, bits):
    fields = words.astype(np.int64)[..., None] >> np.arange(0, 32, bits) & 2**bits - 1
    return fields.reshape(len(words), -1)


def _interleaved(rows):
    return rows.reshape(len(rows), -1, 8)[..., _AWQ_OUTPUTS].reshape(rows.shape)


def _in_turn(rows):
    return rows.reshape(len(rows), -1, 8)[..., np.argsort(_AWQ_OUTPUTS)].reshape(rows.shape)


def _turned(stored):
    return stored._replace(data=stored.data.T)


def _signed(codes):
    return Stored("I8", (codes.astype(int) - 128).astype(np.int8).view(np.uint8))
