"""Sizes the prompt chunks that share a step with running streams, to a target for its time.

Both figures that this takes are learned from the worker's own steps: how long one takes with no
prompt, and what a prompt token adds.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from disagg_api.sizes import ceil_div
from disagg_worker.core.scheduler_config import SchedulerConfig

# Of a step with no prompt. With the steps' jitter, the slowest then take about twice as long.
DEFAULT_SLOWDOWN = 1.7
# Of a lone stream's step. A growing batch is slower by itself, and prompts make way for it here.
CEILING = 2.7
# Even a batch that is past the ceiling leaves prompts a fifth of the time.
FULL_BATCH_SLOWDOWN = 1.25
# A "brief" step hardly raises time to first token. Overlap gains next to nothing on a longer one.
BRIEF_STEP_S = 0.25
# This many short prompts go up to the ceiling. Slower, they would keep the batch small, and so
# the steps many.
BURST_PROMPTS = 3
# A step of up to this many streams takes about as long as a lone one's.
FEW_STREAMS = 3
# Prompts go on even under a target that the streams alone miss.
LEAST_SLOWDOWN = 1.1
# Steps jitter about their aim, so it lies below the spec's target.
AIM = 0.9
# How far one step moves a cost, as a power of its error.
LEARNING_RATE = 0.25
IDLE_SAMPLES = 5
MOST_STEPS_UNTIMED = 64
# Attention makes a token dearer the later it is, so costs are kept for each doubling of this.
SHALLOW_POSITIONS = 256


class Chunk(NamedTuple):
    position: int
    tokens: int


def default_target_s(idle_s: float, lone_s: float, *, in_burst: bool) -> float:
    """Takes the times of a step with no prompt: for the batch, and for a lone stream."""
    ceiling_s = max(CEILING * min(lone_s, idle_s), FULL_BATCH_SLOWDOWN * idle_s)
    return ceiling_s if in_burst else min(DEFAULT_SLOWDOWN * idle_s, ceiling_s)


class Pacer:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        # Recent steps with no prompt, all of about `_idle_streams` streams.
        self._idle_s: deque[float] = deque(maxlen=IDLE_SAMPLES)
        self._idle_streams = 0
        self._lone_s: deque[float] = deque(maxlen=IDLE_SAMPLES)
        self._steps_untimed = 0
        # Seconds for each prompt token, by `_depth`.
        self._token_s: dict[int, float] = {}
        # In the latest step.
        self.streams = 0

    @property
    def target_s(self) -> float:
        """What a step with streams and prompts aims to take. 0 until one has been timed."""
        return self._target_s(in_burst=False) if self._idle_s else 0.0

    @property
    def slowdown(self) -> float:
        """How many times longer than by themselves the streams' steps may take."""
        idle_s = median_low(self._idle_s or [0.0])
        return self.target_s / idle_s if idle_s else DEFAULT_SLOWDOWN

    def prompt_tokens(self, streams: int, prompts: Sequence[Chunk], brief_tokens: int) -> int:
        """Returns how many tokens of `prompts`, in their order, fit in a step beside `streams`.
        A prompt of up to `brief_tokens` counts as short."""
        due = min(MOST_STEPS_UNTIMED, 4 ** len(self._idle_s))
        # A step with no prompt is timed now and then, but never two in a row.
        if (not self._has_timed(streams) or self._steps_untimed >= due) and self._steps_untimed:
            return 0
        if not self._idle_s:
            return self._config.interactive_tokens
        tokens = self._tokens_within(self.target_s, prompts)
        if sum(position + wanted <= brief_tokens for position, wanted in prompts) >= BURST_PROMPTS:
            burst_s = self._target_s(in_burst=True)
            # A chunk's first tokens ride on the reading of the weights, which makes the learned
            # cost too low for further ones. Those cost what they do in a large step.
            further = int(brief_tokens * (burst_s - self.target_s) / BRIEF_STEP_S)
            tokens = min(tokens + further, self._tokens_within(burst_s, prompts))
        return max(tokens, ceil_div(self._config.interactive_tokens, 4))

    def launched(self, streams: int, chunks: Sequence[Chunk]) -> None:
        self.streams = streams
        if streams:
            self._steps_untimed = self._steps_untimed + 1 if chunks else 0

    def step_took(self, streams: int, chunks: Sequence[Chunk], took_s: float) -> None:
        if not streams or took_s <= 0:
            return
        if not chunks:
            if not self._has_timed(streams):
                self._idle_s.clear()
                self._idle_streams = streams
            self._idle_s.append(took_s)
            if streams <= FEW_STREAMS:
                self._lone_s.append(took_s)
        elif self._spare_s:
            self._learn(chunks, took_s - median_low(self._idle_s))

    def _tokens_within(self, target_s: float, prompts: Sequence[Chunk]) -> int:
        tokens, left_s = 0, target_s - median_low(self._idle_s)
        for position, wanted in prompts:
            token_s = self._cost_s(position)
            if wanted * token_s > left_s:
                return tokens + int(left_s / token_s)
            tokens, left_s = tokens + wanted, left_s - wanted * token_s
        return tokens

    def _learn(self, chunks: Sequence[Chunk], added_s: float) -> None:
        costs = {_depth(chunk.position): self._cost_s(chunk.position) for chunk in chunks}
        expected_s = sum(chunk.tokens * costs[_depth(chunk.position)] for chunk in chunks)
        # Bounded, since a step may be slow for other reasons. A small chunk is mostly noise.
        error = min(2.0, max(0.25, added_s / expected_s))
        weight = min(1.0, max(expected_s, added_s) / self._spare_s)
        for depth, token_s in costs.items():
            self._token_s[depth] = token_s * math.pow(error, LEARNING_RATE * weight)

    @property
    def _spare_s(self) -> float:
        return self.target_s - median_low(self._idle_s or [0.0])

    def _target_s(self, *, in_burst: bool) -> float:
        idle_s, asked_s = median_low(self._idle_s), self._config.time_between_tokens_s
        if asked_s is not None:
            return max(AIM * asked_s, LEAST_SLOWDOWN * idle_s)
        if not self._lone_s:
            return DEFAULT_SLOWDOWN * idle_s
        return default_target_s(idle_s, median_low(self._lone_s), in_burst=in_burst)

    def _has_timed(self, streams: int) -> bool:
        close = abs(streams - self._idle_streams) <= max(2, self._idle_streams // 4)
        return close and bool(self._idle_s)

    def _cost_s(self, position: int) -> float:
        """At a new depth, it is the most that it could be, going by the nearest known one."""
        depth = _depth(position)
        if not self._token_s:
            idle_s = median_low(self._idle_s)
            return (DEFAULT_SLOWDOWN - 1) * idle_s / self._config.interactive_tokens
        known = min(self._token_s, key=lambda each: abs(each - depth))
        return self._token_s[known] * (1 << max(0, depth - known))


def _depth(position: int) -> int:
    return (position // SHALLOW_POSITIONS).bit_length()
