"""How many tokens the next step may compute, so that it fits in memory and in its time."""

import math

from disagg_worker.core.scheduler_config import SchedulerConfig

RECOVERY_STEPS = 16
# Until a step has been timed. Even a slow device computes these well within a stall's limit.
FIRST_STEP_TOKENS = 256
# A step of this length hardly delays a first token. Overlap gains next to nothing on a longer one.
BRIEF_STEP_S = 0.25
# A prompt that arrives waits for the running step, so even a full one takes only about a second.
BRIEF_STEPS_IN_A_FULL_ONE = 4
# In a smaller step, the time is mostly that of reading the weights.
MIN_TIMED_TOKENS = 64


class TokenBudget:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._fitting = config.max_batch_tokens
        self._timely = FIRST_STEP_TOKENS if config.step_target_s < math.inf else self._fitting
        self._good_steps = 0
        self.brief_tokens = config.max_batch_tokens

    @property
    def tokens(self) -> int:
        # However slow the device is, every request in the batch gets its token.
        timely = min(self._timely, BRIEF_STEPS_IN_A_FULL_ONE * self.brief_tokens)
        return min(self._fitting, max(timely, self._config.max_batch_size))

    def step_did_not_fit(self, step_tokens: int) -> None:
        self._fitting = max(1, step_tokens // 2)
        self._good_steps = 0

    def step_took(self, step_tokens: int, took_s: float) -> None:
        """Adapts the budget. The memory limit doubles after a run of good steps, and the time limit
        at most doubles after a quick step."""
        most, target_s = self._config.max_batch_tokens, self._config.step_target_s
        self._good_steps += 1
        if self._good_steps % RECOVERY_STEPS == 0:
            self._fitting = min(most, self._fitting * 2)
        if step_tokens >= MIN_TIMED_TOKENS and took_s > 0:
            self.brief_tokens = max(MIN_TIMED_TOKENS, int(step_tokens * BRIEF_STEP_S / took_s))
        if took_s > target_s:
            self._timely = max(1, int(step_tokens * target_s / took_s))
        elif took_s <= target_s / 2:
            self._timely = max(self._timely, min(most, step_tokens * 2))
