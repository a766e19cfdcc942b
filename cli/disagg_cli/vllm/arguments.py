"""Reads the arguments of `vllm serve` and its `--config` file, as vLLM's parser does."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from disagg_api.errors import ConfigError
from disagg_api.spec_file.documents import MAX_DEPTH
from disagg_api.spec_file.problems import MAX_PROBLEMS_SHOWN, dotted, nearest, refuse, shown
from disagg_cli.importer import values
from disagg_cli.importer.entries import Entry, entries_under, load_options, variable_entries
from disagg_cli.importer.report import KeyResult, Report
from disagg_cli.importer.rules import Maps, NoEffect, Refused, Table
from disagg_cli.importer.translation import nested
from disagg_cli.vllm.flags import FLAGS, LISTS, SHORT_FORMS, SWITCHES
from disagg_cli.vllm.shell import Unexpanded, part_of
from disagg_cli.vllm.values import json_or_text, mapping, structured

MAX_WORDS = 2000

_NAMES = {key.partition(".")[0] for key in (*FLAGS.table, *FLAGS.spellings, "config")}
# A word with a space, or a negative number, is a value.
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)
# What a word processor or a web page makes of dashes and quotes.
_TYPOGRAPHIC = tuple("\u2013\u2014\u2212\u2018\u2019\u201c\u201d")
_SECRETS = ("api_key", "hf_token")
# An import prints none of these values, so they may come from variables that it cannot see.
_NOT_IN_A_SPEC = (*_SECRETS, "ssl_certfile", "ssl_keyfile", "download_dir", "host", "port")


def _ways_to_write() -> dict[str, tuple[str, bool]]:
    """Returns each long name with its flag, and whether it turns that switch off."""
    ways = {name: (name, False) for name in _NAMES}
    for name in sorted(SWITCHES):
        ways[f"no_{name}"] = (name, True)
        verb, _, rest = name.partition("_")
        if inverse := {"enable": "disable", "disable": "enable"}.get(verb):
            ways.setdefault(f"{inverse}_{rest}", (name, True))
    return ways


_WAYS = _ways_to_write()


def as_flag(key: str) -> str:
    name, dot, rest = key.partition(".")
    return f"--{name.replace('_', '-')}{dot}{rest}"


def flag_named(written: str) -> str | None:
    """Returns the flag that a name stands for, given in full or in its short form."""
    way = _WAYS.get(written.removeprefix("--").replace("-", "_"))
    return way[0] if way else SHORT_FORMS.get(written)


class Option(NamedTuple):
    name: str
    value: Any
    label: str
    # The key inside the flag's JSON, for one such as `--speculative-config.method`.
    path: str = ""


@dataclass(frozen=True)
class Arguments:
    # Later ones win.
    options: Sequence[Option] = ()
    environment: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_words(cls, words: Sequence[str], environment: Mapping[str, str]) -> Self:
        """Takes what follows `vllm serve`. Raises ConfigError for flags that are not known."""
        if len(words) > MAX_WORDS:
            raise ConfigError(f"there are over {MAX_WORDS} arguments; check the command")
        for place, word in enumerate(words, 1):
            if word.startswith(_TYPOGRAPHIC):
                raise ConfigError(f"argument {place} starts with {word[0]}; retype it as -- or '")
        left, options, models, problems = deque(words), [], list[str](), list[str]()
        while left and len(problems) <= MAX_PROBLEMS_SHOWN:
            if not (word := left.popleft()).startswith("-"):
                models.append(word)
                continue
            try:
                options.append(_take_option(word, left))
            except ConfigError as error:
                problems.append(str(error))
                _take_values(left, len(left))
        if unknown := next((each for each in models[1:] if isinstance(each, Unexpanded)), None):
            problems.append(unknown.why)
        elif len(models) > 1:
            # It is not shown, since it may be the rest of a key that has a space.
            problems.append("a word besides the model follows no flag that takes it; remove it")
        refuse(problems)
        return cls([*options, *(Option("model", each, "MODEL") for each in models)], environment)

    @classmethod
    def of_file(cls, config: Mapping[str, Any]) -> Self:
        options, problems = [], list[str]()
        for key, value in config.items():
            written, _, path = key.partition(".")
            try:
                name, is_off = _resolve(f"--{written}", label := dotted(tuple(key.split("."))))
            except ConfigError as error:
                problems.append(str(error))
                if len(problems) > MAX_PROBLEMS_SHOWN:
                    break
                continue
            if is_off and values.word(value) not in ("true", "false"):
                problems.append(f"{label}: {shown(value)} is not a boolean; write true or false")
            elif not (is_off and values.word(value) == "false"):
                options.append(Option(name, False if is_off else value, label, path))
        refuse(problems)
        return cls(options)

    def entries(self, variables: Table, report: Report, prefix: str = "") -> list[Entry]:
        """Reads any `--config`, which the other options win over. Labels start with `prefix`."""
        files = [option for option in self.options if option.name == "config"]
        if len(files) > 1:
            raise ConfigError("--config: there are several; keep one")
        options = [each for file in files for each in _read_config(file.value)]
        options += [option for option in self.options if option.name != "config"]
        options = [option._replace(label=prefix + option.label) for option in options]
        return [
            *map(_with_known_value, variable_entries(self.environment, variables)),
            *(entry for option in _standing(options, report) for entry in _entries(option, report)),
        ]


def _with_known_value(variable: Entry) -> Entry:
    if not isinstance(variable.value, Unexpanded) or isinstance(variable.rule, NoEffect):
        return variable
    if any(variable.rule is FLAGS.table[name] for name in _SECRETS):
        return variable._replace(value="0")
    return variable._replace(rule=Refused(variable.value.why), value=True)


def _take_option(word: str, left: deque[str]) -> Option:
    if not _FLAG.fullmatch(word) or not re.fullmatch(r"[\w.+-]+", word.partition("=")[0]):
        # Only its start is shown, since the rest may be a key.
        start = re.split(r"[^\w-]", word)[0]
        raise ConfigError(f"{start}: write a flag and its value as two words, or as FLAG=VALUE")
    if level := re.fullmatch(r"-O(\w+)", word):
        word = f"-O={level[1]}"
    flag, equals, attached = word.partition("=")
    written, _, path = flag.partition(".")
    name, is_off = _resolve(written, label := flag)
    if name in SWITCHES:
        if equals or path:
            raise ConfigError(f"{label}: it takes no value; {as_flag(f'no_{name}')} turns it off")
        return Option(name, not is_off, label)
    given = (
        [part_of(word, attached)]
        if equals
        else _take_values(left, len(left) if name in LISTS else 1)
    )
    if name in _SECRETS and left and _may_be_a_key(left[0]):
        left.popleft()
        raise ConfigError(f"{label}: no known flag follows it; if that is a key, write {flag}=KEY")
    if not given and name != "hf_token":
        raise ConfigError(f"{label}: it needs a value")
    if name in LISTS:
        return Option(name, given, label, path)
    # As in vLLM, the text None stands for no value.
    value = True if not given else None if given[0] == "None" else given[0]
    return Option(name, value, label, path)


def _may_be_a_key(word: str) -> bool:
    """A random key may start with a dash, and must not be shown as an unknown flag."""
    return bool(re.match("-(?!-|O.$)", word)) and re.split("[=.]", word)[0] not in SHORT_FORMS


def _take_values(left: deque[str], most: int) -> list[str]:
    taken: list[str] = []
    while left and len(taken) < most and not _FLAG.fullmatch(left[0]):
        # After a list's first value, an unknown variable may as well hold more flags.
        if taken and isinstance(left[0], Unexpanded):
            break
        taken.append(left.popleft())
    return taken


def _resolve(written: str, label: str) -> tuple[str, bool]:
    """Finds a flag by its name, its short form, or a start that no other name has."""
    if written in SHORT_FORMS:
        return SHORT_FORMS[written], False
    name = written.removeprefix("--").replace("-", "_")
    if name in _WAYS:
        return _WAYS[name]
    starting = sorted(way for way in _WAYS if name and way.startswith(name))
    if len(starting) == 1:
        return _WAYS[starting[0]]
    near = starting[0] if starting else nearest(name, _WAYS, 0.6)
    fix = f"did you mean {as_flag(near)}?" if near else "remove it"
    raise ConfigError(f"{label}: unknown flag; {fix}")


def _read_config(path: Any) -> Sequence[Option]:
    if isinstance(path, Unexpanded):
        raise ConfigError(f"--config: {path.why}")
    config = load_options(Path(str(path)))
    try:
        options = Arguments.of_file(config).options
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    if any(option.name == "config" for option in options):
        raise ConfigError(f"{path}: config: one file cannot name another; join them")
    return options


def _standing(options: Sequence[Option], report: Report) -> list[Option]:
    """Keeps the last of each flag. As in vLLM, a flag's single keys replace its whole JSON."""
    winners = {(option.name, option.path): option for option in options}
    keyed = {option.name: option for option in options if option.path}
    standing = []
    for option in options:
        winner = winners[option.name, option.path]
        winner = winner if option.path else keyed.get(option.name, winner)
        if winner is option:
            standing.append(option)
        elif winner.label != option.label:
            report.add(KeyResult.NO_EFFECT, option.label, f"{winner.label} takes its place")
    return standing


def _entries(option: Option, report: Report) -> list[Entry]:
    name, value, label, path = option
    given = value if isinstance(value, list) else [value]
    unset = next((each for each in given if isinstance(each, Unexpanded)), None)
    if unset and name in _NOT_IN_A_SPEC:
        value = "0"
    elif unset and not isinstance(FLAGS.table.get(name), NoEffect):
        return [Entry(name, Refused(unset.why), True, label)]
    if path:
        rule = FLAGS.table.get(name)
        if isinstance(rule, NoEffect | Refused):
            return [Entry(f"{name}.{path}", rule, {path: value}, label)]
        is_too_deep = path.count(".") > MAX_DEPTH
        if isinstance(rule, Maps) and rule.read is mapping and not is_too_deep:
            return [
                Entry(f"{name}.{path}", Maps(f"{rule.field}.{path}", json_or_text), value, label)
            ]
        if name not in FLAGS.sections or is_too_deep:
            return [Entry(name, Refused(f"{as_flag(name)} has no such key"), True, label)]
        ((key, value),) = nested({path: value}).items()
        found = entries_under(name, key, value, label, FLAGS, report)
        return [each._replace(key=each.key + path.removeprefix(key)) for each in found]
    if name in FLAGS.sections:
        try:
            value = structured(value)
        except ValueError as error:
            return [Entry(name, Refused(f"this {error}"), True, label)]
        if not isinstance(value, dict | None):
            return [Entry(name, Refused('this is not JSON such as {"key": 1}'), True, label)]
    return entries_under("", name, value, label, FLAGS, report)
