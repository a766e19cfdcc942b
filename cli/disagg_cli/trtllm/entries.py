"""Turns files, flags and variables into one flat form: a key, its rule and its value."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from disagg_api.errors import ConfigError
from disagg_api.spec_file.documents import parse_yaml
from disagg_api.spec_file.problems import MAX_PROBLEMS_SHOWN, dotted, nearest, shown
from disagg_api.text_files import read_text
from disagg_cli.trtllm import keys
from disagg_cli.trtllm.report import KeyResult, Report
from disagg_cli.trtllm.rules import Rule


class Entry(NamedTuple):
    # The key's current name in TensorRT-LLM.
    key: str
    # None for an empty value, which takes back what came before it.
    rule: Rule | None
    value: Any
    # As the user wrote it.
    label: str


def parse_options(text: str) -> dict[str, Any]:
    """Parses an options file. An empty one has no options, as in TensorRT-LLM."""
    documents = [document for document in parse_yaml(text) if document is not None] or [{}]
    if len(documents) > 1:
        raise ConfigError(f"there are {len(documents)} YAML documents; keep one in each file")
    options = documents[0]
    if not isinstance(options, dict):
        raise ConfigError("this is not a file of options; write `key: value` lines")
    if "apiVersion" in options:
        raise ConfigError("this is a Kubernetes object; give a file of TensorRT-LLM's options")
    return options


def load_options(path: Path) -> dict[str, Any]:
    try:
        return parse_options(read_text(path))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def entries_of(
    options: Mapping[str, Any], table: keys.Table, report: Report, prefix: str = ""
) -> list[Entry]:
    """Flattens options into entries, later ones winning. Each label starts with `prefix`."""
    found = _Walk(table, report, prefix).section(options, "", ())
    ordered = sorted(found, key=lambda each: (each[1].rule is not None, each[0]))
    return [entry for _, entry in ordered]


def flag_entry(flag: str, value: Any) -> Entry:
    key = keys.SPELLINGS.get(flag, flag)
    return Entry(key, keys.WORKER[key], value, f"--{flag}")


def variable_entries(environment: Mapping[str, str]) -> list[Entry]:
    return [
        Entry(name, keys.VARIABLES.get(name, keys.OTHER_VARIABLE), value, f"${dotted((name,))}")
        for name, value in sorted(environment.items())
        if name.startswith(("TRTLLM_", "TLLM_")) and value
    ]


class _Walk:
    def __init__(self, table: keys.Table, report: Report, prefix: str) -> None:
        self._table, self._report, self._prefix = table, report, prefix
        self._sections = {key.partition(".")[0] for key in table if "." in key}
        self._unknown = 0

    def section(
        self, options: Mapping[str, Any], parent: str, path: tuple[str, ...]
    ) -> Iterator[tuple[bool, Entry]]:
        """Yields each entry, and whether it uses the key's current name."""
        for name, value in options.items():
            written = f"{parent}.{name}" if parent else name
            key, label = keys.SPELLINGS.get(written, written), self._prefix + dotted((*path, name))
            if value is None and key in keys.WHEN_NULL:
                key, value = keys.WHEN_NULL[key]
            if key in self._table:
                rule = None if value is None else self._table[key]
                yield key == written, Entry(key, rule, value, label)
            elif key not in self._sections and key not in keys.WRAPPERS:
                self._refuse_unknown(parent, name, label)
            elif value is None or value == {}:
                yield True, Entry(key, None, None, label)
            elif isinstance(value, dict):
                yield from self.section(value, "" if key in keys.WRAPPERS else key, (*path, name))
            else:
                fix = "write `key: value` lines below it, indented"
                self._report.add(
                    KeyResult.REFUSED, label, f"{shown(value)} is not a section; {fix}"
                )

    def _refuse_unknown(self, parent: str, name: str, label: str) -> None:
        # Finding a suggestion is slow, so this stops once there are too many to show.
        self._unknown += 1
        if self._unknown <= MAX_PROBLEMS_SHOWN + 1:
            near = self._nearest(parent, name)
            self._report.add(KeyResult.REFUSED, label, f"unknown key; did you mean {near}?")

    def _nearest(self, parent: str, name: str) -> str:
        """Suggests a key: a close sibling, else the same name elsewhere, else the most similar."""
        known = [*keys.SPELLINGS, *self._table, *self._sections]
        if "urls" in self._table:
            known += keys.GROUPS.values()
        everywhere = {key.rpartition(".")[2]: key for key in known}
        beside = {key.rpartition(".")[2]: key for key in known if key.rpartition(".")[0] == parent}
        for names, cutoff in ((beside, 0.85), (everywhere, 1.0), (beside, 0.6)):
            if near := nearest(name, names, cutoff):
                return names[near]
        return everywhere[nearest(name, everywhere, 0.0) or "model"]
