"""Builds Lark grammars for llguidance from literals, free text and JSON schemas."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple, Self

from tokenizers import Tokenizer

from disagg_api.errors import Code, RequestError
from disagg_router.grammar.schemas import Schema

MAX_SOURCE_CHARS = 1 << 17
# A small model would otherwise write blank space until its tokens ran out.
JSON_OPTIONS: Any = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
SPACE = r"/[ \n]{1,4}/?"
_ANY = "/(?s:.*)/"


class Vocabulary(NamedTuple):
    size: int
    # The tokens that no text in a grammar matches, which must be named by their ids.
    special: Mapping[str, int]
    pattern: re.Pattern[str]

    @classmethod
    def of(cls, backend: Tokenizer) -> Self:
        special = {
            token.content: token_id
            for token_id, token in backend.get_added_tokens_decoder().items()
            # This is llguidance's own rule.
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        spellings = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
        return cls(backend.get_vocab_size(), special, re.compile(f"({spellings or '(?!)'})"))


class Lark:
    """Each method returns an expression, and keeps any rules that it needs."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._chars = vocabulary, 0
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, options: str = "") -> str:
        return self._named("r", body, options)

    def terminal(self, body: str) -> str:
        return self._named("T", body, "")

    def _named(self, prefix: str, body: str, options: str) -> str:
        self._chars += len(body)
        if self._chars > MAX_SOURCE_CHARS:
            problem = f"tools: their grammar has more than {MAX_SOURCE_CHARS} characters"
            fix = "send fewer of them, or simplify their schemas"
            raise RequestError(Code.INVALID_REQUEST, f"{problem}; {fix}", "tools")
        return self._names.setdefault((body, options), f"{prefix}{len(self._names)}")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        pieces = self._vocabulary.pattern.split(text)
        return " ".join(
            f"<[{self._vocabulary.special[piece]}]>" if index % 2 else quoted(piece)
            for index, piece in enumerate(pieces)
            if piece
        )

    def json(self, schema: Schema) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": JSON_OPTIONS}))

    def text(self, without: Iterable[str] = (), among: str = _ANY) -> str:
        """Returns a terminal for any text of the pattern `among` that has none of the markers."""
        markers = " | ".join(map(quoted, without))
        return self.terminal(f"{among} & ~({_ANY} ({markers}) {_ANY})" if markers else among)

    def through(self, text: str, marker: str) -> str:
        """Returns a terminal's text and then a marker. The lexer cannot end the one by itself."""
        first, *rest = self._vocabulary.pattern.split(marker)
        if not rest:
            return self.rule(f"{text} {quoted(marker)}", "[lazy]")
        head = self.terminal(f"{text} {quoted(first)}") if first else text
        return f"{head} {self.literal(''.join(rest))}"

    def ids_of(self, spellings: Iterable[str]) -> list[int]:
        """Of those that are special tokens."""
        special = self._vocabulary.special
        return [special[each] for each in spellings if each in special]

    def any_token(self, *but: int) -> str:
        """Unlike `<[*]>`, it leaves out the token that ends a grammar."""
        gaps = pairwise([-1, *sorted(but), self._vocabulary.size])
        return self.rule(f"<[{','.join(f'{a + 1}-{b - 1}' for a, b in gaps if b - a > 1)}]>")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
