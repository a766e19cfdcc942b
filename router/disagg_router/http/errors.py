"""Gives every failure a status from the error table, its dialect's body, and a record."""

import logging

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from disagg_api.errors import Code, RequestError
from disagg_router.http.absent_routes import absence, known_route, logged_path
from disagg_router.http.access import caller_of
from disagg_router.protocols.anthropic_messages import MessagesRequest
from disagg_router.protocols.messages import Json
from disagg_router.telemetry.failures import Failure
from disagg_router.telemetry.meter import Telemetry
from disagg_router.validation import quoted

log = logging.getLogger(__name__)

# Set for a request that has a meter, which then records its end.
REQUEST_ID = web.RequestKey("request_id", str)


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def is_anthropic(request: web.Request) -> bool:
    """Whether to answer in Anthropic's shapes. Only its header tells on the routes both have."""
    if request.path.startswith(MessagesRequest.path):
        return True
    is_shared = request.method != "POST" or request.match_info.route.resource is None
    return is_shared and "anthropic-version" in request.headers


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("a request hit a bug in the router", exc_info=error)
    return RequestError(
        Code.INTERNAL, f"the router failed with {type(error).__name__}; see its log"
    )


def error_middleware(telemetry: Telemetry) -> Middleware:
    @web.middleware
    async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
        headers = {}
        try:
            return await handler(request)
        except web.HTTPNotFound:
            error = absence(request.path)
        except web.HTTPMethodNotAllowed as caught:
            headers["Allow"] = allowed = ", ".join(sorted(caught.allowed_methods))
            message = f"{quoted(request.path)} takes {allowed}, not {request.method}"
            error = RequestError(Code.METHOD_NOT_ALLOWED, message)
        except ConnectionError:
            # No one is left to read this. Raising would log a traceback for each that leaves.
            return web.Response(status=499)
        except Exception as caught:
            error = as_request_error(caught)
        if REQUEST_ID not in request:
            _record(telemetry, request, error)
        body = error.anthropic_body() if is_anthropic(request) else error.openai_body()
        response = _error_response(error, body)
        response.headers.update(headers)
        # Its traceback holds this frame and the request's text, which a cycle would keep alive.
        del error
        return response

    return answer_errors


def _record(telemetry: Telemetry, request: web.Request, error: RequestError) -> None:
    resource = request.match_info.route.resource
    route = resource.canonical if resource else known_route(request.path)
    failure = Failure.of(route or logged_path(request.path), error)
    telemetry.metrics.failures.add(caller_of(request).tenant, failure, is_known_route=bool(route))
    telemetry.request_log.write("refusal", {"outcome": error.code.value, **failure._asdict()})


def _error_response(error: RequestError, body: Json) -> web.Response:
    meaning = error.code.meaning
    response = json_response(body, meaning.http_status)
    if meaning.retryable:
        response.headers["Retry-After"] = str(error.retry_after_s)
    if error.code is Code.INVALID_API_KEY:
        response.headers["WWW-Authenticate"] = "Bearer"
    if error.code in (Code.DRAINING, Code.REQUEST_TIMEOUT):
        response.force_close()
    if error.code is Code.TOO_MANY_DEATHS:
        # The SDKs retry any 500 by themselves, which would kill three more workers.
        response.headers["X-Should-Retry"] = "false"
    return response
