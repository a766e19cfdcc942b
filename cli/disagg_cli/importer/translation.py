"""From each role's entries to a spec, with a line in the report for every entry."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.spec import ROLES, RoleName, Spec, merged
from disagg_api.spec_file import parse_spec
from disagg_api.spec_file.problems import shown
from disagg_cli.importer.derivation import Role
from disagg_cli.importer.entries import Entry
from disagg_cli.importer.report import KeyResult, Report
from disagg_cli.importer.rules import UNSET, Fields, Outcome

SPEC_PREFIX = "spec."
# Fields that both roles share.
_SHARED = ("model.", "router.", "security.", "tracing.", "engine.transport")
_DRAFTING = "engine.speculation"
# A field counts only if another has one of these values.
_ONLY_WITH = {
    f"{_DRAFTING}.draftTokens": (f"{_DRAFTING}.method", ("mtp", "eagle3", "draft", "ngram")),
    f"{_DRAFTING}.model": (f"{_DRAFTING}.method", ("eagle3", "draft")),
    f"{_DRAFTING}.revision": (f"{_DRAFTING}.method", ("eagle3", "draft")),
    f"{_DRAFTING}.ngram.": (f"{_DRAFTING}.method", ("ngram",)),
    f"{_DRAFTING}.relaxed.": (f"{_DRAFTING}.acceptance", ("relaxed",)),
}


def spec_of(
    roles: Sequence[Role], report: Report, defaults: Fields, overrides: Sequence[str] = ()
) -> Spec:
    """A role that is left out gets no workers. Raises ConfigError with what was refused."""
    fields = defaults | _joined({role.name: role.fields for role in roles}, report)
    report.check()
    if "model.name" not in fields:
        raise ConfigError("model: nothing names it; add --model HUB_ID_OR_FOLDER")
    try:
        return parse_spec(nested(fields), overrides)
    except ConfigError as error:
        raise ConfigError(f"{error}{_origins(str(error), roles)}") from None


def spec_overrides(settings: Iterable[str]) -> list[str]:
    """Converts each `spec.PATH=VALUE` to `PATH=VALUE`, and refuses any other form."""
    overrides = []
    for setting in settings:
        if not setting.startswith(SPEC_PREFIX):
            raise ConfigError(f"--set {shown(setting)}: write spec.PATH=VALUE")
        overrides.append(setting.removeprefix(SPEC_PREFIX))
    return overrides


def settle(name: RoleName, entries: Sequence[Entry], report: Report) -> Role:
    """Applies each entry's rule. Of entries for one key, the last wins."""
    judged = [(entry, _judge(entry)) for entry in _standing(entries, report)]
    asked = {field: value for _, outcome in judged for field, value in outcome.fields.items()}
    fields: Fields = {}
    labels: dict[str, str] = {}
    # The environment comes last, and fills in only what is left.
    for entry, given in sorted(judged, key=lambda each: each[0].is_variable):
        outcome = _in_context(entry, given, asked, fields, labels)
        report.add(outcome.result, entry.label, outcome.words)
        fields |= outcome.fields
        labels |= dict.fromkeys(outcome.fields, entry.label)
    return Role(name, fields, labels, report)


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
        for start, (other, choices) in _ONLY_WITH.items():
            if field.startswith(start) and asked.get(other) not in choices:
                return Outcome(KeyResult.NO_EFFECT, f"{other} is not {' or '.join(choices)}")
        if fields.get(field, value) != value:
            if entry.is_variable:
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


def _origins(message: str, roles: Sequence[Role]) -> str:
    """Names the keys behind the fields that a spec error mentions."""
    found = {
        f"\n  {field} comes from {label}": None
        for role in roles
        for field, label in role.labels.items()
        if re.search(rf"\b{re.escape(field)}\b", message)
    }
    return "".join(found)
