"""The bytes that each token adds to a text, which may be only part of a character."""

import re

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACEMENT = "\ufffd"


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves and the rest, in order, from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }


_ALPHABET = _byte_level_alphabet()


class TokenBytes(dict[int, bytes]):
    """Filled in as tokens are met. Special and unknown tokens add nothing."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__()
        self._backend = backend
        # SentencePiece drops the space that starts a text, so tokens are decoded after another.
        self._lead = backend.encode("a", add_special_tokens=False).ids
        self._lead_chars = len(backend.decode(self._lead))

    def __missing__(self, token_id: int) -> bytes:
        spelling = self._backend.id_to_token(token_id)
        if spelling is None:
            return b""
        text: str = self._backend.decode([*self._lead, token_id])[self._lead_chars :]
        self[token_id] = _raw_bytes(spelling) if _REPLACEMENT in text else text.encode()
        return self[token_id]


def _raw_bytes(spelling: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(match[1])
    if all(char in _ALPHABET for char in spelling):
        return bytes(_ALPHABET[char] for char in spelling)
    # The token really holds a replacement character.
    return spelling.replace("\u2581", " ").encode()
