"""From each role's entries to a spec, with a line in the report for every entry."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.spec import ROLES, RoleName, Spec, merged
from disagg_api.spec_file import parse_spec
from disagg_api.spec_file.problems import shown
from disagg_cli.trtllm.derivation import derive
from disagg_cli.trtllm.entries import Entry
from disagg_cli.trtllm.keys import ONLY_WITH, VARIABLES
from disagg_cli.trtllm.report import KeyResult, Report
from disagg_cli.trtllm.rules import UNSET, Fields, Outcome

# Fields that both roles share.
_SHARED = ("model.", "router.", "tracing.", "engine.transport")
# Clients of trtllm-serve are never turned away for their number, or for the model they name.
_LIKE_THEIRS: Fields = {
    "router.maxQueue": 1 << 16,
    "router.anyModel": True,
    "router.split": "always",
}


def translate(
    roles: Mapping[RoleName, Sequence[Entry]],
    report: Report,
    *,
    device: str,
    overrides: Sequence[str] = (),
) -> Spec:
    """A role that is left out gets no workers. Raises ConfigError with what was refused."""
    by_role, labels = {}, {}
    for role, entries in roles.items():
        by_role[role], labels[role] = settle(entries, report)
        derive(role, by_role[role], report)
    fields = _LIKE_THEIRS | {"engine.device": device} | _joined(by_role, report)
    if "model.name" not in fields:
        report.add(KeyResult.REFUSED, "model", "no file names it; add --model HUB_ID_OR_FOLDER")
    report.check()
    try:
        return parse_spec(nested(fields), overrides)
    except ConfigError as error:
        raise ConfigError(f"{error}{_origins(str(error), labels)}") from None


def settle(entries: Sequence[Entry], report: Report) -> tuple[Fields, dict[str, str]]:
    """The fields that the entries set, and the label of the entry that set each."""
    judged = [(entry, _judge(entry)) for entry in _standing(entries, report)]
    asked = {field: value for _, outcome in judged for field, value in outcome.fields.items()}
    fields: Fields = {}
    labels: dict[str, str] = {}
    # The environment comes last, and fills in only what is left.
    for entry, given in sorted(judged, key=lambda each: each[0].key in VARIABLES):
        outcome = _in_context(entry, given, asked, fields, labels)
        report.add(outcome.result, entry.label, outcome.words)
        fields |= outcome.fields
        labels |= dict.fromkeys(outcome.fields, entry.label)
    return fields, labels


def _standing(entries: Sequence[Entry], report: Report) -> list[Entry]:
    standing: dict[str, Entry] = {}
    for entry in entries:
        for key in [key for key in standing if f"{key}.".startswith(f"{entry.key}.")]:
            words = f"{entry.label} takes its place"
            report.add(KeyResult.NO_EFFECT, standing.pop(key).label, words)
        standing[entry.key] = entry
    return list(standing.values())


def _judge(entry: Entry) -> Outcome:
    try:
        return entry.rule.judge(entry.value) if entry.rule else UNSET
    except ValueError as error:
        return Outcome(KeyResult.REFUSED, f"{shown(entry.value)} {error}")


def _in_context(
    entry: Entry, outcome: Outcome, asked: Fields, fields: Fields, labels: Mapping[str, str]
) -> Outcome:
    for field, value in outcome.fields.items():
        for start, (other, choices) in ONLY_WITH.items():
            if field.startswith(start) and asked.get(other) not in choices:
                return Outcome(KeyResult.NO_EFFECT, f"{other} is not {' or '.join(choices)}")
        if fields.get(field, value) != value:
            if entry.key in VARIABLES:
                return Outcome(KeyResult.NO_EFFECT, f"{labels[field]} takes its place")
            return Outcome(KeyResult.REFUSED, f"it contradicts {labels[field]}; keep one")
    return outcome


def _joined(by_role: Mapping[RoleName, Fields], report: Report) -> Fields:
    """Joins the roles' fields into spec paths, writing shared engine settings once."""
    shared: Fields = {}
    own: Fields = {f"{role}.replicas": 0 for role in ROLES if role not in by_role}
    for role, fields in by_role.items():
        for field, value in fields.items():
            agreed = all(other.get(field) == value for other in by_role.values())
            if not (field.startswith(_SHARED) or (agreed and field.startswith("engine."))):
                own[f"{role}.{field}"] = value
            elif shared.setdefault(field, value) != value:
                both = f"{shown(shared[field])} and {shown(value)}"
                report.add(KeyResult.REFUSED, field, f"the roles have {both}; give both the same")
    return shared | own


def nested(fields: Fields) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for path, leaf in fields.items():
        value = leaf
        for name in reversed(path.split(".")):
            value = {name: value}
        data = merged(data, value)
    return data


def _origins(message: str, labels: Mapping[RoleName, Mapping[str, str]]) -> str:
    """Names the TensorRT-LLM keys behind the fields that a spec error mentions."""
    found = {
        f"\n  {field} comes from {label}": None
        for by_field in labels.values()
        for field, label in by_field.items()
        if re.search(rf"\b{re.escape(field)}\b", message)
    }
    return "".join(found)
