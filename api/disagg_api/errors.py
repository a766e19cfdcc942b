"""The one table of errors, from a worker's core to the client's HTTP status."""

from enum import Enum, StrEnum
from typing import Any, NamedTuple

MAX_CAUSE_CHARACTERS = 2000


class Meaning(NamedTuple):
    http_status: int
    openai_type: str
    # Whether another attempt, on this worker or another, may succeed.
    retryable: bool


class Code(Enum):
    """A value is what clients see in `error.code`, and what crosses the wire."""

    INVALID_REQUEST = "invalid_request"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    INVALID_API_KEY = "invalid_api_key"
    FORBIDDEN = "forbidden"
    MODEL_NOT_FOUND = "model_not_found"
    NOT_FOUND = "not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    REQUEST_TIMEOUT = "request_timeout"
    BODY_TOO_LARGE = "body_too_large"
    OVERLOADED = "overloaded"
    RATE_LIMITED = "rate_limit_exceeded"
    UNAVAILABLE = "unavailable"
    DRAINING = "draining"
    WORKER_LOST = "worker_lost"
    WORKER_STALLED = "worker_stalled"
    HANDOFF_FAILED = "handoff_failed"
    OUT_OF_MEMORY = "out_of_memory"
    GATE_CANNOT_FILL = "gate_cannot_fill"
    TOO_MANY_DEATHS = "too_many_worker_deaths"
    INTERNAL = "internal_error"

    @property
    def meaning(self) -> Meaning:
        return _TABLE[self]


_TABLE = {
    Code.INVALID_REQUEST: Meaning(400, "invalid_request_error", False),
    Code.CONTEXT_LENGTH_EXCEEDED: Meaning(400, "invalid_request_error", False),
    Code.INVALID_API_KEY: Meaning(401, "invalid_request_error", False),
    Code.FORBIDDEN: Meaning(403, "invalid_request_error", False),
    Code.MODEL_NOT_FOUND: Meaning(404, "invalid_request_error", False),
    Code.NOT_FOUND: Meaning(404, "invalid_request_error", False),
    Code.METHOD_NOT_ALLOWED: Meaning(405, "invalid_request_error", False),
    Code.REQUEST_TIMEOUT: Meaning(408, "invalid_request_error", False),
    Code.BODY_TOO_LARGE: Meaning(413, "invalid_request_error", False),
    Code.OVERLOADED: Meaning(429, "rate_limit_error", True),
    Code.RATE_LIMITED: Meaning(429, "rate_limit_error", True),
    Code.UNAVAILABLE: Meaning(503, "server_error", True),
    Code.DRAINING: Meaning(503, "server_error", True),
    Code.WORKER_LOST: Meaning(503, "server_error", True),
    Code.WORKER_STALLED: Meaning(503, "server_error", True),
    Code.HANDOFF_FAILED: Meaning(503, "server_error", True),
    Code.OUT_OF_MEMORY: Meaning(503, "server_error", True),
    Code.GATE_CANNOT_FILL: Meaning(400, "invalid_request_error", False),
    Code.TOO_MANY_DEATHS: Meaning(500, "server_error", False),
    Code.INTERNAL: Meaning(500, "server_error", False),
}


class Reason(StrEnum):
    """Why a request was refused, for operators. A message may quote the client, and this cannot."""

    BAD_JSON = "bad_json"
    MISSING = "missing"
    WRONG_TYPE = "wrong_type"
    BAD_VALUE = "bad_value"
    MISNAMED = "misnamed"
    CONFLICT = "conflict"
    NOT_SUPPORTED = "not_supported"
    NEEDS_STATE = "needs_state"
    BAD_PROMPT = "bad_prompt"
    BAD_GRAMMAR = "bad_grammar"


# Anthropic's `error.type` for each status.
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class RequestError(Exception):
    """Ends one request, or one attempt at it, and nothing else."""

    def __init__(
        self,
        code: Code,
        message: str,
        param: str | None = None,
        *,
        reason: Reason | None = None,
        retry_after_s: int = 1,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.param = param
        # What operators see. The field differs from `param` where the client misspelled it.
        self.field, self.reason = param, reason
        self.retry_after_s = retry_after_s

    def openai_body(self) -> dict[str, Any]:
        return {
            "error": {
                "message": self.message,
                "type": self.code.meaning.openai_type,
                "param": self.param,
                "code": self.code.value,
            }
        }

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.code.meaning.http_status, "invalid_request_error")
        # Anthropic's clients know an overflow by these words.
        lead = "prompt is too long: " if self.code is Code.CONTEXT_LENGTH_EXCEEDED else ""
        error = self.openai_body()["error"] | {"type": kind, "message": lead + self.message}
        if self.param == "thread":
            # On this code, the SDK's tool runner sends the whole conversation from then on.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}


class ConfigError(Exception):
    """A spec, model or machine that cannot work. The message names the cause and the fix."""


class DownloadError(Exception):
    """A model's files cannot be had now. Unlike with a ConfigError, a restart may help."""


def adapter_error(name: str, cause: Exception) -> RequestError:
    """What a request gets when its LoRA adapter does not fit the model, or cannot be had now."""
    # It quotes the adapter's files, and must fit in a message to the router.
    why = str(cause)[:MAX_CAUSE_CHARACTERS].encode(errors="replace").decode()
    if isinstance(cause, ConfigError):
        message = f"the adapter {name!r} is refused: {why}"
        return RequestError(Code.INVALID_REQUEST, message, "model")
    return RequestError(Code.UNAVAILABLE, f"the adapter {name!r} cannot be loaded now: {why}")
