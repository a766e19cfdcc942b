"""Turns one choice's tokens into text, holding back whatever may still change.

It goes token by token, so the text, and the token that ends it, do not depend on how the tokens
were grouped on their way here.
"""

import codecs
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import tokenizers

from disagg_api.tokens.kimi import BYTE_SPELLINGS


class Detokenizer:
    __slots__ = (
        "_filters",
        "_held",
        "_include_stop",
        "_min_tokens",
        "_partial_character",
        "_stop_initials",
        "_stop_strings",
        "_stop_token_ids",
        "_token_bytes",
        "stopped",
        "stopped_by",
        "token_count",
    )

    def __init__(
        self,
        token_bytes: Mapping[int, bytes],
        stop_strings: Sequence[str] = (),
        stop_token_ids: Collection[int] = (),
        min_tokens: int = 0,
        *,
        include_stop: bool = False,
    ) -> None:
        self._token_bytes = token_bytes
        self._stop_strings = tuple(stop_strings)
        self._filters = bool(stop_strings)
        self._stop_initials = {stop[0] for stop in stop_strings}
        self._stop_token_ids = stop_token_ids
        self._min_tokens = min_tokens
        self._include_stop = include_stop
        self._partial_character = b""
        # An end of the text that a stop string may yet grow from.
        self._held = ""
        # Tokens taken, up to and including the one that stopped the text.
        self.token_count = 0
        self.stopped = False
        # The stop string or token that it was.
        self.stopped_by: str | int | None = None

    def feed(self, token_ids: Iterable[int]) -> str:
        """Returns the text that is now certain, up to any stop token or string."""
        text = ""
        for token_id in token_ids:
            if self.stopped:
                break
            self.token_count += 1
            if token_id in self._stop_token_ids:
                return text + self._stop_at(token_id)
            data = self._partial_character + self._token_bytes[token_id]
            try:
                new, self._partial_character = data.decode(), b""
            except UnicodeDecodeError:
                new, used = codecs.utf_8_decode(data, "replace", False)
                self._partial_character = data[used:]
            text += self._release(new) if self._filters else new
        return text

    def flush(self) -> str:
        """Returns the held-back text, now that no token follows."""
        if self.stopped:
            return ""
        text = self._release(self._partial_character.decode(errors="replace")) + self._held
        self._partial_character, self._held = b"", ""
        return text

    def _stop_at(self, token_id: int) -> str:
        if self._include_stop:
            self._partial_character += self._token_bytes[token_id]
        text = self.flush()
        if not self.stopped:
            self.stopped, self.stopped_by = True, token_id
        return text

    def _release(self, new: str) -> str:
        if not self._held and self._stop_initials.isdisjoint(new):
            return new
        text = self._held + new
        if self.token_count > self._min_tokens and (found := self._find_stop(text)):
            start, stop = found
            self.stopped, self.stopped_by, self._held = True, stop, ""
            return text[:start] + (stop if self._include_stop else "")
        hold_from = self._find_possible_stop(text)
        self._held = text[hold_from:]
        return text[:hold_from]

    def _find_stop(self, text: str) -> tuple[int, str] | None:
        """Finds a stop that reaches into the new text. `min_tokens` has excused earlier ones."""
        old = len(self._held)
        found = [(text.find(s, max(0, old - len(s) + 1)), s) for s in self._stop_strings]
        return min((each for each in found if each[0] >= 0), default=None)

    def _find_possible_stop(self, text: str) -> int:
        for start, char in enumerate(text):
            if char in self._stop_initials:
                tail = text[start:]
                if any(stop != tail and stop.startswith(tail) for stop in self._stop_strings):
                    return start
        return len(text)


_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACEMENT = "\ufffd"
_ALPHABET = {spelling: byte for byte, spelling in BYTE_SPELLINGS.items()}


class TokenBytes(dict[int, bytes]):
    """A lazy table of each token's bytes. Unknown tokens, and special ones not `shown`, have
    none."""

    def __init__(self, backend: tokenizers.Tokenizer, shown: Callable[[str], bool]) -> None:
        super().__init__()
        self._shown = shown
        self._backend = backend
        # SentencePiece drops the space that starts a text, so tokens are decoded after another.
        self._lead = backend.encode("a", add_special_tokens=False).ids
        self._lead_chars = len(backend.decode(self._lead))

    def __missing__(self, token_id: int) -> bytes:
        spelling = self._backend.id_to_token(token_id)
        if spelling is None:
            return b""
        skip = not self._shown(spelling)
        text: str = self._backend.decode([*self._lead, token_id], skip_special_tokens=skip)[
            self._lead_chars :
        ]
        self[token_id] = _raw_bytes(spelling) if _REPLACEMENT in text else text.encode()
        return self[token_id]


def _raw_bytes(spelling: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(match[1])
    if all(char in _ALPHABET for char in spelling):
        return bytes(_ALPHABET[char] for char in spelling)
    # The token really holds a replacement character.
    return spelling.replace("\u2581", " ").encode()
