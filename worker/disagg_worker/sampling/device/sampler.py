"""The GPU's sampler: logits processors, sampling, draft verification and logprobs.

It is a list of stages over static tensors, and each is captured in a CUDA graph of its own. A step
runs only the stages that its requests need. Only rank 0 has a sampler.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg_api.errors import RequestError
from disagg_worker.batch.slots import Slots
from disagg_worker.batch.step import Results, Step
from disagg_worker.batch.upload import Upload
from disagg_worker.core.scheduler_config import MAX_TOP_LOGPROBS
from disagg_worker.core.sequence import (
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    NONE,
    Logprobs,
    SamplingContext,
    ScheduledSeq,
    SeqOutput,
)
from disagg_worker.ops.interface import SamplingTensors
from disagg_worker.ops.table import Ops
from disagg_worker.sampling.device.logits_processors import (
    AllowedTokens,
    BadWords,
    GrammarMask,
    LogitBias,
    LogitsProcessor,
    MinP,
    MinTokens,
    Penalties,
    params_of,
)
from disagg_worker.sampling.device.state import FollowsHistory, Rows, SlotState
from disagg_worker.sampling.sampler import no_token, not_finite

Stage: TypeAlias = Callable[[Step], None]

# Stages with temporaries as large as their logits take this many at a time, to bound the peak.
_LOGITS_AT_ONCE = 1 << 24
_ID_BITS = 24


class DeviceAcceptance(SlotState):
    """A rule that may accept a draft which is not the sampler's own pick."""

    @abstractmethod
    def decide(self, logits: Tensor, rows: Rows, params: SamplingTensors, picks: Tensor) -> Tensor:
        """Returns each row's token: its draft, a replacement, or the sampler's pick."""

    def drafted(self, logits: Tensor, rows: Rows, params: SamplingTensors, depth: int) -> None:
        """Sees the logits that each sequence's draft at that depth was drawn from."""


class DeviceSampler:
    def __init__(
        self,
        ops: Ops,
        slots: Slots,
        max_outputs: int,
        vocab_size: int,
        acceptance: DeviceAcceptance | None,
    ) -> None:
        # These live outside the graphs' shared memory pool, which each graph overwrites.
        self.raw_logits = slots.newest.new_zeros(max_outputs, vocab_size, dtype=ops.backend.dtype)
        self._logits = torch.zeros_like(self.raw_logits, dtype=torch.float32)
        self._picks = slots.newest.new_zeros(max_outputs)
        self._ops, self._slots, self._acceptance = ops, slots, acceptance
        self._params = [
            slots.newest.new_zeros(slots.count + 1, dtype=dtype)
            for dtype in (torch.float32, torch.int32, torch.float64, torch.int64, torch.int32)
        ]
        self._min_tokens = MinTokens(slots, vocab_size)
        self._grammar = GrammarMask(slots, vocab_size, max_outputs)
        # In the order in which they apply, as in `sampling/logits_processors.py`.
        self._processors: list[LogitsProcessor] = [
            self._min_tokens,
            AllowedTokens(slots, vocab_size),
            BadWords(slots, vocab_size),
            LogitBias(slots, vocab_size),
            Penalties(slots, vocab_size),
            self._grammar,
            MinP(slots, vocab_size),
        ]
        self._states: list[SlotState] = [*self._processors, *filter(None, [acceptance])]
        # Whose state each slot has, and from which epoch.
        self._loaded: dict[int, tuple[SamplingContext, int]] = {}

    # ---- On the host ----

    def load(self, seqs: Sequence[ScheduledSeq], upload: Upload) -> None:
        """Uploads the state of the requests that are new to their slots."""
        for seq in seqs:
            if (params := seq.sampling) is None:
                continue
            if self._loaded.get(seq.slot) == (holder := (seq.request, seq.request.epoch)):
                continue
            self._loaded[seq.slot] = holder
            bounded = min(max(params.temperature, MIN_TEMPERATURE), MAX_TEMPERATURE)
            top_k, seed = min(params.top_k, self._logits.shape[1]), params.seed % 2**64
            signed_seed = seed - 2**64 * (seed >= 2**63)
            values = (
                params.temperature and bounded,
                top_k,
                params.top_p,
                signed_seed,
                params.choice,
            )
            for table, value in zip(self._params, values, strict=True):
                upload.put_at(table, [seq.slot], [value])
            for state in self._states:
                if (is_wanted := state.is_wanted(seq)) or seq.slot in state.active:
                    state.load(seq, upload)
                    (state.active.add if is_wanted else state.active.remove)(seq.slot)

    def forget(self) -> None:
        """Call it when an upload may have been lost. Every slot is then written anew."""
        self._loaded.clear()
        for state in self._states:
            state.active.update(range(self._slots.count))

    def has_grammar(self, seqs: Sequence[ScheduledSeq]) -> bool:
        return any(seq.sampling and seq.slot in self._grammar.active for seq in seqs)

    def write_masks(
        self, seqs: Sequence[ScheduledSeq], resolved: Sequence[ScheduledSeq], upload: Upload
    ) -> dict[int, RequestError]:
        """Uploads the grammars' bitmasks, and returns the grammars' failures by slot."""
        failures, end = {}, 0
        for seq, known in zip(seqs, resolved, strict=True):
            end += seq.outputs
            is_constrained = known.sampling and seq.slot in self._grammar.active
            if is_constrained and (
                error := self._grammar.write(known, end - 1 - seq.drafts, upload)
            ):
                failures[seq.slot] = error
        return failures

    def stages(self, seqs: Sequence[ScheduledSeq] | None) -> Iterator[tuple[object, Stage]]:
        """Yields each stage that these sequences need, or all of them, with its graph's key."""
        slots = {seq.slot for seq in seqs or () if seq.sampling}
        needed = [s for s in self._states if seqs is None or not s.active.isdisjoint(slots)]
        yield "widen", self._widen
        for state in needed:
            if isinstance(state, LogitsProcessor):
                yield state, self._applying(state)
        yield "sample", self._sample
        if self._acceptance in needed:
            yield "accept", self._accept
        if seqs is None or wants_logprobs(seqs):
            yield "logprobs", self._logprobs
        yield "verify", self._verify
        for state in needed:
            if isinstance(state, FollowsHistory):
                yield ("advance", state), _advancing(state)

    # ---- On the device ----

    def sample_drafts(self, logits: Tensor, step: Step, depth: int) -> None:
        """Draws each sequence's draft at that depth, from 1, into its slot.

        It uses the noise that the target will have at that position, so the two agree about as
        often as their distributions do."""
        slots, wanted = step.inputs.slots, step.inputs.propose >= depth
        positions = torch.where(wanted, self._slots.positions[slots] + depth, NONE)
        rows = Rows(
            slice(None), torch.where(wanted, slots, self._slots.spare), positions, step.inputs
        )
        logits, params = _inf_to_nan(logits).float(), self._params_of(rows)
        self._min_tokens.apply(logits, rows)
        # A draft from logits that are not finite becomes token 0, and is rejected like any other.
        self._slots.tokens[rows.slots, depth] = self._ops.sample(logits, params).clamp(min=0)
        if self._acceptance:
            self._acceptance.drafted(logits, rows, params, depth)

    def _widen(self, step: Step) -> None:
        count = step.shape.outputs
        _inf_to_nan(self.raw_logits[:count], out=self._logits[:count])

    def _applying(self, processor: LogitsProcessor) -> Stage:
        def apply(step: Step) -> None:
            for rows in self._parts(step):
                processor.apply(self._logits[rows.part], rows)

        return apply

    def _sample(self, step: Step) -> None:
        rows = _rows(step, slice(step.shape.outputs))
        self._picks[rows.part] = self._ops.sample(self._logits[rows.part], self._params_of(rows))

    def _accept(self, step: Step) -> None:
        assert self._acceptance is not None
        for rows in self._parts(step):
            logits, picks = self._logits[rows.part], self._picks[rows.part]
            decided = self._acceptance.decide(logits, rows, self._params_of(rows), picks)
            picks.copy_(torch.where(picks >= 0, decided, NONE))

    def _logprobs(self, step: Step) -> None:
        for rows in self._parts(step):
            logits, scored = (
                _inf_to_nan(self.raw_logits[rows.part]).float(),
                step.inputs.scored_tokens,
            )
            own = torch.where(scored[rows.part] >= 0, scored[rows.part], self._picks[rows.part])
            ids = torch.cat([own.clamp(min=0)[:, None], _likeliest(logits)], dim=1)
            values = logits.gather(1, ids) - logits.logsumexp(1, keepdim=True)
            step.results.logprob_ids[rows.part, : ids.shape[1]] = ids
            step.results.logprobs.view(torch.float32)[rows.part, : ids.shape[1]] = values

    def _verify(self, step: Step) -> None:
        """Keeps each sequence's tokens up to the first that is not its draft."""
        inputs, all_rows = step.inputs, _rows(step, slice(step.shape.outputs))
        depths = torch.arange(1 + self._slots.max_drafts, device=self._picks.device)
        rows = (inputs.first_samples[:, None] + depths).clamp(0, step.shape.outputs - 1)
        picks, samples = self._picks[rows], inputs.first_samples[:, None] >= 0
        valid = samples & (depths <= inputs.drafts[:, None]) & (picks >= 0)
        rejected = (picks != all_rows.drafts()[rows]) | ~valid
        kept = valid & (rejected.cumsum(1) == rejected)  # None before it was rejected.
        step.results.tokens.copy_(torch.where(kept, picks, NONE))
        accepted = (kept.sum(1, keepdim=True) - 1).clamp(min=0)
        newest = torch.where(kept[:, :1], picks.gather(1, accepted), inputs.next_tokens[:, None])
        positions = (inputs.starts + inputs.settled_tokens)[:, None] + accepted.int()
        self._slots.newest[inputs.slots, :2] = torch.cat([positions, newest], dim=1)

    def _params_of(self, rows: Rows) -> SamplingTensors:
        return SamplingTensors(rows.positions, *(table[rows.slots] for table in self._params))

    def _parts(self, step: Step) -> Iterator[Rows]:
        count, most = step.shape.outputs, max(1, _LOGITS_AT_ONCE // self._logits.shape[1])
        return (_rows(step, slice(at, min(at + most, count))) for at in range(0, count, most))


def wants_logprobs(seqs: Sequence[ScheduledSeq]) -> bool:
    return any(seq.scored or (seq.sampling and params_of(seq).logprobs is not None) for seq in seqs)


def read_outputs(
    seqs: Sequence[ScheduledSeq],
    results: Results[NDArray[Any]],
    failures: Mapping[int, RequestError],
    vocab_size: int,
) -> list[SeqOutput]:
    """Turns a step's download into what the host's sampler would have given."""
    outputs, end, values = [], 0, results.logprobs.view(np.float32)

    def logprobs(first: int, count: int, top: int) -> list[Logprobs]:
        part = slice(first, first + count), slice(1 + min(top, vocab_size))
        pairs = zip(results.logprob_ids[part].tolist(), values[part].tolist(), strict=True)
        return [Logprobs(own, ids[1:], others) for ids, (own, *others) in pairs]

    for seq, row, drafts in zip(
        seqs, results.tokens.tolist(), results.newest[:, 2:].tolist(), strict=False
    ):
        end += seq.outputs
        tokens, params = _until_stop(row, seq.request.stop_tokens), params_of(seq)
        goes_on = tokens and tokens[-1] not in seq.request.stop_tokens
        output = SeqOutput(tokens, drafts[: seq.propose] if goes_on else ())
        if tokens and params.logprobs is not None:
            own = logprobs(end - 1 - seq.drafts, len(tokens), params.logprobs)
            output = output._replace(logprobs=own)
        if seq.scored:
            scores = logprobs(
                end - seq.outputs, len(seq.scored_tokens()), params.prompt_logprobs or 0
            )
            output = output._replace(prompt_logprobs=scores)
        is_broken = any(each.logprob != each.logprob for each in output.prompt_logprobs)  # NaN
        if is_broken or (seq.sampling and not tokens):
            error = not_finite() if is_broken else no_token(seq)
            output = SeqOutput(error=failures.get(seq.slot) or error)
        outputs.append(output)
    return outputs


def _until_stop(row: list[int], stop_tokens: Sequence[int]) -> list[int]:
    for index, token in enumerate(row):
        if token == NONE or token in stop_tokens:
            return row[: index + (token != NONE)]
    return row


def _rows(step: Step, part: slice) -> Rows:
    inputs = step.inputs
    return Rows(part, inputs.output_slots[part], inputs.sample_positions[part], inputs)


def _advancing(state: FollowsHistory) -> Stage:
    return lambda step: state.advance(step.inputs.slots, step.results.tokens)


def _inf_to_nan(logits: Tensor, out: Tensor | None = None) -> Tensor:
    """Adds 0 times each logit, which turns an infinity into NaN. So a mask cannot hide it."""
    return torch.add(logits, logits, alpha=0, out=out)


def _likeliest(logits: Tensor) -> Tensor:
    """Returns the top ids. The lower comes first in a tie, which `topk` alone does not promise."""
    bits = logits.view(torch.int32)
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long()
    ranks = (ordered << _ID_BITS) - torch.arange(logits.shape[1], device=logits.device)
    return ranks.topk(min(MAX_TOP_LOGPROBS, logits.shape[1])).indices
