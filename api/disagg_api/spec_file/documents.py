"""Parses YAML as kubectl does, with limits on size and depth, and errors that name the line."""

# PyYAML's scanner has no type annotations.
# mypy: allow-untyped-calls

import re
from typing import Any

import yaml

from disagg_api.errors import ConfigError
from disagg_api.spec import KIND
from disagg_api.spec_file.problems import shown
from disagg_api.text_files import MAX_FILE_BYTES

MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_DIGITS = 100

_TAG = "tag:yaml.org,2002:"
# Where YAML needs a space, one that was copied from a web page would pass for text.
_PASTED_SPACE = re.compile(r"(^|^-|:)\xa0|\xa0$")
# PyYAML's errors that repeat a word of the file, which may be a key that needed quotes.
_REPEATS_A_WORD = re.compile(r"found (undefined alias|undefined tag handle|duplicate anchor)")
_QUOTE_IT = "put a value that starts with *, & or ! in quotes"
_FROM_TAB = re.compile(r"\t[\t ]*")


class _Loader(yaml.SafeLoader):
    """YAML as kubectl reads it, which is JSON's types alone, with limits and no repeated keys."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = self._characters = 0

    def scan_to_next_token(self) -> None:
        # PyYAML refuses every tab, though YAML and JSON allow those that do not indent a block.
        super().scan_to_next_token()
        while blank := _FROM_TAB.match(self.buffer, self.pointer):
            indents = self.allow_simple_key and not self.flow_level
            if indents and self.buffer[blank.end()] not in "#\n\0":
                raise _at(self.get_mark(), "a tab indents this line; use spaces")
            self.forward(len(blank[0]))
            super().scan_to_next_token()

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if _PASTED_SPACE.search(token.value):
            raise _at(token.start_mark, "this line has a no-break space; retype its spaces")
        return token

    def fetch_more_tokens(self) -> None:
        # The scanner reads ahead of `_count`, in a time that grows with the square of the depth.
        self._check_depth(self.flow_level - 1, self.get_mark())
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):
            raise _at(self.get_mark(), "a number or an escape is out of range; retype it") from None

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent) and event.anchor in self.anchors:
            self._count_expanded(self.anchors[event.anchor], self._depth, event.start_mark)
        else:
            self._count(getattr(event, "value", ""), self._depth, event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _count_expanded(self, node: yaml.Node, depth: int, mark: Any) -> None:
        if node.end_mark is None:
            raise _at(mark, "this alias refers to a section that contains it; remove it")
        if isinstance(node, yaml.ScalarNode):
            self._count(node.value, depth, mark)
            return
        self._count("", depth, mark)
        for item in node.value:
            for child in item if isinstance(item, tuple) else (item,):
                self._count_expanded(child, depth + 1, mark)

    def _check_depth(self, depth: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            raise _at(mark, f"values are nested over {MAX_DEPTH} deep; check the brackets")

    def _count(self, text: str, depth: int, mark: Any) -> None:
        self._values += 1
        self._characters += len(text)
        self._check_depth(depth, mark)
        if self._values > MAX_VALUES or self._characters > MAX_FILE_BYTES:
            raise _at(
                mark,
                f"over {MAX_VALUES} values or {MAX_FILE_BYTES >> 20} MiB, with aliases expanded; "
                f"use fewer aliases, or put the {KIND} in a file of its own",
            )

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        first_lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _at(key.start_mark, "a key must be text; fill in or quote any {{ template }}")
            if key.value in first_lines:
                raise _at(
                    key.start_mark,
                    f"{shown(key.value)} is already on line {first_lines[key.value]}; keep one",
                )
            first_lines[key.value] = key.start_mark.line + 1
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAG)
        try:
            # YAML 1.1 would read 2025-01-31 as a date, and 1:30 as 90.
            if kind in ("str", "timestamp", "value") or (
                kind in ("int", "float") and ":" in node.value
            ):
                # JSON escapes a character beyond U+FFFF as two halves.
                return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            if kind == "int" and len(node.value) > MAX_DIGITS:
                raise _at(node.start_mark, f"a number has over {MAX_DIGITS} digits; quote it")
            if kind in ("null", "bool", "int", "float", "seq", "map"):
                return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            raise _at(node.start_mark, f"this is not a valid {kind}; retype it") from None
        raise _at(node.start_mark, f"tags are not supported; remove this one, or {_QUOTE_IT}")


def _at(mark: Any, problem: str) -> ConfigError:
    return ConfigError(f"line {mark.line + 1}: {problem}")


def parse_yaml(text: str) -> list[Any]:
    text = _dedented(text)
    try:
        return list(yaml.load_all(text, _Loader))
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(
            f"line {line}: U+{error.character:04X} is not text; remove it, or save as UTF-8"
        ) from None
    except yaml.MarkedYAMLError as error:
        if fence := re.search(r"(?m)^```", text):
            line = text.count("\n", 0, fence.start()) + 1
            raise ConfigError(f"line {line}: this is Markdown; remove the ``` lines") from None
        if found := _REPEATS_A_WORD.search(f"{error.context} {error.problem}"):
            raise _at(error.problem_mark, f"{found[0]}; correct it, or {_QUOTE_IT}") from None
        start = error.context_mark
        context = f" ({error.context} from line {start.line + 1})" if start else ""
        raise _at(
            error.problem_mark,
            f"{error.problem}{context}; check the indentation, colons, quotes and brackets",
        ) from None


def _dedented(text: str) -> str:
    """Removes a common indent, as of text pasted from a page, `---` lines included."""
    lines = text.split("\n")
    content = [line for line in lines if line.strip()[:1] not in ("", "#")] or [""]
    margin = content[0].removesuffix(content[0].lstrip(" \t"))
    if all(line.startswith(margin) for line in content):
        return "\n".join(line.removeprefix(margin) for line in lines)
    return text
