"""Turns files, flags and variables into one flat form: a key, its rule and its value."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from disagg_api.errors import ConfigError
from disagg_api.spec_file.documents import parse_yaml
from disagg_api.spec_file.problems import MAX_PROBLEMS_SHOWN, dotted, nearest, shown
from disagg_api.text_files import read_text
from disagg_cli.importer.report import KeyResult, Report
from disagg_cli.importer.rules import Rule, Table


class Entry(NamedTuple):
    # The key's current name in the other server.
    key: str
    # None for an empty value, which takes back what came before it.
    rule: Rule | None
    value: Any
    # As the user wrote it.
    label: str

    @property
    def is_variable(self) -> bool:
        return self.label.startswith("$")


@dataclass(frozen=True)
class Vocabulary:
    """The keys that a file may have. In the table, `SECTION.*` takes a section's other keys."""

    table: Table
    # Other names, each with the current one. In one file, the current one wins.
    spellings: Mapping[str, str] = field(default_factory=dict)
    # Sections whose keys are read as if they stood outside.
    wrappers: Sequence[str] = ()
    # The key and value that a null section stands for, where that is not its defaults.
    when_null: Mapping[str, tuple[str, Any]] = field(default_factory=dict)
    # Names that the caller reads for itself, which are only suggested.
    others: Sequence[str] = ()

    @property
    def sections(self) -> set[str]:
        return {key.partition(".")[0] for key in self.table if "." in key}


def parse_options(text: str) -> dict[str, Any]:
    """Parses an options file. An empty one has no options."""
    documents = [document for document in parse_yaml(text) if document is not None] or [{}]
    if len(documents) > 1:
        raise ConfigError(f"there are {len(documents)} YAML documents; keep one in each file")
    options = documents[0]
    if not isinstance(options, dict):
        raise ConfigError("this is not a file of options; write `key: value` lines")
    if "apiVersion" in options:
        raise ConfigError("this is a Kubernetes object; give a file of the server's options")
    return options


def load_options(path: Path) -> dict[str, Any]:
    try:
        return parse_options(read_text(path))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def entries_of(
    options: Mapping[str, Any], vocabulary: Vocabulary, report: Report, prefix: str = ""
) -> list[Entry]:
    """Flattens options into entries, later ones winning. Each label starts with `prefix`."""
    found = _Walk(vocabulary, report).section(options, "", prefix)
    ordered = sorted(found, key=lambda each: (each[1].rule is not None, each[0]))
    return [entry for _, entry in ordered]


def entries_under(
    section: str, key: str, value: Any, label: str, vocabulary: Vocabulary, report: Report
) -> list[Entry]:
    """Flattens one option of a section, or of the top level if that is empty."""
    return [entry for _, entry in _Walk(vocabulary, report).option(section, key, value, label)]


def variable_entries(environment: Mapping[str, str], table: Table) -> list[Entry]:
    """Takes the variables that the table has, by name or else by a `PREFIX*`."""
    prefixes = [key.removesuffix("*") for key in table if key.endswith("*")]
    entries = []
    for name, value in sorted(environment.items()):
        keys = [name, *(f"{prefix}*" for prefix in prefixes if name.startswith(prefix))]
        if value and (rule := next((table[key] for key in keys if key in table), None)):
            entries.append(Entry(name, rule, value, f"${dotted((name,))}"))
    return entries


class _Walk:
    """Yields each entry, and whether it uses the key's current name."""

    def __init__(self, vocabulary: Vocabulary, report: Report) -> None:
        self._known, self._report = vocabulary, report
        self._sections = vocabulary.sections
        self._unknown = 0

    def section(
        self, options: Mapping[str, Any], parent: str, prefix: str
    ) -> Iterator[tuple[bool, Entry]]:
        for name, value in options.items():
            yield from self.option(parent, name, value, prefix + dotted((name,)))

    def option(
        self, parent: str, name: str, value: Any, label: str
    ) -> Iterator[tuple[bool, Entry]]:
        known, written = self._known, f"{parent}.{name}" if parent else name
        key = known.spellings.get(written, written)
        if value is None and key in known.when_null:
            key, value = known.when_null[key]
        if rule := known.table.get(key, known.table.get(f"{parent}.*")):
            yield key == written, Entry(key, None if value is None else rule, value, label)
        elif key not in self._sections and key not in known.wrappers:
            self._refuse_unknown(parent, name, label)
        elif value is None or value == {}:
            yield True, Entry(key, None, None, label)
        elif isinstance(value, dict):
            yield from self.section(value, "" if key in known.wrappers else key, f"{label}.")
        else:
            fix = "write `key: value` lines below it, indented"
            self._report.add(KeyResult.REFUSED, label, f"{shown(value)} is not a section; {fix}")

    def _refuse_unknown(self, parent: str, name: str, label: str) -> None:
        # Finding a suggestion is slow, so this stops once there are too many to show.
        self._unknown += 1
        if self._unknown <= MAX_PROBLEMS_SHOWN + 1:
            near = self._nearest(parent, name)
            self._report.add(KeyResult.REFUSED, label, f"unknown key; did you mean {near}?")

    def _nearest(self, parent: str, name: str) -> str:
        """Suggests a key: a close sibling, else the same name elsewhere, else the most similar."""
        known = [*self._known.spellings, *self._known.table, *self._sections, *self._known.others]
        everywhere = {key.rpartition(".")[2]: key for key in known}
        beside = {key.rpartition(".")[2]: key for key in known if key.rpartition(".")[0] == parent}
        for names, cutoff in ((beside, 0.85), (everywhere, 1.0), (beside, 0.6)):
            if near := nearest(name, names, cutoff):
                return names[near]
        return everywhere[nearest(name, everywhere, 0.0) or "model"]
