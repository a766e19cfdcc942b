"""Finds vLLM's command in a launch script or in pasted text. Nothing in it is run."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from disagg_api.errors import ConfigError
from disagg_api.text_files import MAX_FILE_BYTES

# The words that vLLM's arguments follow: its command, its module or its image.
_PROGRAM = r"vllm\s+serve|vllm\.entrypoints\.openai\.api_server|vllm/vllm-openai[\w:.@-]*"
_HAS_PROGRAM = re.compile(rf"(?m)^[^#\n]*?(?<![\w-])(?:{_PROGRAM})(?!\S)")
_IS_PROGRAM = re.compile(rf"(?:\S*/)?(?:{_PROGRAM})")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)

# Pasted text often has spaces after a line's backslash.
_CONTINUATION = r"\\[^\S\n]*(?:\n|\Z)"
_EXPANSION = r"\$\{[^{}\n]*\}|\$\([^()\n]*\)|\$[\w@*]+|`[^`\n]+`"
_PLACEHOLDER = r"<[\w.-]+>"
_PIECE = re.compile(
    rf"""(?P<continuation>{_CONTINUATION})|'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*+)"|"""
    rf"""\\(?P<escaped>.)|(?P<expansion>{_EXPANSION}|{_PLACEHOLDER})|"""
    r"""(?P<plain>[^\s'";&|><\\$`]+|[<$`])""",
    re.DOTALL,
)
_IN_DOUBLE_QUOTES = re.compile(rf'\\\n|\\([$`"\\])|({_EXPANSION})')
_BLANK = re.compile(rf"(?:[^\S\n]|{_CONTINUATION})++|#[^\n]*|[0-9&]?>>?&?[^\S\n]*[^\s;&|]*")
_END = re.compile(r"[\n;&|]")


class Unexpanded(str):
    """A word with a variable, a command or a <placeholder> whose value the text does not give."""

    __slots__ = ()

    @property
    def variable(self) -> str:
        found = re.search(f"{_EXPANSION}|{_PLACEHOLDER}", self)
        return found[0] if found else "a variable"


class Command(NamedTuple):
    arguments: list[str]
    # The variables that the text sets before it.
    environment: dict[str, str]


def has_command(text: str) -> bool:
    return bool(_HAS_PROGRAM.search(text)) and not re.search(r"(?m)^ *apiVersion:", text)


def command_in(text: str) -> Command:
    shell, found = _Shell(text), list[Command]()
    for words in shell.commands():
        if found and words[0].startswith("--"):
            raise ConfigError(
                f"line {shell.line} starts with a flag; end the line before it with a backslash"
            )
        start = _after_program(words)
        for word in words[:start]:
            if assignment := ASSIGNMENT.fullmatch(word):
                shell.assign(assignment[1], type(word)(assignment[2]))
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
        self._used: set[str] = set()

    @property
    def line(self) -> int:
        return self._text.count("\n", 0, self._command_at) + 1

    def environment(self) -> dict[str, str]:
        """Leaves out the script's own variables, which it has put into its commands."""
        own = {name for name in self._used if not name.startswith("VLLM_")}
        return {name: value for name, value in self._variables.items() if name not in own}

    def assign(self, name: str, value: str) -> None:
        # Branches are not followed, so a variable with two values has neither.
        differs = self._variables.get(name, value) != value
        self._variables[name] = Unexpanded(f"${name}") if differs else value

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
            else:
                words += self._words()
        if words:
            yield words

    def _words(self) -> list[str]:
        """Reads one word, which is several or none if it is a variable with no quotes."""
        parts: list[str] = []
        kinds = set()
        while piece := _PIECE.match(self._text, self._at):
            self._at, kind = piece.end(), piece.lastgroup or ""
            kinds.add(kind)
            if kind == "double":
                parts += self._unquote(piece[kind])
            elif kind != "continuation":
                parts.append(self._expand(piece[kind]) if kind == "expansion" else piece[kind])
        if self._text.startswith(("'", '"'), self._at):
            raise ConfigError(f"line {self.line}: a quote in this command is never closed")
        word = "".join(parts)
        if any(isinstance(part, Unexpanded) for part in parts):
            return [Unexpanded(word)]
        return word.split() if kinds == {"expansion"} else [word]

    def _unquote(self, text: str) -> Iterator[str]:
        at = 0
        for special in _IN_DOUBLE_QUOTES.finditer(text):
            yield text[at : special.start()]
            yield self._expand(special[2]) if special[2] else special[1] or ""
            at = special.end()
        yield text[at:]

    def _expand(self, expansion: str) -> str:
        name = expansion.strip("${}")
        if name not in self._variables:
            return Unexpanded(expansion)
        self._used.add(name)
        value = self._variables[name]
        self._expanded_chars += len(value)
        if self._expanded_chars > MAX_FILE_BYTES:
            raise ConfigError(f"variables expand to over {MAX_FILE_BYTES >> 20} MiB; use fewer")
        return value
