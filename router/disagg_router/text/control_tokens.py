"""Keeps the control tokens that are typed in untrusted text from becoming real ones.

Before a chat is rendered, each such spelling gets a mark after its first character, so that it no
longer matches. A second tokenizer, which shares the first's vocabulary, drops the marks once it has
found the template's own control tokens. A chat with no such spelling is not touched.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from disagg_router.validation import invalid

# Digits come unchanged through any filter of a template's, such as `tojson` or `upper`.
_MARK = f"{secrets.randbelow(10**14):014}"
# Each mark makes the text longer.
MAX_SPELLED_TOKENS = 1 << 15
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_BARRED = re.compile(r"[|｜]\w")
# An assistant's and the system's own words may hold markup on purpose.
_TRUSTED_ROLES, _TRUSTED_FIELDS = ("system", "assistant"), ("content", "reasoning_content")


class ControlTokens:
    def __init__(self, backend: Tokenizer, is_markup: Callable[[str], bool]) -> None:
        """Some models' turn markers are added tokens that are not special, as are some words."""
        self._backend = backend
        self._added = dict(sorted(backend.get_added_tokens_decoder().items()))
        controls = [
            token
            for token in self._added.values()
            if token.special
            or _BARRED.search(token.content)
            or (_BRACKETED.fullmatch(token.content) and is_markup(token.content))
        ]
        self.spellings = {token.content for token in controls if len(token.content) > 1}
        # The template may put another message's text right after a part of a spelling.
        self.beginnings = {each[:n] for each in self.spellings for n in range(1, len(each))}
        self.longest = max(map(len, self.spellings), default=0)
        self.pattern = re.compile(
            "|".join(
                f"{re.escape(first)}(?={_trie(each[1:] for each in group)})"
                for first, group in groupby(sorted(self.spellings), lambda each: each[0])
            )
            or "(?!)"
        )
        # These are matched after normalization, which may make them of other characters.
        loose = any(token.normalized for token in controls)
        self.has_look_alikes = loose and _composes(backend)

    def escape_chat(
        self, variables: Mapping[str, Any], *, trusts_markup: bool = True
    ) -> dict[str, Any]:
        """Marks the control tokens in a chat's untrusted text. Raises RequestError."""
        escape = _Escaper(self)
        messages, has_begun = [], False
        for message in variables["messages"]:
            # Agents quote files and a repository's state in their later system messages.
            is_trusted = trusts_markup and not (has_begun and message["role"] == "system")
            messages.append(escape.message(message) if is_trusted else escape.value(message))
            has_begun |= message["role"] != "system"
        return {
            **variables,
            "messages": messages,
            "tools": escape.value(variables["tools"]),
            "documents": escape.value(variables["documents"]),
        }

    def encoder_for(self, text: str) -> tuple[Tokenizer, Mapping[int, int]]:
        """Returns the tokenizer for this text, and a map from its added tokens' ids to the real."""
        return self._unmarking if _MARK in text else (self._backend, {})

    @cached_property
    def _unmarking(self) -> tuple[Tokenizer, dict[int, int]]:
        source, steps = self._backend, [normalizers.Replace(_MARK, "")]
        twin = Tokenizer(source.model)
        twin.normalizer = normalizers.Sequence(
            steps if source.normalizer is None else [*steps, source.normalizer]
        )
        twin.pre_tokenizer = source.pre_tokenizer
        twin.add_tokens(
            [
                AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized and token.content not in self.spellings,
                )
                for token in self._added.values()
            ]
        )
        ids = {twin.token_to_id(token.content) or 0: real for real, token in self._added.items()}
        return twin, {own: real for own, real in ids.items() if own != real}


class _Escaper:
    def __init__(self, tokens: ControlTokens) -> None:
        self._tokens, self._count = tokens, 0

    def message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        trusted = _TRUSTED_FIELDS if message["role"] in _TRUSTED_ROLES else ()
        return {k: v if k in trusted else self.value(v) for k, v in message.items()}

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._key(key): self.value(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.value(each) for each in value]
        return self._text(value) if isinstance(value, str) else value

    def _key(self, key: str) -> str:
        """Some templates write a schema's keys as tags."""
        return _MARK + key if f"<{key}>" in self._tokens.spellings else self._text(key)

    def _text(self, text: str) -> str:
        text, count = self._tokens.pattern.subn(rf"\g<0>{_MARK}", text, MAX_SPELLED_TOKENS + 1)
        self._count += count
        if self._count > MAX_SPELLED_TOKENS:
            raise invalid("messages", f"they spell out over {MAX_SPELLED_TOKENS} control tokens")
        end = len(text.rstrip())
        for start in range(end - 1, max(-1, end - self._tokens.longest), -1):
            if text[start:end] in self._tokens.beginnings:
                text = text[: start + 1] + _MARK + text[start + 1 :]
                break
        # Any mark will do, since the second tokenizer matches before it normalizes.
        return (
            text[:1] + _MARK + text[1:]
            if self._tokens.has_look_alikes and not text.isascii()
            else text
        )


def without_marks(text: str) -> str:
    return text.replace(_MARK, "")


def _composes(backend: Tokenizer) -> bool:
    """Whether its normalizer turns look-alikes into ASCII, as NFKC does."""
    return backend.normalizer is not None and "<" in backend.normalizer.normalize_str("\uff1c")


def _trie(spellings: Iterable[str]) -> str:
    """A pattern for sorted spellings, which costs no more for a thousand of them than for one."""
    branches = []
    for first, group in groupby(spellings, lambda each: each[:1]):
        if not first:
            return ""
        branches.append(re.escape(first) + _trie(each[1:] for each in group))
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
