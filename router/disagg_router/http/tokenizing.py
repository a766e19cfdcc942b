"""/tokenize and /detokenize, in vLLM's shapes."""

import asyncio
from concurrent.futures import Executor, Future

import orjson
from aiohttp import web

from disagg_api.errors import Code, RequestError
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.http.client_io import Bodies
from disagg_router.http.errors import check_model
from disagg_router.http.order import chat_text
from disagg_router.schema.requests import Detokenize, TokenizeChat, TokenizeText
from disagg_router.schema.strict import check_complexity, load_json, parse
from disagg_router.text.tokenizer import MAX_COUNTED_TOKENS, Tokenizer


class Tokenizing:
    def __init__(
        self,
        model: str,
        dispatcher: Dispatcher,
        tokenizer: Future[Tokenizer],
        threads: Executor,
        bodies: Bodies,
        *,
        any_model: bool = False,
    ) -> None:
        self._model, self._any_model = model, any_model
        self._dispatcher = dispatcher
        self._tokenizer = tokenizer
        self._threads = threads
        self._bodies = bodies

    async def tokenize(self, request: web.Request) -> web.Response:
        return await self._handle(request, encoding=True)

    async def detokenize(self, request: web.Request) -> web.Response:
        return await self._handle(request, encoding=False)

    async def _handle(self, request: web.Request, *, encoding: bool) -> web.Response:
        if not self._tokenizer.done():
            raise RequestError(Code.UNAVAILABLE, "the tokenizer is still loading")
        tokenizer = self._tokenizer.result()
        context = self._dispatcher.fleet.max_seq_len or tokenizer.max_positions
        async with self._bodies.read(request) as raw:
            check_complexity(raw, context)
            data = load_json(raw)
            is_chat = isinstance(data, dict) and "messages" in data
            kind = (TokenizeChat if is_chat else TokenizeText) if encoding else Detokenize
            body: TokenizeChat | TokenizeText | Detokenize = parse(kind, data)  # type: ignore[assignment]
            if not self._any_model:
                check_model(body.model or self._model, self._model)
            reply = await asyncio.wrap_future(
                self._threads.submit(_answer, body, tokenizer, context)
            )
        return web.Response(body=reply, content_type="application/json")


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
