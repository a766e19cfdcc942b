"""What the scheduler asks of the executor in one step, and what comes back. Plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from operator import attrgetter
from typing import NamedTuple

from disagg_api.errors import RequestError

# A real id in every vocabulary, so that even a wasted step reads inside the embedding.
PLACEHOLDER_TOKEN = 0
# In a tensor of token ids or indexes: padding, or nothing.
NONE = -1
# Gumbel-max sampling first draws a group of this many neighbouring ids: see sampling/gumbel.py.
GROUP_TOKENS = 256
# Gumbel noise spans at most e**41, so a whole group this far behind the best token can never win.
# Clamping here keeps `exp` clear of denormal numbers, which are slow.
HOPELESS_LOGIT = -60
MIN_TEMPERATURE, MAX_TEMPERATURE = 2.0**-126, 2.0**127


class ForwardMode(IntEnum):
    """Which forward function to run: the target model's, or one of its drafter's."""

    TARGET = 0
    # A draft head reads the target's hidden states here, and its own in the later modes.
    DRAFT = 1
    DRAFT_AGAIN = 2
    # Only a head of three or four MTP layers has these: each layer makes one of the drafts.
    DRAFT_THIRD = 3
    DRAFT_FOURTH = 4


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    choice: int = 0


class Grammar(NamedTuple):
    """A structured-output constraint, converted to llguidance's format."""

    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class LogitsParams:
    """A request's logits processors and logprobs. Most requests have none."""

    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # A sequence's last token is banned where the generated tokens end with the rest of it.
    bad_words: tuple[tuple[int, ...], ...] = ()
    # If there are any, all other tokens are banned.
    allowed_token_ids: tuple[int, ...] = ()
    grammar: Grammar | None = None
    # How many of the likeliest tokens to report beside each generated, or each prompt, token.
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.frequency_penalty or self.presence_penalty)


@dataclass(eq=False, slots=True)
class SamplingContext:
    """The request behind a sequence, for the sampler and the drafter. It never leaves rank 0."""

    # The list only grows. It may lack what the last step sampled: see `ScheduledSeq.history`.
    tokens: Sequence[int]
    # Later tokens were generated, here or by an earlier worker.
    prompt_length: int
    stop_tokens: Sequence[int] = ()
    # Stop tokens cannot be sampled at positions before this.
    min_length: int = 0
    logits_params: LogitsParams | None = None
    client: bytes = b""
    # Incremented whenever a step's tokens may have been dropped. A GPU then reloads the slot.
    epoch: int = 0
    # The sampler's state on the host, by type, such as a grammar's. It follows from the history.
    state: dict[type, object] = field(default_factory=dict)

    def banned_at(self, position: int) -> Sequence[int]:
        return self.stop_tokens if position < self.min_length else ()


# Never changed once made. It is not frozen only because that would triple the cost of making one.
@dataclass(slots=True)
class ScheduledSeq:
    """One request's part of a step: computes the KV of `tokens`, from position `start` on.

    A step's sequences are in the order of their `dp_rank`."""

    tokens: Sequence[int]
    start: int
    # A block table for each cache group. It covers at least `end + propose` tokens, and has
    # NO_BLOCK only where none of these tokens reads, or for recurrent state that is not to be kept.
    tables: Sequence[Sequence[int]]
    # Set if the step samples: the token after its last known one, and one after each draft.
    sampling: SamplingParams | None = None
    # The request's batch slot. A GPU keeps its block tables and sampling state there.
    slot: int = 0
    # Overlap: it was scheduled while the step before still ran. `tokens` are then placeholders for
    # that step's newest token and drafts, and `start` assumes that it accepts all of its own.
    carried: bool = False
    # The rank whose pool holds the blocks, under data-parallel attention.
    dp_rank: int = 0
    # The last `drafts` tokens are to be verified, and `propose` new drafts are wanted.
    drafts: int = 0
    propose: int = 0
    # The token at position `end` of an unfinished prompt. A draft head looks that far ahead.
    next_token: int = PLACEHOLDER_TOKEN
    # The logits of every token are wanted, for the prompt's logprobs.
    scored: bool = False
    # For a draft head: the first token's index in the previous forward pass's hidden states.
    hidden_from: int = 0
    # The slot of its LoRA adapter.
    adapter: int = NONE
    context: SamplingContext | None = field(default=None, compare=False, repr=False)
    # Once a carried one is resolved: the drafts that the step before accepted, just before `start`.
    accepted: Sequence[int] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def settled(self) -> int:
        """The length of its history without the drafts."""
        return self.end - self.drafts

    @property
    def outputs(self) -> int:
        """The number of its last tokens that need logits."""
        if self.scored:
            return len(self.tokens)
        return 0 if self.sampling is None else 1 + self.drafts

    @property
    def request(self) -> SamplingContext:
        assert self.context is not None, "on rank 0, the scheduler gives each sequence its context"
        return self.context

    def history(self, start: int, end: int) -> list[int]:
        """Returns the request's tokens at those positions, which may include these drafts."""
        known = self.start - len(self.accepted)
        recent = [*self.accepted, *self.tokens][max(0, start - known) : max(0, end - known)]
        return [*self.request.tokens[start : min(end, known)], *recent]

    def scored_tokens(self) -> Sequence[int]:
        """Returns the prompt token that follows each of its tokens, where there is one."""
        context = self.request
        return context.tokens[self.start + 1 : min(self.end + 1, context.prompt_length)]

    def copy(self) -> "ScheduledSeq":
        """Copies it in a fraction of the time that `replace` takes."""
        return ScheduledSeq(*_FIELDS(self))


_FIELDS = attrgetter(*(each.name for each in fields(ScheduledSeq)))


class Logprobs(NamedTuple):
    """One position's logprob, and its top tokens with theirs, best first."""

    logprob: float
    top_tokens: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()


class SeqOutput(NamedTuple):
    """One sequence's result from a step."""

    # The accepted drafts and one token more, if it samples.
    tokens: Sequence[int] = ()
    # At most `propose` new drafts.
    drafts: Sequence[int] = ()
    # If the request asks for them: one for each of `tokens`, and for each of `scored_tokens`.
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs] = ()
    # Ends this request alone, as when its logits are not finite.
    error: RequestError | None = None


class FinishedStep(NamedTuple):
    seqs: Sequence[ScheduledSeq] = ()
    outputs: Sequence[SeqOutput] = ()

    def resolve(self, following: Sequence[ScheduledSeq]) -> list[ScheduledSeq]:
        """Fills the next step's carried sequences in from this step's outputs."""
        by_slot = {seq.slot: index for index, seq in enumerate(self.seqs)}
        return [self._resolved(s, by_slot.get(s.slot)) if s.carried else s for s in following]

    def _resolved(self, seq: ScheduledSeq, index: int | None) -> ScheduledSeq:
        if index is None or not (output := self.outputs[index]).tokens:
            # The request has failed, so the engine will ignore this one's output. It must not
            # sample, or its placeholder would get into the sampler's state.
            idle = replace(seq, tokens=[PLACEHOLDER_TOKEN], carried=False, sampling=None)
            idle.drafts = idle.propose = 0
            return idle
        resolved = seq.copy()
        resolved.carried, resolved.accepted = False, output.tokens[:-1]
        resolved.start = self.seqs[index].settled + len(resolved.accepted)
        resolved.tokens = [output.tokens[-1], *output.drafts[: seq.drafts]]
        resolved.drafts = len(resolved.tokens) - 1
        return resolved
