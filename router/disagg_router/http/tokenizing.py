"""/tokenize and /detokenize, in vLLM's shapes."""

from functools import partial

import orjson
from aiohttp import web

from disagg_api.spec import Spec
from disagg_router.http.access import RateLimits, caller_of
from disagg_router.http.client_io import BodyReader
from disagg_router.http.errors import check_model
from disagg_router.http.thread_pools import ThreadPools
from disagg_router.processing.input_processor import chat_text
from disagg_router.protocols.openai import Detokenize, TokenizeChat, TokenizeText
from disagg_router.text.served import ServedTokenizer
from disagg_router.text.tokenizer import Tokenizer
from disagg_router.validation import check_complexity, load_json, parse

# Or the context length, if that is more.
MAX_COUNTED_TOKENS = 1 << 18


class Tokenizing:
    def __init__(
        self,
        spec: Spec,
        tokenizer: ServedTokenizer,
        pools: ThreadPools,
        bodies: BodyReader,
        limits: RateLimits,
    ) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._pools = pools
        self._bodies = bodies
        self._limits = limits

    async def tokenize(self, request: web.Request) -> web.Response:
        return await self._handle(request, encoding=True)

    async def detokenize(self, request: web.Request) -> web.Response:
        return await self._handle(request, encoding=False)

    async def _handle(self, request: web.Request, *, encoding: bool) -> web.Response:
        tokenizer, context = self._tokenizer.current, self._tokenizer.max_seq_len
        caller = caller_of(request)
        self._limits.admit(caller.key)
        client = caller.client().name
        async with (
            self._bodies.read(request, client) as raw,
            self._pools.turn(client, len(raw)) as call,
        ):
            reply = await call(partial(self._reply, raw, tokenizer, context, encoding=encoding))
        return web.Response(body=reply, content_type="application/json")

    def _reply(
        self, raw: bytearray, tokenizer: Tokenizer, context: int, *, encoding: bool
    ) -> bytes:
        check_complexity(raw, context)
        data, model = load_json(raw), self._spec.served_name
        is_chat = isinstance(data, dict) and "messages" in data
        kind = (TokenizeChat if is_chat else TokenizeText) if encoding else Detokenize
        body: TokenizeChat | TokenizeText | Detokenize = parse(kind, data)  # type: ignore[assignment]
        if not self._spec.router.any_model:
            check_model(body.model or model, model)
        return _answer(body, tokenizer, context)


def _answer(
    body: TokenizeChat | TokenizeText | Detokenize, tokenizer: Tokenizer, context: int
) -> bytes:
    if isinstance(body, Detokenize):
        tokenizer.check_ids(body.tokens, "tokens")
        return orjson.dumps({"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)})
    param = "prompt" if isinstance(body, TokenizeText) else "messages"
    text = body.prompt if isinstance(body, TokenizeText) else chat_text(body, tokenizer)
    most = max(context, MAX_COUNTED_TOKENS)
    tokens = tokenizer.encode(text, most, param, add_special_tokens=body.add_special_tokens)
    spellings = list(map(tokenizer.spelling, tokens)) if body.return_token_strs else None
    return orjson.dumps(
        {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": spellings}
    )
