"""Reads an adapter that PEFT saved, and refuses any that is more than plain LoRA on our layers.

As in PEFT, the config gives each module's rank and alpha. The tensors say which modules are
adapted, so `target_modules` and `layers_to_transform` need no reading.
"""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from disagg_api.errors import ConfigError
from disagg_api.model_files.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from disagg_worker.checkpoint.tensor_index import STORED_BYTES, StoredTensor, tensors_in
from disagg_worker.core.topology import Shard
from disagg_worker.loader.model_config import ModelConfig

MAX_PATTERNS = 2048
MAX_PATTERN_CHARACTERS = 256
MAX_PATTERN_REPEATS = 3

_MERGE = "merge the adapter into the checkpoint"
_READ = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
# These say how it was trained, or what its tensors show anyway. Any other must be unset.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("bias", "exclude_modules", "layers_pattern", "layers_to_transform", "target_modules"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("ensure_weight_tying", "fan_in_fan_out", "lora_dropout", "megatron_core", "runtime_config"),
    *("init_lora_weights", "qalora_group_size", "task_type"),
}
_MEANINGS = {
    "modules_to_save": " (whole modules)",
    "target_parameters": " (routed experts)",
    "trainable_token_indices": " (added tokens)",
}
# The others, such as PiSSA and LoftQ, change the base's weights as well.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# A value is not finite if it has all of these bits.
_EXPONENTS = {"F32": 0x7F80_0000, "F16": 0x7C00, "BF16": 0x7F80}
_NOT_ADAPTED = {
    r"(^|\.)(embed_tokens|lm_head)\b": "the embeddings or the output head",
    r"\.experts\b": "routed experts",
    r"\.(gate|router|shared_expert_gate)\b": "a MoE router",
    r"\.kv_b_proj\b": "MLA's kv_b_proj",
}
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Each of transformers' classes for one checkpoint puts the text model under other names.
_WRAPPERS = re.compile(r"^((language_)?model\.){1,3}")
_FOR_IMAGES = re.compile(r"(visual|vision_(model|tower)|multi_modal_projector|mm_projector)\.")


class StoredPair(NamedTuple):
    """The names of one module's two tensors."""

    a: str
    b: str
    rank: int
    scale: float


class StoredAdapter(NamedTuple):
    tensors: Mapping[str, StoredTensor]
    # By `module_key`.
    pairs: Mapping[str, StoredPair]


def module_key(module: str) -> str:
    return _WRAPPERS.sub("", module)


def adaptable_shapes(model_config: ModelConfig) -> dict[str, tuple[int, int]]:
    """Of the whole model, so that every rank refuses alike."""
    whole = model_config.adaptable(Shard())
    return {module_key(part.module): part.shape for layer in whole for part in layer}


def check_adapter(folder: Path, shapes: Mapping[str, tuple[int, int]], max_rank: int) -> None:
    """Raises ConfigError unless it can be served. It reads the weights, but needs no torch."""
    stored = read_adapter(folder, shapes, max_rank)
    for pair in stored.pairs.values():
        for name in (pair.a, pair.b):
            if not _is_finite(stored.tensors[name]):
                raise not_finite(name)


def not_finite(name: str) -> ConfigError:
    return ConfigError(f"its tensor {name!r} has values that are not finite; replace it")


def read_adapter(
    folder: Path, shapes: Mapping[str, tuple[int, int]], max_rank: int
) -> StoredAdapter:
    """Checks it against the base's [out, in] `shapes`, reading no weights. Raises ConfigError."""
    config = read_json(folder / ADAPTER_CONFIG)
    _check_features(config)
    rank_of = _by_pattern(config, "r", "rank_pattern")
    alpha_of = _by_pattern(config, "lora_alpha", "alpha_pattern")
    index, pairs = dict(tensors_in(folder / ADAPTER_WEIGHTS)), {}
    for module, names in _modules(index).items():
        if (shape := shapes.get(key := module_key(module))) is None:
            _check_kind(module)
            raise ConfigError(
                f"it adapts {module!r}, which is not an attention or dense MLP projection that "
                f"this model can adapt; check that it is for this model, or {_MERGE}"
            )
        if len(names) < 2 or key in pairs:
            raise ConfigError(f"{module!r} must have one lora_A and one lora_B; save it again")
        rank = rank_of(module)
        for name, wanted in ((names["A"], (rank, shape[1])), (names["B"], (shape[0], rank))):
            _check_tensor(name, index[name], wanted)
        if not 0 < rank <= max_rank:
            raise ConfigError(
                f"its rank is {rank}, and the limit is {max_rank}; raise engine.lora.maxRank"
            )
        scale = alpha_of(module) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        pairs[key] = StoredPair(names["A"], names["B"], int(rank), scale)
    if not pairs:
        raise ConfigError(f"its {ADAPTER_WEIGHTS} adapts no layer of a text model; save it again")
    return StoredAdapter(index, pairs)


def _check_features(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise ConfigError(f"its peft_type is {kind!r:.80}, and only 'LORA' is served; {_MERGE}")
    for field, value in config.items():
        if value and field not in _READ and field not in _HARMLESS:
            what = f"{field:.80}{_MEANINGS.get(field, '')}"
            raise ConfigError(f"it sets {what}, which is not supported; {_MERGE}")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise ConfigError(
            f"its init_lora_weights is {start!r:.80}, which may change the base's weights too; "
            f"save it with path_initial_model_for_weight_conversion, or {_MERGE}"
        )


def _modules(index: Mapping[str, StoredTensor]) -> dict[str, dict[str, str]]:
    modules: dict[str, dict[str, str]] = {}
    for name in index:
        if (match := _TENSOR.fullmatch(name)) is None:
            _check_kind(name)
            raise ConfigError(
                f"its tensor {name!r} is no lora_A or lora_B of a linear layer, so it changes "
                f"biases or whole modules; {_MERGE}"
            )
        if not _FOR_IMAGES.match(module_key(match[1])):
            modules.setdefault(match[1], {})[match[2]] = name
    return modules


def _check_kind(name: str) -> None:
    for pattern, kind in _NOT_ADAPTED.items():
        if re.search(pattern, name):
            raise ConfigError(f"it changes {kind} ({name!r}), which is not supported; {_MERGE}")


def _is_finite(tensor: StoredTensor) -> bool:
    word, exponent = f"<u{STORED_BYTES[tensor.dtype]}", _EXPONENTS[tensor.dtype]
    try:
        words = np.fromfile(tensor.path, word, math.prod(tensor.shape), offset=tensor.offset)
    except OSError as error:
        raise ConfigError(f"cannot read {tensor.path}: {error.strerror}") from error
    return not np.any(words & exponent == exponent)


def _check_tensor(name: str, stored: StoredTensor, shape: tuple[float, float]) -> None:
    if stored.dtype not in _EXPONENTS:
        raise ConfigError(f"its tensor {name!r} is {stored.dtype}; save it in float32 or 16 bits")
    if stored.shape != shape:
        raise ConfigError(
            f"its tensor {name!r} is {list(stored.shape)}, where this model and {ADAPTER_CONFIG} "
            f"need {list(shape)}; use an adapter that was trained on this model"
        )


def _by_pattern(config: Mapping[str, Any], field: str, patterns: str) -> Callable[[str], float]:
    """A module has the value of the first pattern that matches the end of its name."""
    given = config.get(patterns) or {}
    if not isinstance(given, dict) or len(given) > MAX_PATTERNS:
        raise ConfigError(f"its {patterns} must map at most {MAX_PATTERNS} patterns to numbers")
    # PEFT's default for both.
    usual = _number(config.get(field, 8), field)
    rules = [(_compiled(key, patterns), _number(value, patterns)) for key, value in given.items()]
    return lambda module: next((value for rule, value in rules if rule.match(module)), usual)


def _number(value: object, field: str) -> float:
    if not isinstance(value, int | float) or not abs(value) < 1 << 32:
        raise ConfigError(f"its {field} has {value!r:.80} for a number; fix {ADAPTER_CONFIG}")
    return value


def _compiled(pattern: str, field: str) -> re.Pattern[str]:
    # Matching holds the interpreter's lock, so a slow pattern would stop every request.
    repeats = len(re.findall(r"[*+?{]", pattern)) + pattern.count("(")
    is_slow = repeats > MAX_PATTERN_REPEATS or re.search(r"\)[*+{]", pattern)
    if is_slow or len(pattern) > MAX_PATTERN_CHARACTERS:
        raise ConfigError(f"{pattern!r:.80} in its {field} is too complex; list the modules")
    try:
        return re.compile(rf"(.*\.)?({pattern})$")
    except (re.error, OverflowError) as error:
        raise ConfigError(f"{pattern!r} in its {field} is no pattern: {error}") from error
