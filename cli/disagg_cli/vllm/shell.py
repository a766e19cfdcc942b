"""Finds vLLM's command in a launch script or in pasted text. Nothing in it is run."""

import re
from collections.abc import Iterator
from typing import NamedTuple, Self

from disagg_api.errors import ConfigError
from disagg_api.spec_file.problems import shown
from disagg_api.text_files import MAX_FILE_BYTES

# The words that vLLM's arguments follow: its command, its module or its image.
_PROGRAM = r"vllm\s+serve|vllm\.entrypoints\.openai\.api_server|vllm/vllm-openai[\w:.@-]*"
_HAS_PROGRAM = re.compile(rf"(?m)^[^#\n]*?(?<![\w-])(?:{_PROGRAM})(?!\S)")
_IS_PROGRAM = re.compile(rf"(?:\S*/)?(?:{_PROGRAM})")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
# Docker and systemd put these before an assignment.
_SETS = re.compile(r"(?:--env=|Environment=)?([A-Za-z_]\w*)(\+?)=(.*)", re.ASCII | re.DOTALL)
_ARRAY = re.compile(r"([A-Za-z_]\w*)(\+?)=\(", re.ASCII)
_WHOLE_ARRAY = re.compile(r'"?\$\{(\w+)\[@\]\}"?(?![^\s;&|)])')
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:(:?)-([^$`'\"]*))?\}")
_ENVIRONMENT_FILE = re.compile(r"--env-file(=.*)?|EnvironmentFile=.*")

# Pasted text often has spaces after a line's backslash.
_CONTINUATION = r"\\[^\S\n]*(?:\n|\Z)"
_EXPANSION = r"\$\{[^{}\n]*\}|\$\((?:[^()\n]|\([^()\n]*\))*+\)|\$[\w@*]+|`[^`\n]+`"
_PLACEHOLDER = r"<[\w.-]+>"
_PIECE = re.compile(
    rf"""(?P<continuation>{_CONTINUATION})|'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*+)"|"""
    rf"""\\(?P<escaped>.)|(?P<expansion>{_EXPANSION}|{_PLACEHOLDER})|"""
    r"""(?P<plain>[^\s'";&|><\\$`)]+|[<$`])""",
    re.DOTALL,
)
_IN_DOUBLE_QUOTES = re.compile(rf'\\\n|\\([$`"\\])|({_EXPANSION})')
_BLANK = re.compile(rf"(?:[^\S\n]|{_CONTINUATION})++|#[^\n]*|[0-9&]?>>?&?[^\S\n]*[^\s;&|]*")
_END = re.compile(r"[\n;&|)]")


class Unexpanded(str):
    """A word with a variable, a command or a <placeholder> whose value the text does not give."""

    why: str

    def __new__(cls, text: str, why: str) -> Self:
        word = super().__new__(cls, text)
        word.why = why
        return word


def part_of(word: str, part: str) -> str:
    """Keeps a part of a word unexpanded if the word is."""
    return Unexpanded(part, word.why) if isinstance(word, Unexpanded) else part


def _unknown(expansion: str, name: str = "") -> Unexpanded:
    if name.isidentifier():
        why = f"is not set in the script; add a line {name}=VALUE above the command"
    elif name or expansion.strip("${}") in ("@", "*"):
        why = "comes from the script's arguments; write them in its place"
    elif expansion.startswith("<"):
        why = "is a placeholder; write the value in its place"
    else:
        why = "takes a shell to work out, and none is run; write the result in its place"
    return Unexpanded(expansion, f"{shown(expansion)} {why}")


def _changing(name: str) -> Unexpanded:
    why = "is changed in the script, whose branches and loops are not followed"
    return Unexpanded(f"${name}", f"${name} {why}; set it once, to the value that you want")


class Command(NamedTuple):
    arguments: list[str]
    # The variables that the text sets before it.
    environment: dict[str, str]


def has_command(text: str) -> bool:
    return bool(_HAS_PROGRAM.search(text)) and not re.search(r"(?m)^ *apiVersion:", text)


def command_in(text: str) -> Command:
    shell, found = _Shell(text), list[Command]()
    for words in shell.commands():
        if found and re.match("--?[A-Za-z]", words[0]):
            raise ConfigError(
                f"line {shell.line} starts with a flag; end the line before it with a backslash, "
                "and put no comment or empty line between them"
            )
        if words[0] == "echo":
            continue
        start = _after_program(words)
        if not found:
            _take_variables(words[:start], shell)
        if start is not None and words[start:]:
            found.append(Command(words[start:], shell.environment()))
        if len(found) > 1:
            raise ConfigError(
                "there are several vLLM commands; keep one. For a prefill and a decode server, "
                "give a file of each to --prefill and --decode"
            )
    if not found:
        raise ConfigError(
            "no `vllm serve` outside quotes has arguments; give the command by itself"
        )
    return found[0]


def _take_variables(words: list[str], shell: "_Shell") -> None:
    for before, word in zip(["", *words], words, strict=False):
        if _ENVIRONMENT_FILE.fullmatch(word):
            # It may have VLLM_API_KEY, without which the server would be open.
            raise ConfigError(
                f"line {shell.line}: a file of variables is not read; put its NAME=VALUE lines "
                "above the command instead"
            )
        if sets := _SETS.fullmatch(word):
            shell.assign(sets[1], _changing(sets[1]) if sets[2] else part_of(word, sets[3]))
        elif before in ("for", "read") and word.isidentifier():
            shell.assign(word, _changing(word))
        elif before == "unset":
            shell.unset(word)
        elif before in ("-e", "--env") and word.isupper() and word.isidentifier():
            shell.assign(word, shell.expand(f"${word}"))


def _after_program(words: list[str]) -> int | None:
    ends = [
        index + count
        for index in range(len(words))
        for count in (1, 2)
        if len(its := words[index : index + count]) == count
        and _IS_PROGRAM.fullmatch(" ".join(its))
    ]
    return max(ends, default=None)


class _Shell:
    """Splits text into commands and words, by a shell's rules for quotes and variables."""

    def __init__(self, text: str) -> None:
        self._text, self._at, self._command_at, self._expanded_chars = text, 0, 0, 0
        self._variables: dict[str, str] = {}
        self._arrays: dict[str, list[str]] = {}
        self._used: set[str] = set()

    @property
    def line(self) -> int:
        return self._text.count("\n", 0, self._command_at) + 1

    def environment(self) -> dict[str, str]:
        """Leaves out the script's own variables, which it has put into its commands."""
        own = {name for name in self._used if not name.startswith(("VLLM_", "HF_TOKEN"))}
        return {name: value for name, value in self._variables.items() if name not in own}

    def assign(self, name: str, value: str) -> None:
        # Branches are not followed, so a variable with two values has neither.
        differs = self._variables.get(name, value) != value
        self._variables[name] = _changing(name) if differs else value

    def unset(self, name: str) -> None:
        if name in self._variables:
            self._variables[name] = _changing(name)

    def commands(self) -> Iterator[list[str]]:
        words: list[str] = []
        while self._at < len(self._text):
            if blank := _BLANK.match(self._text, self._at):
                self._at = blank.end()
            elif _END.match(self._text, self._at):
                if words:
                    yield words
                words, self._at = [], self._at + 1
                self._command_at = self._at
            elif array := _ARRAY.match(self._text, self._at):
                self._at, name = array.end(), array[1]
                items = self._items()
                self._arrays[name] = (
                    [_changing(name)] if array[2] or name in self._arrays else items
                )
            else:
                words += self._words()
        if words:
            yield words

    def _items(self) -> list[str]:
        """Reads an array's words, up to its closing bracket."""
        items: list[str] = []
        while self._at < len(self._text):
            if blank := _BLANK.match(self._text, self._at):
                self._at = blank.end()
            elif end := _END.match(self._text, self._at):
                self._at = end.end()
                if end[0] == ")":
                    break
            else:
                items += self._words()
        return items

    def _words(self) -> list[str]:
        """Reads one word, which is several or none if it is an array or a variable in no quotes."""
        if (array := _WHOLE_ARRAY.match(self._text, self._at)) and array[1] in self._arrays:
            self._at, items = array.end(), self._arrays[array[1]]
            self._count(sum(len(item) + 1 for item in items))
            return items
        parts: list[str] = []
        kinds = set()
        while piece := _PIECE.match(self._text, self._at):
            self._at, kind = piece.end(), piece.lastgroup or ""
            kinds.add(kind)
            if kind == "double":
                parts += self._unquote(piece[kind])
            elif kind != "continuation":
                parts.append(self.expand(piece[kind]) if kind == "expansion" else piece[kind])
        if self._text.startswith(("'", '"'), self._at):
            raise ConfigError(f"line {self.line}: a quote in this command is never closed")
        word = "".join(parts)
        if unknown := next((part for part in parts if isinstance(part, Unexpanded)), None):
            return [part_of(unknown, word)]
        return word.split() if kinds == {"expansion"} else [word]

    def _unquote(self, text: str) -> Iterator[str]:
        at = 0
        for special in _IN_DOUBLE_QUOTES.finditer(text):
            yield text[at : special.start()]
            yield self.expand(special[2]) if special[2] else special[1] or ""
            at = special.end()
        yield text[at:]

    def expand(self, expansion: str) -> str:
        """A default, as in `${NAME:-2}`, applies unless the text has set the variable."""
        if not (variable := _VARIABLE.fullmatch(expansion)):
            return _unknown(expansion)
        name, default = variable[1] or variable[2], variable[4]
        value = self._variables.get(name)
        if value is None or (variable[3] and not value):
            return _unknown(expansion, name) if default is None else default
        self._used.add(name)
        self._count(len(value))
        return value

    def _count(self, chars: int) -> None:
        self._expanded_chars += chars
        if self._expanded_chars > MAX_FILE_BYTES:
            raise ConfigError(f"variables expand to over {MAX_FILE_BYTES >> 20} MiB; use fewer")
