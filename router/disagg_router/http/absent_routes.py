"""What to tell the client and the operator about a path that the router does not serve."""

from disagg_api.errors import Code, Reason, RequestError
from disagg_router.protocols.openai_responses import SEND_THE_ITEMS
from disagg_router.validation import Refusal, quoted

MAX_LOGGED_SEGMENTS = 5

_ONLY_TEXT = Refusal("it only generates text")
_ONE_BY_ONE = Refusal("send each request by itself, with its text inline", Reason.NEEDS_STATE)
# Other servers' routes. Each stands for all the paths under it too.
_KNOWN = {
    **dict.fromkeys(("/v1/responses", "/v1/conversations"), SEND_THE_ITEMS),
    **dict.fromkeys(("/v1/batches", "/v1/messages/batches", "/v1/files"), _ONE_BY_ONE),
    **dict.fromkeys(("/v1/assistants", "/v1/threads", "/v1/vector_stores"), _ONE_BY_ONE),
    **dict.fromkeys(("/v1/embeddings", "/v1/audio", "/v1/images", "/v1/videos"), _ONLY_TEXT),
    **dict.fromkeys(("/v1/moderations", "/v1/realtime", "/v1/fine_tuning"), _ONLY_TEXT),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"), _ONLY_TEXT),
    **dict.fromkeys(("/pooling", "/classify"), _ONLY_TEXT),
    "/v1/complete": Refusal("use /v1/messages"),
}
# The words that may be logged of any other path. Most come from a wrong base URL.
_WORDS = {word for path in _KNOWN for word in path.split("/")} | {
    *("api", "openai", "anthropic", "v1beta", "chat", "completions", "models", "count_tokens"),
    *("tokenize", "detokenize", "generate", "tags", "show", "props", "docs", "ping", "version"),
    *("health", "healthz", "metrics", "status", "info", "invocations", "favicon.ico"),
}


def known_route(path: str) -> str | None:
    return next((route for route in _KNOWN if f"{path}/".startswith(f"{route}/")), None)


def logged_path(path: str) -> str:
    """Returns the path with `*` for each segment that may be the client's own text."""
    segments = path.split("/", MAX_LOGGED_SEGMENTS)
    return "/".join(each if each in _WORDS else "*" for each in segments)


def absence(path: str) -> RequestError:
    # A served route with a stray slash is a slip, and asks for no state.
    route = None if path == "/v1/responses/" else known_route(path)
    if route is None:
        message = f"there is no route {quoted(path)}; the API is under /v1, see /v1/models"
        return RequestError(Code.NOT_FOUND, message)
    refusal = _KNOWN[route]
    code = Code.INVALID_REQUEST if refusal.reason is Reason.NEEDS_STATE else Code.NOT_FOUND
    return RequestError(code, f"{quoted(path)}: {refusal}", reason=refusal.reason)
