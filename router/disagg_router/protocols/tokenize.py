"""The routes that only use the tokenizer: vLLM's, and each dialect's count of a prompt."""

from typing import TypeAlias

import orjson
from pydantic import Field

from disagg_router.protocols.anthropic_messages import MessagesRequest
from disagg_router.protocols.common_fields import TokenId
from disagg_router.protocols.messages import Chat, Json
from disagg_router.protocols.openai_responses import ResponsesRequest
from disagg_router.text.tokenizer import Tokenizer
from disagg_router.validation import StrictModel, UnknownFields, parse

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


TokenizerBody: TypeAlias = (
    TokenizeText | TokenizeChat | Detokenize | MessagesRequest | ResponsesRequest
)


def parse_tokenize(data: object, unknown: UnknownFields) -> TokenizerBody:
    is_chat = isinstance(data, dict) and "messages" in data
    return parse(TokenizeChat, data, unknown) if is_chat else parse(TokenizeText, data, unknown)


def tokenizer_response(body: TokenizerBody, tokenizer: Tokenizer, max_seq_len: int) -> bytes:
    if isinstance(body, Detokenize):
        tokenizer.check_ids(body.tokens, "tokens")
        return orjson.dumps({"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)})
    most = max(max_seq_len, MAX_COUNTED_TOKENS)
    if isinstance(body, MessagesRequest | ResponsesRequest):
        return orjson.dumps(_count(body, tokenizer, most))
    param = "prompt" if isinstance(body, TokenizeText) else "messages"
    text = body.prompt if isinstance(body, TokenizeText) else body.render(tokenizer)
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


def _count(body: MessagesRequest | ResponsesRequest, tokenizer: Tokenizer, most: int) -> Json:
    chat = body.to_request().prompt
    assert isinstance(chat, Chat)
    tokens = tokenizer.encode(chat.render(tokenizer), most, "messages", add_special_tokens=False)
    kind = {"object": "response.input_tokens"} if isinstance(body, ResponsesRequest) else {}
    return {**kind, "input_tokens": len(tokens)}


def tokenizer_info(tokenizer: Tokenizer) -> Json:
    """vLLM's /tokenizer_info, from which lm-eval builds its remote tokenizer."""
    names = ("bos_token", "eos_token", "pad_token", "unk_token")
    info: Json = {name: tokenizer.named_tokens.get(name) for name in names}
    template = tokenizer.template.source if tokenizer.template else None
    return info | {"tokenizer_class": tokenizer.class_name, "chat_template": template}
