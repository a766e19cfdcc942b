"""Which workers get a request. These functions read the fleet and change nothing."""

from collections.abc import Sequence
from typing import NamedTuple

from disagg_router.dispatch.generation import Generation
from disagg_router.dispatch.worker import Worker

# After this many failed hand-offs, a request that may be prefilled locally stops trying others.
HANDOFFS_BEFORE_LOCAL = 2


class Placement(NamedTuple):
    decode: Worker
    # None: the decode worker computes the prompt.
    prefill: Worker | None


def place(
    generation: Generation,
    decodes: Sequence[Worker],
    prefills: Sequence[Worker],
    *,
    allow_local: bool,
    now: float,
) -> Placement | None:
    """The best of the given ready workers, or None if the request has to wait.

    A decode worker that has not just failed this request comes first, then one that can have the
    prompt computed for it, then the least loaded, then the one that was chosen longest ago.
    """
    failed_on = generation.history.failed_on if generation.history else ()
    options = [
        Placement(decode, _choose_prefill(generation, decode, prefills, allow_local))
        for decode in decodes
        if _can_take(decode, generation, now)
    ]
    return min(
        (option for option in options if option.prefill or allow_local),
        key=lambda option: (
            failed_on.count(option.decode.life.incarnation),
            option.prefill is None,
            len(option.decode.attempts) + option.decode.other_routers_requests,
            option.decode.last_attempt,
        ),
        default=None,
    )


def steadiest(generation: Generation, decodes: Sequence[Worker]) -> list[Worker]:
    """Those that have lived longest, for a request's last chance. A worker in a crash loop is
    always new and empty, and would otherwise be the first choice every time. One that lives on and
    keeps failing the request comes last, or it would get all the attempts that are left."""
    failed_on = generation.history.failed_on if generation.history else ()

    def doubts(decode: Worker) -> tuple[bool, float]:
        return failed_on.count(decode.life.incarnation) > 1, decode.life.first_seen_at

    fitting = [decode for decode in decodes if _fits(decode, generation)]
    least = min(map(doubts, fitting), default=None)
    return [decode for decode in fitting if doubts(decode) == least]


def _can_take(decode: Worker, generation: Generation, now: float) -> bool:
    return decode.free_places > 0 and now >= decode.resting_until and _fits(decode, generation)


def _fits(decode: Worker, generation: Generation) -> bool:
    return (
        generation.fingerprint in ("", decode.info.fingerprint)
        and len(generation.job.prompt) + generation.max_tokens <= decode.info.max_seq_len
    )


def _choose_prefill(
    generation: Generation, decode: Worker, prefills: Sequence[Worker], allow_local: bool
) -> Worker | None:
    history = generation.history
    if allow_local and history and history.failed_handoffs >= HANDOFFS_BEFORE_LOCAL:
        return None

    def drawbacks(prefill: Worker) -> tuple[bool, int]:
        failures = history.failed_on.count(prefill.life.incarnation) if history else 0
        return generation.length > prefill.info.max_seq_len, failures

    best = min(
        (prefill for prefill in prefills if decode.can_receive_from(prefill)),
        key=lambda prefill: (
            drawbacks(prefill),
            max(prefill.prompt_tokens, prefill.load.pending_tokens),
            prefill.last_attempt,
        ),
        default=None,
    )
    return None if best and allow_local and any(drawbacks(best)) else best
