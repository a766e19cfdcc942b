"""What the scheduler asks of the model in one step, and what comes back. Plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import NamedTuple

from disagg_api.errors import RequestError

# A real id in every vocabulary, so that even a wasted step reads inside the embedding.
PLACEHOLDER_TOKEN = 0


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    choice: int = 0
    # Added to the position in the key: a draft head's row predicts the token after next.
    ahead: int = 0


class Grammar(NamedTuple):
    """In llguidance's own form, whatever the client wrote it in."""

    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class LogitsParams:
    """What a request asks of the sampler beyond `SamplingParams`. Most ask nothing."""

    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: Grammar | None = None
    # How many of the likeliest tokens to report beside each generated, or each prompt, token.
    logprobs: int | None = None
    prompt_logprobs: int | None = None


@dataclass(eq=False, slots=True)
class SamplingContext:
    """The request behind a chunk, for the leader's sampler and drafter. It never leaves rank 0.

    A chunk's history is `tokens[: seq.start]` and then its own tokens. The list only grows."""

    tokens: Sequence[int]
    # The rest was generated, here or by a worker before this one.
    prompt_length: int
    stop_tokens: Sequence[int] = ()
    # Stop tokens cannot be sampled at positions before this.
    min_length: int = 0
    controls: LogitsParams | None = None
    client: bytes = b""
    # The model thread's own notes, such as a grammar's state. They must follow from the history.
    notes: dict[type, object] = field(default_factory=dict)


# Never changed once made. It is not frozen only because that would triple the cost of making one.
@dataclass(slots=True)
class ScheduledSeq:
    """Computes the KV of `tokens` at positions `start` onward, over the KV before them.

    A step's chunks are in the order of their owners."""

    tokens: Sequence[int]
    start: int
    # A block table for each group of the layout. It covers at least `end + propose` tokens, and
    # has NO_BLOCK only where no row of this chunk reads.
    tables: Sequence[Sequence[int]]
    # Set when the token at position `end` is wanted, and one after each of the drafts.
    sampling: SamplingParams | None = None
    banned_tokens: Sequence[int] = ()
    # Set when this step was planned before the last one ended. The chunk's one token is then
    # whatever that step's chunk of this index samples, and `tokens` holds a placeholder.
    carried_from: int | None = None
    # Whose pool the blocks are in, under attention data parallelism.
    dp_rank: int = 0
    # The last `drafts` tokens are guesses to be verified. `propose` new ones are wanted.
    drafts: int = 0
    propose: int = 0
    # The token at position `end`, where it is known. A draft head looks that far ahead.
    next_token: int | None = None
    # The logits of every row are wanted, for the prompt's logprobs.
    scored: bool = False
    # In a draft head's pass: the row of the pass before it whose features the first token takes.
    hidden_from: int = 0
    context: SamplingContext | None = field(default=None, compare=False, repr=False)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def outputs(self) -> int:
        """How many of the last rows' logits are wanted."""
        if self.scored:
            return len(self.tokens)
        return 0 if self.sampling is None else 1 + self.drafts

    def copy(self) -> "ScheduledSeq":
        """In a fraction of the time that `replace` takes."""
        return ScheduledSeq(*_FIELDS(self))


_FIELDS = attrgetter(*(each.name for each in fields(ScheduledSeq)))


class Logprobs(NamedTuple):
    """Of one position: its own token's, and the likeliest tokens with theirs, best first."""

    logprob: float
    top_tokens: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()


class SeqOutput(NamedTuple):
    """What a step made of one chunk."""

    # The accepted drafts and one token more, if the chunk samples.
    tokens: Sequence[int] = ()
    # At most `propose` guesses at what follows them.
    drafts: Sequence[int] = ()
    # If the request asks for them: one for each of `tokens`, and one for each prompt token that
    # follows a row of a scored chunk.
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs] = ()
    # Ends this request alone, as when its logits are not finite.
    error: RequestError | None = None


def with_carried(seqs: Sequence[ScheduledSeq], previous: Sequence[SeqOutput]) -> list[ScheduledSeq]:
    """Fills placeholders from the last step's result. One stays where that step gave no token,
    and then nothing comes of its chunk."""

    def filled(seq: ScheduledSeq) -> ScheduledSeq:
        index = seq.carried_from
        tokens = previous[index].tokens if index is not None and index < len(previous) else ()
        if not tokens:
            return seq
        copy = seq.copy()
        copy.tokens, copy.carried_from = tokens[-1:], None
        return copy

    return [filled(seq) for seq in seqs]
