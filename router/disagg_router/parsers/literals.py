"""Reads JSON and Python literals as they arrive, and writes them as JSON.

Numbers keep their spelling. The slips that have only one reading are mended: a raw line break in a
string, a trailing comma, and Python's quotes and constants in JSON or JSON's constants in Python.
"""

import json
import math
import re
from collections.abc import Callable

from disagg_router.parsers.scanner import MalformedError, Scanner, Steps, Write

MAX_DEPTH = 32
MAX_NUMBER_CHARS = 256

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"[-+.\w]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# Short cuts for plain JSON, which matter when much text is parsed at once.
_PLAIN_TEXT = r'"[^"\\\x00-\x1f]*"'
_PLAIN = rf"{_PLAIN_TEXT}|true|false|null|-?(?:0|[1-9][0-9]{{0,31}})(?:\.[0-9]{{1,32}})?"
_PLAIN_ITEM = re.compile(rf"\s*({_PLAIN})\s*,(?=\s*[^\s\])])")
_PLAIN_VALUE = re.compile(rf"\s*({_PLAIN})(?=\s*[,\]}}])")
_PLAIN_KEY = re.compile(rf"({_PLAIN_TEXT})\s*:")
_PLAIN_ESCAPED = re.compile(r'(?:\\["\\bfnrt][^"\\\x00-\x1f]*)+')
_HEX = re.compile("[0-9a-fA-F]+")
_ESCAPES = dict(zip("\"'\\bfnrt", "\"'\\\b\f\n\r\t", strict=True))
_JSON_ESCAPES = _ESCAPES | {"/": "/"}
_PYTHON_ESCAPES = _ESCAPES | {"a": "\a", "v": "\v", "\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    """Returns the inside of a JSON string."""
    return json.encoder.encode_basestring(text)[1:-1]


def read_value(
    scanner: Scanner, write: Write, *, python: bool = False, depth: int = 1
) -> Steps[None]:
    if depth > MAX_DEPTH:
        raise MalformedError
    if plain := scanner.match(_PLAIN_VALUE):
        write(plain[1])
        return
    yield from scanner.space()
    match (yield from scanner.peek(*"{[(\"'")):
        case "{":
            yield from read_open_object(scanner, write, python=python, depth=depth)
            write("}")
        case "[" | "(":
            yield from _read_list(scanner, write, python, depth)
        case '"' | "'":
            write('"')
            yield from read_string(scanner, lambda text: write(escaped(text)), python=python)
            write('"')
        case _:
            write(_scalar((yield from scanner.run(_WORD))))


def read_open_object(
    scanner: Scanner, write: Write, *, python: bool = False, depth: int = 0
) -> Steps[None]:
    """Reads an object, and writes all of it but the closing brace."""
    members = Members(write)

    def read_member() -> Steps[None]:
        if plain := scanner.match(_PLAIN_KEY):
            members.add(plain[1][1:-1])
        else:
            members.add((yield from read_text(scanner, python=python)))
            yield from scanner.expect(":")
        yield from read_value(scanner, write, python=python, depth=depth + 1)

    yield from scanner.expect("{")
    write("{")
    yield from read_items(scanner, read_member, "}")


class Members:
    """Writes an object's keys. One that comes twice would give it two readings."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self.keys: set[str] = set()

    def add(self, key: str) -> None:
        if key in self.keys:
            raise MalformedError
        self._write(f'{", " if self.keys else ""}"{escaped(key)}": ')
        self.keys.add(key)


def read_items(scanner: Scanner, read_item: Callable[[], Steps[None]], end: str) -> Steps[int]:
    """Reads items with commas between them, and the closing bracket. Returns the commas' count."""
    commas = 0
    while True:
        yield from scanner.space()
        if (yield from scanner.take(end)):
            return commas
        yield from read_item()
        if (yield from scanner.expect(",", end)) == end:
            return commas
        commas += 1


def read_text(scanner: Scanner, *, python: bool = False) -> Steps[str]:
    pieces: list[str] = []
    yield from read_string(scanner, pieces.append, python=python)
    return "".join(pieces)


def read_string(scanner: Scanner, write: Write, *, python: bool) -> Steps[None]:
    quote = yield from scanner.expect('"', "'", *(('"""', "'" * 3) if python else ()))
    python = python or quote == "'"
    # In JSON, `\d` shows that backslashes were not escaped. So `\n` beside it has two readings.
    has_escapes = has_strays = False
    while (yield from scanner.until((quote, "\\"), write)) == "\\":
        if quote == '"' and not has_strays and (plain := scanner.match(_PLAIN_ESCAPED)):
            write(json.loads(f'"{plain[0]}"'))
            has_escapes = True
            continue
        letter = (yield from scanner.characters(2))[1]
        text = yield from _unescaped(scanner, letter, python)
        has_escapes, has_strays = has_escapes or text is not None, has_strays or text is None
        if has_escapes and has_strays and not python:
            raise MalformedError
        write("\\" + letter if text is None else text)
    yield from scanner.expect(quote)


def _unescaped(scanner: Scanner, letter: str, python: bool) -> Steps[str | None]:
    if python and letter in "01234567N":
        raise MalformedError
    if letter not in (_HEX_DIGITS if python else "u"):
        return (_PYTHON_ESCAPES if python else _JSON_ESCAPES).get(letter)
    code = yield from _hex(scanner, _HEX_DIGITS[letter])
    if 0xD800 <= code < 0xDC00 and (yield from scanner.take("\\u")):
        if not 0xDC00 <= (low := (yield from _hex(scanner, 4))) < 0xE000:
            raise MalformedError
        code = 0x10000 + (code - 0xD800) * 0x400 + low - 0xDC00
    if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
        raise MalformedError
    return chr(code)


def _hex(scanner: Scanner, count: int) -> Steps[int]:
    if not _HEX.fullmatch(digits := (yield from scanner.characters(count))):
        raise MalformedError
    return int(digits, 16)


def _read_list(scanner: Scanner, write: Write, python: bool, depth: int) -> Steps[None]:
    is_tuple, count = (yield from scanner.expect("[", "(")) == "(", 0

    def read_item() -> Steps[None]:
        nonlocal count
        write(", " if count else "")
        count += 1
        if not is_tuple and depth < MAX_DEPTH:
            items = iter(lambda: scanner.match(_PLAIN_ITEM), None)
            write("".join(f"{item[1]}, " for item in items))
        return read_value(scanner, write, python=python, depth=depth + 1)

    write("[")
    commas = yield from read_items(scanner, read_item, ")" if is_tuple else "]")
    if is_tuple and count and not commas:
        raise MalformedError  # `(1)` is no tuple.
    write("]")


def _scalar(word: str) -> str:
    word = _CONSTANTS.get(word, word)
    is_number = len(word) <= MAX_NUMBER_CHARS and _NUMBER.fullmatch(word)
    if not (math.isfinite(float(word)) if is_number else word in _CONSTANTS.values()):
        raise MalformedError
    return word
