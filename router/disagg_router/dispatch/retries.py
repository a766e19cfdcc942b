"""The retry policy, as pure functions of a request's failures since its last token.

A lost session may be a death or a cut connection, and a failed hand-off may or may not mean that
the prefill worker died. So a failure only names suspects, and what becomes of them decides. A
request never waits for that, unless the answer could make it one that has killed three workers.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from disagg_api.errors import Code, RequestError

MAX_DEATHS = 3
MAX_FAILURES = 12
FIRST_BACKOFF_S = 0.05
MAX_BACKOFF_S = 1.0
# A decode worker may notice a frozen prefill worker one keepalive ping before the router does.
NOTICE_S = 1.5
# A worker that has not come back by then counts as dead.
RETURN_S = 5.0


@dataclass(eq=False, slots=True)
class Incarnation:
    """One worker process, from its start to its death. A restart is a new incarnation."""

    id: str
    first_seen_at: float = 0.0
    # `dead`: it stalled, or another process took its address. `retired`: it was told to drain.
    fate: Literal["unknown", "dead", "retired"] = "unknown"
    # When its session ended, unless it has come back since.
    lost_at: float | None = None
    # When it last came back, healthy, from a lost session.
    returned_at: float = -math.inf


class Suspect(NamedTuple):
    incarnation: Incarnation
    since: float


@dataclass(frozen=True, slots=True)
class RetryHistory:
    """A request's failed attempts since it last produced a token."""

    last_error: RequestError
    failures: int = 0
    not_before: float = 0.0
    suspects: tuple[Suspect, ...] = ()
    # The incarnations that those attempts failed on, oldest first.
    failed_on: tuple[str, ...] = ()
    failed_handoffs: int = 0


class RetryDecision(NamedTuple):
    """Fail with `error`, or else wait until `not_before` and try again."""

    error: RequestError | None = None
    not_before: float = 0.0
    # One more worker death would fail it, so it must not run beside another such request.
    last_chance: bool = False


def after_failure(
    history: RetryHistory | None, error: RequestError, blamed: Incarnation, now: float
) -> RetryHistory:
    """The history with one more failure. A full worker is no failure: the request just waits."""
    before = history or RetryHistory(error)
    if error.code is Code.OVERLOADED:
        return replace(before, last_error=error)
    still_suspect = [
        suspect
        for suspect in before.suspects
        if suspect.incarnation is not blamed and not _is_cleared(suspect, now)
    ]
    return RetryHistory(
        last_error=error,
        failures=before.failures + 1,
        not_before=now + _backoff_s(before.failures),
        suspects=(*still_suspect, Suspect(blamed, now)),
        failed_on=(*before.failed_on, blamed.id),
        failed_handoffs=before.failed_handoffs + (error.code is Code.HANDOFF_FAILED),
    )


def without_cleared(history: RetryHistory, now: float) -> RetryHistory:
    """Drops the suspects that have survived, so that a later death is not blamed on this
    request."""
    suspects = tuple(suspect for suspect in history.suspects if not _is_cleared(suspect, now))
    return replace(history, suspects=suspects)


def decide_retry(history: RetryHistory, now: float) -> RetryDecision:
    """What to do with a request that is waiting for another attempt."""
    last = history.last_error
    if history.failures >= MAX_FAILURES:
        message = f"{last.message} (gave up after {history.failures} attempts)"
        return RetryDecision(RequestError(last.code, message, last.param))
    known_at = [_known_at(s) for s in history.suspects if not _is_cleared(s, now)]
    if len(known_at) < MAX_DEATHS:
        return RetryDecision(None, history.not_before, last_chance=len(known_at) == MAX_DEATHS - 1)
    undecided = [time for time in known_at if time > now]
    if len(known_at) - len(undecided) < MAX_DEATHS:
        return RetryDecision(None, min(undecided))
    message = (
        f"{MAX_DEATHS} workers in a row died or stalled while they had this request, so it may be "
        f"the cause and is not tried again. The last error: {last.message}"
    )
    return RetryDecision(RequestError(Code.TOO_MANY_DEATHS, message))


def _backoff_s(earlier_failures: int) -> float:
    if earlier_failures == 0:
        return 0.0
    return min(FIRST_BACKOFF_S * 2.0 ** (earlier_failures - 1), MAX_BACKOFF_S)


def _known_at(suspect: Suspect) -> float:
    """When the suspect counts as dead if it is lost, or as alive if it is not."""
    incarnation = suspect.incarnation
    if incarnation.fate == "dead":
        return suspect.since
    return (
        suspect.since + NOTICE_S if incarnation.lost_at is None else incarnation.lost_at + RETURN_S
    )


def _is_cleared(suspect: Suspect, now: float) -> bool:
    incarnation = suspect.incarnation
    if incarnation.returned_at > suspect.since:
        return True
    if incarnation.fate != "unknown":
        return incarnation.fate == "retired"
    return incarnation.lost_at is None and now >= _known_at(suspect)
