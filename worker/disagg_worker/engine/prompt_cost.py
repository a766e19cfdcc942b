"""What it costs this worker to compute a prompt's token, learned from its steps."""

from dataclasses import dataclass

from disagg_worker.scheduler.planner import MIN_TIMED_TOKENS

_DECAY = 0.95


@dataclass(slots=True)
class PromptCost:
    _tokens: float = 0.0
    _seconds: float = 0.0

    @property
    def token_s(self) -> float | None:
        return self._seconds / self._tokens if self._tokens else None

    def step_took(self, tokens: int, took_s: float) -> None:
        if tokens >= MIN_TIMED_TOKENS:
            self._tokens = self._tokens * _DECAY + tokens
            self._seconds = self._seconds * _DECAY + took_s
