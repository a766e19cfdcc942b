"""Gives every failure a status from the error table and a body in OpenAI's shape."""

import logging

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from disagg_api.errors import Code, RequestError
from disagg_router.protocols.messages import Json
from disagg_router.validation import quoted

log = logging.getLogger(__name__)


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def check_model(asked: str, served: str) -> None:
    if asked != served:
        message = f"the model {quoted(asked)} does not exist; this server has {served!r}"
        raise RequestError(Code.MODEL_NOT_FOUND, message, "model")


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("a request hit a bug in the router", exc_info=error)
    return RequestError(
        Code.INTERNAL, f"the router failed with {type(error).__name__}; see its log"
    )


@web.middleware
async def error_middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        message = f"there is no route {quoted(request.path)}; the API is under /v1, see /v1/models"
        return _error_response(RequestError(Code.NOT_FOUND, message))
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        message = f"{quoted(request.path)} takes {allowed}, not {request.method}"
        response = _error_response(RequestError(Code.METHOD_NOT_ALLOWED, message))
        response.headers["Allow"] = allowed
        return response
    except ConnectionError:
        # No one is left to read this. Raising would log a traceback for each client that leaves.
        return web.Response(status=499)
    except Exception as error:
        return _error_response(as_request_error(error))


def _error_response(error: RequestError) -> web.Response:
    meaning = error.code.meaning
    response = json_response(error.openai_body(), meaning.http_status)
    if meaning.retryable:
        response.headers["Retry-After"] = str(error.retry_after_s)
    if error.code is Code.INVALID_API_KEY:
        response.headers["WWW-Authenticate"] = "Bearer"
    if error.code in (Code.DRAINING, Code.REQUEST_TIMEOUT):
        response.force_close()
    if error.code is Code.TOO_MANY_DEATHS:
        # OpenAI's clients retry any 500 by themselves, which would kill three more workers.
        response.headers["X-Should-Retry"] = "false"
    return response
