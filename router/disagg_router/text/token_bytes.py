"""The bytes that each token adds to a text, which may be only part of a character."""

import re
from collections.abc import Callable

import tokenizers

from disagg_api.tokens.kimi import BYTE_SPELLINGS

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACEMENT = "\ufffd"
_ALPHABET = {spelling: byte for byte, spelling in BYTE_SPELLINGS.items()}


class TokenBytes(dict[int, bytes]):
    """Filled in as tokens are met. Unknown tokens add nothing, nor do special ones not `shown`."""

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
