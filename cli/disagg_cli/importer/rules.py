"""The kinds of rule in the table of keys. Each judges a value, and describes itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from disagg_api.spec_file.problems import nearest, shown
from disagg_cli.importer.report import KeyResult
from disagg_cli.importer.values import boolean, word

# A field's dotted path, in a role or else in the spec, and its value.
Fields = dict[str, Any]


class Outcome(NamedTuple):
    result: KeyResult
    words: str
    fields: Mapping[str, Any] = {}


class Rule(Protocol):
    def judge(self, value: Any) -> Outcome:
        """Applies the rule. A ValueError's message is worded to follow the unreadable value."""

    def describe(self) -> str:
        """Describes the rule in Markdown, for the manual."""


Table = dict[str, Rule]


def each(keys: str, rule: Rule, section: str = "") -> Table:
    return {f"{section}.{key}" if section else key: rule for key in keys.split()}


UNSET = Outcome(KeyResult.NO_EFFECT, "it asks for the default")


def sets(field: str, value: Any, remark: str = "") -> Outcome:
    words = f"{field} = {shown(value)}" + (f"; {remark}" if remark else "")
    return Outcome(KeyResult.MAPPED, words, {field: value})


@dataclass(frozen=True)
class Maps:
    field: str
    read: Callable[[Any], Any]
    remark: str = ""
    # How the other server spells "not set" for this key, besides null.
    unset: tuple[str, ...] = ()

    def judge(self, value: Any) -> Outcome:
        if word(value) in self.unset:
            return UNSET
        return sets(self.field, self.read(value), self.remark)

    def describe(self) -> str:
        return f"`{self.field}`" + (f"; {self.remark}" if self.remark else "")


@dataclass(frozen=True)
class Informs:
    """A key with no matching field. The importer's derivation reads its value under `name`."""

    name: str
    read: Callable[[Any], Any]
    meaning: str
    unset: tuple[str, ...] = ()

    def judge(self, value: Any) -> Outcome:
        if word(value) in self.unset:
            return UNSET
        return Outcome(KeyResult.MAPPED, self.meaning, {self.name: self.read(value)})

    def describe(self) -> str:
        return self.meaning


@dataclass(frozen=True)
class Switch:
    """A boolean key that sets the field to one value when true."""

    field: str
    value: Any
    remark: str = ""

    def judge(self, value: Any) -> Outcome:
        return sets(self.field, self.value, self.remark) if boolean(value) else UNSET

    def describe(self) -> str:
        return f"`{self.field}: {word(self.value)}`" + (f"; {self.remark}" if self.remark else "")


@dataclass(frozen=True)
class Computed:
    """A key whose outcome takes code of its own."""

    outcome: Callable[[Any], Outcome]
    description: str

    def judge(self, value: Any) -> Outcome:
        return self.outcome(value)

    def describe(self) -> str:
        return self.description


@dataclass(frozen=True)
class NoEffect:
    why: str

    def judge(self, value: Any) -> Outcome:
        return Outcome(KeyResult.NO_EFFECT, self.why)

    def describe(self) -> str:
        return f"No effect: {self.why}"


@dataclass(frozen=True)
class Refused:
    """A key that would change answers or figures if it were ignored."""

    why: str
    harmless: tuple[str, ...] = ()

    def judge(self, value: Any) -> Outcome:
        if word(value) in ("false", "{}", "[]", "", *self.harmless):
            return Outcome(KeyResult.NO_EFFECT, "this value asks for nothing that is missing here")
        return Outcome(KeyResult.REFUSED, self.why)

    def describe(self) -> str:
        unless = f", unless {' or '.join(self.harmless)}" if self.harmless else ""
        return f"Refused{unless}: {self.why}"


class Instead(NamedTuple):
    """An unsupported choice, and what replaces it."""

    value: str
    why: str


@dataclass(frozen=True)
class Choice:
    field: str
    choices: Mapping[str, str | Instead | NoEffect | Refused]

    def judge(self, value: Any) -> Outcome:
        match {word(name): its for name, its in self.choices.items()}.get(word(value)):
            case None:
                near = nearest(word(value), self.choices, 0.6)
                guess = f"did you mean {near}? The" if near else "the"
                raise ValueError(f"is not known; {guess} choices are {', '.join(self.choices)}")
            case str(ours):
                return sets(self.field, ours)
            case Instead(ours, why):
                return sets(self.field, ours, why)
            case rule:
                return rule.judge(value)

    def describe(self) -> str:
        lines = [f"`{self.field}`:"]
        for name, its in self.choices.items():
            match its:
                case str(ours):
                    lines.append(f"{name} is `{ours}`")
                case Instead(ours, why):
                    lines.append(f"{name} is `{ours}`: {why}")
                case rule:
                    lines.append(f"{name}. {rule.describe()}")
        return "<br>".join(lines)


@dataclass(frozen=True)
class ByType(Choice):
    """A section whose `type` chooses, by default the first. Its other keys only tune that type."""

    def judge(self, value: Any) -> Outcome:
        if not isinstance(value, dict):
            raise ValueError("is not a section; write `type: NAME` below it, indented")
        try:
            outcome = super().judge(value.get("type", next(iter(self.choices))))
        except ValueError as error:
            raise ValueError(f"has a type that {error}") from None
        others = "; its other keys have no effect" if value.keys() - {"type"} else ""
        return outcome._replace(words=outcome.words + others)

    def describe(self) -> str:
        return f"By its `type` alone, {super().describe()}"
