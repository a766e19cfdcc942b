"""Builds Kimi's tokenizer from its `tiktoken.model`, without running the checkpoint's Python.

That file only ranks byte strings. How text is cut into words, and how many special tokens follow
the ranks, are facts of the family, and so they are stated here.
"""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from disagg_api.errors import ConfigError

RANKS_FILE = "tiktoken.model"
# As tokenizer_config.json names it. Other families' ranks go with other word patterns.
TOKENIZER_CLASS = "TikTokenTokenizer"
MAX_RANKS_BYTES = 32 << 20
MAX_TOKEN_BYTES = 1024

_SPECIAL_TOKENS = 256
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORD_PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def _byte_spellings() -> dict[int, str]:
    """Byte-level BPE spells printable bytes as themselves and the rest, in order, from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    return {byte: chr(byte) for byte in printable} | {
        byte: chr(0x100 + index) for index, byte in enumerate(others)
    }


BYTE_SPELLINGS = _byte_spellings()


def load_kimi_tokenizer(path: Path, added_tokens: Mapping[str, Mapping[str, Any]]) -> Tokenizer:
    """`added_tokens` is tokenizer_config.json's `added_tokens_decoder`."""
    ranks = _read_ranks(path)
    tokenizer = Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    special_ids = range(len(ranks), len(ranks) + _SPECIAL_TOKENS)
    tokenizer.add_tokens([_special(token_id, added_tokens) for token_id in special_ids])
    for token_id, token in added_tokens.items():
        if tokenizer.token_to_id(token["content"]) != int(token_id):
            raise ConfigError(
                f"model.name: tokenizer_config.json gives {token['content']!r} the id {token_id}, "
                f"which does not fit the {len(ranks)} ranks in {path}; replace both files"
            )
    return tokenizer


def _special(token_id: int, named: Mapping[str, Mapping[str, Any]]) -> AddedToken:
    token = named.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
    return AddedToken(token["content"], special=token.get("special", True), normalized=False)


def _read_ranks(path: Path) -> dict[str, int]:
    def damaged(problem: str) -> ConfigError:
        return ConfigError(f"model.name: {path} {problem}; download it again")

    if path.stat().st_size > MAX_RANKS_BYTES:
        raise damaged(f"is over {MAX_RANKS_BYTES >> 20} MiB")
    ranks = {}
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            token = base64.b64decode(encoded, validate=True)
            ranks[token.decode("latin-1").translate(BYTE_SPELLINGS)] = int(rank)
        except ValueError:
            raise damaged(f"has no base64 token and rank on line {number}") from None
        if len(token) > MAX_TOKEN_BYTES:
            raise damaged(f"has a token of over {MAX_TOKEN_BYTES} bytes on line {number}")
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise damaged("does not number its tokens from 0 without a gap")
    if not ranks.keys() >= set(BYTE_SPELLINGS.values()):
        raise damaged("lacks a token for some byte")
    return ranks


def _merges(ranks: Mapping[str, int]) -> list[tuple[str, str]]:
    """Derives BPE merges from tiktoken ranks: every split of a token, at that token's rank."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
