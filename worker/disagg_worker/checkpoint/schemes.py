"""Parses one quantization config, from any tool, into rules that give each module a format."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from disagg_worker.checkpoint.config import Config
from disagg_worker.checkpoint.formats import (
    BLOCK_FP8,
    FP8,
    GROUP_STEP,
    INT4,
    INT8,
    MXFP4,
    NVFP4,
    Format,
)
from disagg_worker.checkpoint.gptq_config import auto_round_rules, awq_rules, gptq_rules
from disagg_worker.checkpoint.rules import ALL, Patterns, Rule, formats_of, read_patterns

if TYPE_CHECKING:
    from disagg_worker.ops.quantized import Activations

MIXED = "MIXED_PRECISION"

# A `_marlin` chooses vLLM's kernel, and says nothing of how the tensors are stored.
_INTEGER_METHODS = {
    "awq": awq_rules,
    "awq_marlin": awq_rules,
    "gptq": gptq_rules,
    "gptq_marlin": gptq_rules,
    "auto-round": auto_round_rules,
}
_METHODS = ("modelopt", "modelopt_fp4", "compressed-tensors", "fp8", "mxfp4", *_INTEGER_METHODS)
_MODELOPT = {
    "FP8": FP8.with_activations("fp8_static"),
    "FP8_PER_CHANNEL_PER_TOKEN": FP8.with_activations("fp8_token"),
    "NVFP4": NVFP4.with_activations("nvfp4"),
    "W4A16_NVFP4": NVFP4,
}
_CONTAINERS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "pack-quantized",
    "mixed-precision",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Scheme:
    # The file and the field, for messages.
    source: str
    # ModelOpt's `quant_algo`, if ModelOpt wrote this config.
    algorithm: str | None = None
    rules: tuple[Rule, ...] = ()
    # DeepSeek's own FP8, which still holds for whatever a later tool left alone.
    base_rules: tuple[Rule, ...] = ()
    fp8_cache: bool = False

    @property
    def formats(self) -> tuple[Format, ...]:
        return formats_of(self.rules + self.base_rules)

    @property
    def skipped(self) -> frozenset[str]:
        return frozenset().union(*(rule.skipped.written for rule in self.rules))

    def __str__(self) -> str:
        return f"{self.source} says {' and '.join(map(str, self.formats)) or 'plain weights'}"


def read_scheme(section: Config, model: Config, usual_method: str | None = None) -> Scheme:
    """`section` has its fields at the top, or nested under `quantization`."""
    source = f"{section.path} ({section.prefix[:-1]})" if section.prefix else str(section.path)
    if section.has("quantization"):
        section = section.section("quantization")
    by_modelopt = "quant_algo" in section.values
    method = section.choice("quant_method", _METHODS, "modelopt" if by_modelopt else usual_method)
    scheme = Scheme(source=source, fp8_cache=_has_fp8_cache(section))
    if method == "compressed-tensors":
        return replace(scheme, rules=_compressed_tensors(section))
    if method in _INTEGER_METHODS:
        return replace(scheme, rules=_INTEGER_METHODS[method](section))
    if method == "mxfp4":
        return replace(
            scheme, rules=(_mxfp4_experts(read_patterns(section, "modules_to_not_convert")),)
        )
    if method == "fp8":
        scheme = replace(scheme, base_rules=_deepseek(section, model))
    # With only its KV cache quantized, a checkpoint has a null here.
    if section.has("quant_algo") or not (scheme.base_rules or scheme.fp8_cache):
        algorithm = section.choice("quant_algo", (*_MODELOPT, MIXED))
        scheme = replace(scheme, algorithm=algorithm, rules=_modelopt(section))
    return scheme


def _has_fp8_cache(section: Config) -> bool:
    if section.get("kv_cache_quant_algo", "none") != "none":
        return bool(section.choice("kv_cache_quant_algo", ("FP8",)))
    if not section.has("kv_cache_scheme") or section.get("kv_cache_scheme") == "FP8":
        return section.has("kv_cache_scheme")
    cache = section.section("kv_cache_scheme")
    if (cache.get("type"), cache.get("num_bits")) != ("float", 8):
        raise section.error("kv_cache_scheme", "use a checkpoint made for an FP8 or a plain cache")
    return True


def _modelopt(section: Config) -> tuple[Rule, ...]:
    skipped = read_patterns(section, "exclude_modules", "ignore")
    if section.get("quant_algo") != MIXED:
        return (Rule(_modelopt_format(section), skipped=skipped),)
    layers = section.section("quantized_layers")
    if not layers.values:
        raise section.error("quantized_layers", f"{MIXED} needs it to name each module's format")
    modules: dict[tuple[Format, Activations | None], list[str]] = {}
    for module in layers.values:
        found = _modelopt_format(layers.section(module))
        modules.setdefault((found, found.activations), []).append(module)
    return tuple(Rule(found, Patterns(names), skipped) for (found, _), names in modules.items())


def _modelopt_format(section: Config) -> Format:
    found = _MODELOPT[section.choice("quant_algo", _MODELOPT)]
    weights = section.section("config_groups").section("group_0").section("weights")
    for source in (section, weights):
        if found.group and source.count("group_size", found.group) != found.group:
            raise source.error("group_size", f"{found.name} has groups of {found.group}")
    return found


def _deepseek(section: Config, model: Config) -> tuple[Rule, ...]:
    section.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    found = _block_fp8(section, "weight_block_size") if section.has("weight_block_size") else FP8
    skipped = read_patterns(section, "modules_to_not_convert", "ignored_layers")
    rules = [Rule(found.with_activations(_deepseek_activations(section)), skipped=skipped)]
    if model.choice("expert_dtype", ("fp8", "fp4"), "fp8") == "fp4":
        rules.insert(0, _mxfp4_experts(skipped))
    return tuple(rules)


def _mxfp4_experts(skipped: Patterns) -> Rule:
    return Rule(MXFP4, Patterns(["*.experts"]), skipped)


def _deepseek_activations(section: Config) -> Activations | None:
    if section.get("activation_scheme") != "dynamic":
        return "fp8_static" if section.get("activation_scheme") == "static" else None
    if not section.has("weight_block_size"):
        return "fp8_token"
    return "fp8_group_ue8m0" if section.get("scale_fmt") == "ue8m0" else "fp8_group"


def _block_fp8(section: Config, field: str) -> Format:
    sizes = section.counts(field, least=1)
    if len(sizes) != 2 or sizes[1] % GROUP_STEP:
        raise section.error(field, f"it must be rows, and a multiple of {GROUP_STEP} columns")
    return replace(BLOCK_FP8, block_rows=sizes[0], group=sizes[1])


def _compressed_tensors(section: Config) -> tuple[Rule, ...]:
    if section.get("transform_config"):
        raise section.error("transform_config", "use a checkpoint that is only quantized")
    # llmcompressor has written one for weights that merely have zeros, and are stored whole.
    if (sparsity := section.section("sparsity_config")).values:
        sparsity.choice("format", ("dense",))
    groups, skipped = section.section("config_groups"), read_patterns(section, "ignore")
    if groups.values:
        section.choice("format", _CONTAINERS)
    rules = []
    for group in map(groups.section, groups.values):
        targets = ALL if "Linear" in group.texts("targets") else read_patterns(group, "targets")
        found = _compressed_format(group.section("weights"))
        stating = group if group.has("format") else section
        if found.element == "int4":
            # The others spend a byte on each code.
            stating.choice("format", ("pack-quantized", "mixed-precision"))
        activations = _compressed_activations(group.section("input_activations"))
        rules.append(Rule(found.with_activations(activations), targets, skipped))
    # A group that names its modules wins over one for every linear layer.
    return tuple(sorted(rules, key=lambda rule: rule.targets is ALL))


def _compressed_format(weights: Config) -> Format:
    symmetric = weights.flag("symmetric", True)
    # With `weight` or `static`, the order mattered only while the checkpoint was made.
    reordered = str(weights.get("actorder")).lower() in ("true", "group", "dynamic")
    if weights.choice("type", ("float", "int")) == "int":
        found = _compressed_integers(weights)
        return replace(found, zero_points=not symmetric, reordered=reordered and found.group > 0)
    if not symmetric:
        raise weights.error("symmetric", "use a checkpoint whose floats have no zero points")
    if reordered:
        raise weights.error("actorder", "use a checkpoint whose floats keep their columns' order")
    match weights.count("num_bits"):
        case 8:
            strategy = weights.choice("strategy", ("tensor", "channel", "block"), "tensor")
            return _block_fp8(weights, "block_structure") if strategy == "block" else FP8
        case 4:
            for found in (NVFP4, MXFP4):
                if found.group == weights.count("group_size"):
                    return found
            raise weights.error("group_size", "it must be 16, for NVFP4, or 32, for MXFP4")
    raise weights.error("num_bits", "use a checkpoint with 4 or 8 bits")


def _compressed_integers(weights: Config) -> Format:
    found = {4: INT4, 8: INT8}.get(weights.count("num_bits"))
    if found is None:
        raise weights.error("num_bits", "use a checkpoint with 4 or 8 bits")
    usual = "channel" if weights.get("group_size", -1) == -1 else "group"
    if weights.choice("strategy", ("tensor", "channel", "group"), usual) != "group":
        return replace(found, group=0)
    if (group := weights.count("group_size")) % GROUP_STEP:
        raise weights.error("group_size", f"it must be a multiple of {GROUP_STEP}")
    return replace(found, group=group)


def _compressed_activations(inputs: Config) -> Activations | None:
    if (inputs.get("type"), inputs.get("num_bits")) == ("int", 8):
        # A token's own scale is at least as fine as a static one. Not so without a zero point.
        by_row = inputs.get("strategy", "tensor") in ("tensor", "token")
        return "int8_token" if by_row and inputs.flag("symmetric", True) else None
    if inputs.get("type") != "float":
        return None
    match [inputs.get(field) for field in ("num_bits", "strategy", "group_size", "dynamic")]:
        case 8, "tensor" | None, None, False | None:
            return "fp8_static"
        case 8, "tensor" | "token", None, True:
            # One scale for a whole batch would make a request depend on its neighbours.
            return "fp8_token"
        case 8, "group", BLOCK_FP8.group, True:
            return "fp8_group"
        case 4, _, NVFP4.group, _:
            return "nvfp4"
    return None
