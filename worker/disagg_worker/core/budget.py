"""How many tokens the next step may compute, given that steps can run out of memory."""

RECOVERY_STEPS = 16


class TokenBudget:
    """Halves when a step does not fit, and doubles again after a run of steps that did."""

    def __init__(self, most: int) -> None:
        self.tokens = self._most = most
        self._good_steps = 0

    def step_did_not_fit(self, step_tokens: int) -> None:
        self.tokens = max(1, step_tokens // 2)
        self._good_steps = 0

    def step_fitted(self) -> None:
        self._good_steps += 1
        if self._good_steps % RECOVERY_STEPS == 0:
            self.tokens = min(self._most, self.tokens * 2)
