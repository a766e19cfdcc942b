"""vLLM's /tokenize and /detokenize."""

from typing import TypeAlias

import orjson
from pydantic import Field

from disagg_router.protocols.messages import Chat
from disagg_router.protocols.openai import TokenId
from disagg_router.text.tokenizer import Tokenizer
from disagg_router.validation import StrictModel, parse

# The most tokens that /tokenize counts, unless the context is longer.
MAX_COUNTED_TOKENS = 1 << 18


class TokenizeText(StrictModel):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Chat):
    model: str | None = None
    return_token_strs: bool = False


class Detokenize(StrictModel):
    model: str | None = None
    tokens: list[TokenId] = Field(fail_fast=True)


TokenizerBody: TypeAlias = TokenizeText | TokenizeChat | Detokenize


def parse_tokenize(data: object) -> TokenizerBody:
    is_chat = isinstance(data, dict) and "messages" in data
    return parse(TokenizeChat, data) if is_chat else parse(TokenizeText, data)


def tokenizer_response(body: TokenizerBody, tokenizer: Tokenizer, max_seq_len: int) -> bytes:
    if isinstance(body, Detokenize):
        tokenizer.check_ids(body.tokens, "tokens")
        return orjson.dumps({"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)})
    param = "prompt" if isinstance(body, TokenizeText) else "messages"
    text = body.prompt if isinstance(body, TokenizeText) else body.render(tokenizer)
    most = max(max_seq_len, MAX_COUNTED_TOKENS)
    tokens = tokenizer.encode(text, most, param, add_special_tokens=body.add_special_tokens)
    spellings = list(map(tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None
    return orjson.dumps(
        {
            "count": len(tokens),
            "max_model_len": max_seq_len,
            "tokens": tokens,
            "token_strs": spellings,
        }
    )
