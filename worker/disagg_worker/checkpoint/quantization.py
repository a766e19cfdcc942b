"""What a checkpoint's configs, taken together, say of how it is quantized.

That is enough to size a model before its weights are downloaded. The lists in real configs are
incomplete, so once the tensors are there, they decide each module's format (see `catalog`).
"""

from dataclasses import dataclass, field
from typing import Protocol

from disagg_api.errors import ConfigError
from disagg_api.model_files import GPTQ_CONFIG, QUANTIZATION_CONFIG
from disagg_worker.checkpoint.config import Config, read_config
from disagg_worker.checkpoint.formats import Format, plain_bytes
from disagg_worker.checkpoint.rules import Patterns, Rule, formats_of
from disagg_worker.checkpoint.schemes import MIXED, Scheme, read_scheme

# MLX writes the last.
_INLINE_FIELDS = ("quantization_config", "compression_config", "quantization")
# transformers' GPTQConfig has none of these, so a config.json that it wrote lacks them.
_LOST_FIELDS = ("static_groups", "dynamic", "lm_head")
# Exporters leave these alone unless a config names them, and skip lists often omit them.
_USUALLY_PLAIN = Patterns(
    [r"re:(.*\.)?(lm_head|head|embed|embed_tokens|gate|router|eh_proj|compressor|weights_proj)$"]
)


class Formats(Protocol):
    def format_of(self, module: str) -> Format | None:
        """Returns the module's format, or None if it is not quantized."""

    def packed_bytes(self, module: str, rows: int, columns: range, width: int, dtype: str) -> int:
        """Returns the memory of a shard of a module of `width` inputs. Raises
        UnalignedShardError."""
        found = self.format_of(module)
        if found is None:
            return plain_bytes(rows, columns, dtype)
        return found.packed_bytes(module, rows, columns, width)


@dataclass(frozen=True, kw_only=True)
class Quantization(Formats):
    # The first that covers a module gives its format.
    rules: tuple[Rule, ...] = ()
    fp8_cache: bool = False
    # What each config says, for messages.
    sources: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # Skip lists have hundreds of patterns, and sizing asks again for each layout that it tries.
    _found: dict[str, Format | None] = field(default_factory=dict, repr=False, compare=False)

    @property
    def formats(self) -> tuple[Format, ...]:
        return formats_of(self.rules)

    def format_of(self, module: str) -> Format | None:
        if module not in self._found:
            self._found[module] = self._match(module)
        return self._found[module]

    def format_if_packed(self, module: str) -> Format | None:
        """For a module that is known to be quantized, even if it is usually left plain."""
        return self.format_of(module) or _first_covering(self.rules, module)

    def _match(self, module: str) -> Format | None:
        rules = self.rules
        if rules and module in _USUALLY_PLAIN:
            rules = tuple(rule for rule in rules if module in rule.targets.written)
        return _first_covering(rules, module)


def _first_covering(rules: tuple[Rule, ...], module: str) -> Format | None:
    return next((rule.format for rule in rules if rule.covers(module)), None)


def read_quantization(config: Config) -> Quantization:
    """Merges the quantization configs, and refuses those that name different formats.

    Otherwise the first wins, in the order hf_quant_config.json, config.json, its text_config,
    quantize_config.json.
    """
    path = config.path.with_name(GPTQ_CONFIG)
    gptq = [read_config(path)] if path.exists() else []
    lost = {name: each.get(name) for each in gptq for name in _LOST_FIELDS if each.has(name)}
    schemes = [read_scheme(each.with_defaults(lost), config.text) for each in _sections(config)]
    schemes += [read_scheme(each, config.text, "gptq") for each in gptq]
    if not schemes:
        return Quantization()
    first, *others = schemes
    for other in others:
        if not _same_formats(first, other):
            raise ConfigError(
                f"the quantization configs disagree: {first}, but {other}; remove the one that "
                "does not describe these weights"
            )
    base_rules = next((scheme.base_rules for scheme in schemes if scheme.base_rules), ())
    return Quantization(
        rules=first.rules + base_rules,
        fp8_cache=first.fp8_cache,
        sources=tuple(map(str, schemes)),
        notes=tuple(note for other in others for note in _differences(first, other)),
    )


def _sections(config: Config) -> list[Config]:
    beside = config.path.with_name(QUANTIZATION_CONFIG)
    sections = [read_config(beside)] if beside.exists() else []
    for source in (config, config.section("text_config")):
        sections += [source.section(name) for name in _INLINE_FIELDS if source.get(name)]
    return sections


def _same_formats(first: Scheme, other: Scheme) -> bool:
    if first.algorithm == MIXED and not other.rules:
        return True  # It names the modules that were converted, and the other describes the rest.
    ours, theirs = ({*formats_of(scheme.rules or scheme.base_rules)} for scheme in (first, other))
    return ours == theirs


def _differences(first: Scheme, other: Scheme) -> list[str]:
    differing = {
        "the modules to skip": bool(other.rules) and first.skipped != other.skipped,
        "the KV cache": first.fp8_cache != other.fp8_cache,
    }
    return [
        f"{first.source} and {other.source} differ on {what}; the first is followed"
        for what, differs in differing.items()
        if differs
    ]
