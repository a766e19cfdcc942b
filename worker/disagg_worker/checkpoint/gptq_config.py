"""Parses the configs of GPTQ, AWQ and AutoRound, which share most of their fields."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import groupby

from disagg_worker.checkpoint.config import Config
from disagg_worker.checkpoint.formats import AWQ, GPTQ_INT4, GPTQ_INT8, GROUP_STEP, Format
from disagg_worker.checkpoint.rules import (
    ALL,
    MAX_PATTERNS,
    REGEX,
    Patterns,
    Rule,
    checked_patterns,
)

_WHOLE_ROW = -1
_HEAD = "lm_head"
_AUTO_ROUND_PACKINGS = {
    "auto_round": GPTQ_INT4,
    "auto_round:auto_gptq": replace(GPTQ_INT4, zeros_less_one=True),
    "auto_round:auto_awq": AWQ,
}
_UNSUPPORTED = {
    "is_marlin_format": "use a checkpoint in GPTQ's own layout",
    "rotation": "use a checkpoint whose weights are not rotated",
    "adapter": "use a checkpoint that needs no adapter to make up for its rounding",
}


def awq_rules(section: Config) -> tuple[Rule, ...]:
    _layout(section, ("version", "checkpoint_format", "format"), ("gemm",))
    if section.get("backend") == "llm-awq":
        raise section.error("backend", "use a checkpoint in AutoAWQ's GEMM layout")
    # AutoAWQ skips a module that has one of these anywhere in its name.
    field = "modules_to_not_convert"
    return _rules(section, AWQ, ALL, [f".*{re.escape(part)}" for part in section.texts(field)])


def gptq_rules(section: Config) -> tuple[Rule, ...]:
    layout = _layout(section, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    kind = replace(GPTQ_INT4, zeros_less_one=layout == "gptq")
    return _rules(section, kind, _listed_modules(section), [])


def auto_round_rules(section: Config) -> tuple[Rule, ...]:
    """`extra_config` changes some fields for a module. A name there wins over an expression."""
    kind = _AUTO_ROUND_PACKINGS[section.choice("packing_format", _AUTO_ROUND_PACKINGS)]

    def entry(fields: Config) -> Format | None:
        if fields.count("bits") >= 16:
            return None
        fields.choice("data_type", ("int",), "int")
        if fields.count("act_bits", 16) < 16:
            raise fields.error("act_bits", "use an AutoRound checkpoint with 16-bit activations")
        return _format(fields, kind)

    extra, rules = section.section("extra_config"), []
    named: dict[Format | None, list[str]] = defaultdict(list)
    for key in extra.values:
        found = entry(extra.section(key).with_defaults(section.values))
        if is_name := re.fullmatch(r"[\w.]+", key):
            named[found].append(key)
        # A name with no layer's number may be a part of many, as `self_attn` is.
        if not is_name or not re.search(r"\.\d", key):
            anywhere = checked_patterns(section, "extra_config", [f"{REGEX}.*?(?:{key})"])
            rules.append(Rule(found, anywhere))
    by_name = (Rule(found, Patterns(names)) for found, names in named.items())
    return *by_name, *rules, Rule(entry(section), _listed_blocks(section))


def _listed_blocks(section: Config) -> Patterns:
    field = "block_name_to_quantize"
    if not (listed := section.get(field)):
        return ALL
    names = listed.split(",") if isinstance(listed, str) else section.texts(field)
    return checked_patterns(section, field, [name.strip() for name in names])


def _layout(section: Config, fields: tuple[str, ...], supported: tuple[str, ...]) -> str:
    """Tools name it in several fields, and in either case."""
    for field, fix in _UNSUPPORTED.items():
        if section.get(field):
            raise section.error(field, fix)
    section.choice("pack_dtype", ("int32",), "int32")
    stated = {field: str(section.get(field)).lower() for field in fields if section.has(field)}
    first = next(iter(stated.values()), supported[0])
    for field, layout in stated.items():
        if layout not in supported:
            raise section.error(field, f"use a model with one of: {', '.join(supported)}")
        if layout != first:
            raise section.error(field, f"{next(iter(stated))} is {first!r}, so correct one")
    return first


def _listed_modules(section: Config) -> Patterns:
    field = "modules_in_block_to_quantize"
    if not (steps := section.get(field)):
        return ALL
    if not isinstance(steps, list) or not all(isinstance(step, list) for step in steps):
        raise section.error(field, "it must be a list of lists of names")
    return checked_patterns(section, field, [f"*.{name}" for step in steps for name in step])


def _rules(section: Config, kind: Format, targets: Patterns, skips: list[str]) -> tuple[Rule, ...]:
    """GPTQModel's `dynamic` has expressions, of which the first to match a module holds. One that
    starts with `-:` skips it, and any other changes some fields for it."""

    def patterns(expressions: list[str]) -> Patterns:
        return checked_patterns(section, "dynamic", [REGEX + each for each in expressions])

    def entry(expression: str) -> Format | None:
        if expression.startswith("-:"):
            return None
        return _format(dynamic.section(expression).with_defaults(section.values), kind)

    dynamic, rules = section.section("dynamic"), []
    if len(dynamic.values) > MAX_PATTERNS:
        raise section.error("dynamic", f"it may have at most {MAX_PATTERNS} entries")
    for found, alike in groupby(dynamic.values, entry):
        rules.append(Rule(found, patterns([re.sub("^[-+]:", "", each) for each in alike])))
    usual = _format(section, kind)
    if section.flag(_HEAD):
        head = next((rule.format for rule in rules if rule.covers(_HEAD)), usual)
        rules.append(Rule(head, Patterns([_HEAD])))
    return *rules, Rule(usual, targets, patterns(skips))


def _format(fields: Config, kind: Format) -> Format:
    bits, group = fields.count("bits"), fields.count("group_size", _WHOLE_ROW, least=_WHOLE_ROW)
    if group == _WHOLE_ROW:
        group = 0
    elif not group or group % GROUP_STEP:
        raise fields.error("group_size", f"it must be -1, or a multiple of {GROUP_STEP}")
    if kind == AWQ:
        if bits != 4:
            raise fields.error("bits", "use a checkpoint with 4 bits")
        return replace(AWQ, group=group)
    if bits not in (4, 8):
        raise fields.error("bits", "use a checkpoint with 4 or 8 bits")
    # Static groups are formed before the columns are sorted, and so are neighbours.
    static = fields.flag("static_groups") or fields.section("meta").flag("static_groups")
    return replace(
        GPTQ_INT4 if bits == 4 else GPTQ_INT8,
        group=group,
        zero_points=not fields.flag("sym", True),
        zeros_less_one=kind.zeros_less_one,
        reordered=fields.flag("desc_act") and group > 0 and not static,
    )
