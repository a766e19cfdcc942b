"""Which way a request went, and why. An attempt has one leg for each source of its KV."""

from enum import StrEnum
from typing import NamedTuple


class Way(StrEnum):
    # Another worker computed the prompt.
    HANDOFF = "handoff"
    # The worker that decodes computed it.
    LOCAL = "local"
    # Part of it came from a peer's cache, or from the disk tier.
    FETCH = "fetch"
    DISK = "disk"
    # A begun answer came with its KV.
    MOVE = "move"


class Why(StrEnum):
    # The learned costs favoured it.
    CHEAPER = "cheaper"
    # No recent hand-off has shown what one costs.
    UNMEASURED = "unmeasured"
    # The other workers compete for the same cores or GPU.
    SHARED_DEVICE = "shared_device"
    # The spec asks for hand-offs.
    ALWAYS = "always"
    # The workers cannot take each other's work.
    FIXED_ROLES = "fixed_roles"
    # The spec has no prefill workers.
    UNSPLIT = "unsplit"
    # At most `router.localPrefillTokens` were left to compute.
    CACHED = "cached"
    PROMPT_LOGPROBS = "prompt_logprobs"
    # No other worker was usable, or hand-offs had failed this request.
    FALLBACK = "fallback"
    # The worker that the answer left was shutting down, or had no room for it.
    DRAINING = "draining"
    FULL = "full"


class Leg(NamedTuple):
    way: Way
    why: Why
