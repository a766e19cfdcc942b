"""The table of operations that models are written in, and the choice of a kernel for each.

An operation is its torch implementation, which runs on every device. A tuned kernel is a method of
the same name on a back end or library. It is used for a dtype and shape only after it has matched
the torch implementation there, once, at start-up.

A forward function may be recorded once and replayed, so it only hands activations, which are
[token, feature], from one operation to the next. It never looks at them or into the batch.
"""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_worker.batch.input_batch import Forward, InputBatch
from disagg_worker.batch.planning import AttentionPlanners, AttentionShape
from disagg_worker.ops import checks
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.checks import Check
from disagg_worker.ops.interface import (
    ExpertWeights,
    PackedExperts,
    PackedWeight,
    TokenSet,
    Weight,
)
from disagg_worker.ops.long_prompts import LongPrompts
from disagg_worker.ops.torch import attention as gqa_mla
from disagg_worker.ops.torch import deepseek_v4, elementwise, lora, recurrent, sampling
from disagg_worker.ops.torch import linear as dense
from disagg_worker.ops.torch import moe as mixture
from disagg_worker.ops.torch import sparse_mla as dsa
from disagg_worker.utils.device_failures import is_out_of_memory, is_sticky

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")


class Kernels(Protocol):
    """Any tuned kernels. One that raises NotImplementedError, before it has written anything,
    leaves that call to the next in line. A packed weight's kernel can do so only in `pack`.

    An attention back end may also have `attention_planner(shape: AttentionShape)`. With
    `check_for(name, check)`, kernels bring their own check, or None for what is not theirs."""

    @property
    def name(self) -> str: ...


class Op(Generic[P, R]):
    def __init__(
        self,
        torch_version: Callable[P, R],
        check: Callable[..., Check] | None = None,
        *,
        gives: TokenSet | None = None,
        capturable: bool = True,
    ) -> None:
        """`check` makes a kernel's check from a call's arguments; a packed weight has had its own.

        `gives` are the result's tokens, if not those of the first activation. A torch version that
        reads a tensor on the host is not `capturable`, and its use turns CUDA graphs off."""
        self.name, self.torch_version = torch_version.__name__, torch_version
        self.check, self.gives, self.capturable = check, gives, capturable

    def __get__(self, ops: Ops, _: type) -> Callable[P, R]:
        return partial(ops.dispatch, self)


class Ops:
    embed = Op(dense.embed)
    linear = Op(dense.linear, capturable=False)
    gated_linear = Op(dense.gated_linear, capturable=False)
    head_linear = Op(dense.head_linear, capturable=False)
    moe = Op(mixture.moe, capturable=False)
    add_lora = Op(lora.add_lora, checks.add_lora, capturable=False)
    silu_and_mul = Op(lora.silu_and_mul, checks.silu_and_mul)

    rope_and_cache = Op(gqa_mla.rope_and_cache, checks.rope_and_cache, capturable=False)
    attention = Op(gqa_mla.attention, checks.paged_attention, capturable=False)
    mla_rope_and_cache = Op(gqa_mla.mla_rope_and_cache, checks.mla_rope_and_cache, capturable=False)
    mla_attention = Op(gqa_mla.mla_attention, checks.paged_attention, capturable=False)
    gather_kv = Op(gqa_mla.gather_kv, checks.gather_kv)
    unpaged_attention = Op(gqa_mla.unpaged_attention, checks.unpaged_attention)
    merge_attention = Op(gqa_mla.merge_attention, checks.merge_attention)

    rms_norm = Op(elementwise.rms_norm, checks.rms_norm)
    add_rms_norm = Op(elementwise.add_rms_norm, checks.add_rms_norm)
    qk_squares = Op(elementwise.qk_squares, checks.qk_squares)
    qk_norm = Op(elementwise.qk_norm, checks.qk_norm)
    add = Op(elementwise.add, checks.copies)
    concat = Op(elementwise.concat, checks.copies)
    columns = Op(elementwise.columns, checks.copies)
    select_outputs = Op(elementwise.select_outputs, checks.copies, gives=TokenSet.OUTPUTS)
    local_tokens = Op(elementwise.local_tokens, checks.copies, gives=TokenSet.LOCAL)
    all_tokens = Op(elementwise.all_tokens, checks.copies, gives=TokenSet.ALL)
    store_hidden = Op(elementwise.store_hidden, checks.copies)
    load_hidden = Op(elementwise.load_hidden, checks.copies)

    gated_delta_rule = Op(recurrent.gated_delta_rule, checks.gated_delta_rule, capturable=False)
    gated_head_norm = Op(recurrent.gated_head_norm, checks.gated_head_norm)
    sigmoid_gate = Op(recurrent.sigmoid_gate, checks.sigmoid_gate)

    cache_index_keys = Op(dsa.cache_index_keys, checks.cache_index_keys, capturable=False)
    select_tokens = Op(dsa.select_tokens, checks.select_tokens, capturable=False)
    sparse_mla_attention = Op(
        dsa.sparse_mla_attention, checks.sparse_mla_attention, capturable=False
    )

    hc_gates = Op(deepseek_v4.hc_gates, checks.hc_gates)
    hc_read = Op(deepseek_v4.hc_read, checks.hc_read)
    hc_write = Op(deepseek_v4.hc_write, checks.hc_write)
    cache_window = Op(deepseek_v4.cache_window, checks.cache_window, capturable=False)
    compress = Op(deepseek_v4.compress, checks.compress, capturable=False)
    sparse_attention = Op(deepseek_v4.sparse_attention, checks.sparse_attention, capturable=False)

    sample = Op(sampling.sample, checks.sample)

    def __init__(self, backend: Backend, *libraries: Kernels) -> None:
        """A library's kernels are preferred to the back end's own."""
        self.backend, self.device, self.call = backend, backend.device, backend.call
        self.capturable = True
        self._candidates: tuple[Kernels, ...] = (*libraries, backend)
        self._used: defaultdict[str, set[str]] = defaultdict(set)
        self._refusal = ""

    def kernel_names(self) -> dict[str, str]:
        """For each operation that has run: its kernel, or several if they differ by shape."""
        return {name: "+".join(sorted(used)) for name, used in sorted(self._used.items())}

    def has_kernel(self, name: str, check: Callable[[], Check]) -> bool:
        if not any(hasattr(each, name) for each in self._candidates):
            return False
        return next(self._passing(name, check()), None) is not None

    @property
    def long_prompts(self) -> LongPrompts:
        return LongPrompts(self)

    # ---- Batches ----

    def attention_planners(self, shape: AttentionShape) -> AttentionPlanners:
        planning: list[Any] = [k for k in self._candidates if hasattr(k, "attention_planner")]
        return AttentionPlanners({k.name: k.attention_planner(shape) for k in planning}, shape)

    def upload(self, batch: InputBatch, decode_query_len: int = 1) -> InputBatch:
        """Plans a host batch's attention, and copies it to the device. It is not for serving."""
        lengths = np.trim_zeros(batch.query_start_loc.diff().long().numpy())
        ends, slots = (
            each[: len(lengths)].long().numpy() for each in (batch.seq_lens, batch.slots)
        )
        prefill = lengths.max(initial=0) > decode_query_len
        planners = self.attention_planners(
            AttentionShape(len(batch.positions), len(batch.slots), decode_query_len, prefill)
        )
        buffer = torch.zeros(planners.words, dtype=torch.int32)
        long_prompts = planners.write(buffer.numpy(), lengths, ends - lengths, slots)
        buffer = buffer.to(self.device)
        return replace(
            batch.to(self.device),
            attention_plans=planners.view(buffer),
            long_prompts=long_prompts,
            short_plans=planners.view(buffer, short=True) if long_prompts else {},
        )

    def compile(self, forward: Forward, max_tokens: int, decode_query_len: int = 1) -> Forward:
        """Returns `forward` for batches on the host, with a float32 result there."""
        if not any(hasattr(each, "attention_planner") for each in self._candidates):
            return self.backend.compile(forward, max_tokens=max_tokens, max_outputs=max_tokens)
        return lambda batch: forward(self.upload(batch, decode_query_len)).to("cpu", torch.float32)

    # ---- Loading. Each copies its weights, and decides which kernel will multiply by them. ----

    def pack(self, weight: Weight) -> PackedWeight:
        return self._pack(dense.pack, checks.pack(weight), weight)

    def pack_gated(self, gate: Weight, up: Weight) -> PackedWeight:
        return self._pack(dense.pack_gated, checks.pack_gated(gate), gate, up)

    def pack_heads(self, weight: Weight, heads: int) -> PackedWeight:
        return self._pack(dense.pack_heads, checks.pack_heads(weight), weight, heads)

    def pack_experts(
        self, experts: range, read: Callable[[int], ExpertWeights], *, biased: bool = False
    ) -> PackedExperts:
        """`biased` says that `moe` will be given their biases."""
        first = {experts.start: read(experts.start)}
        check = checks.pack_experts(first[experts.start], biased=biased)
        return self._pack(
            mixture.pack_experts, check, experts, lambda i: first.pop(i, None) or read(i)
        )

    def hidden_states(self, max_tokens: int, width: int) -> Tensor:
        """Allocates what `store_hidden` writes."""
        return torch.zeros(max_tokens, width, dtype=self.backend.dtype, device=self.device)

    def picks_width(self, top_k: int) -> int:
        """The features of what `select_tokens` gives."""
        return top_k * torch.int32.itemsize // self.backend.dtype.itemsize

    # ---- Choosing ----

    def dispatch(self, op: Op[..., Any], *args: Any, **kwargs: Any) -> Any:
        packed = next((arg for arg in args if isinstance(arg, PackedWeight | PackedExperts)), None)
        in_line = [packed.kernel] if packed and packed.kernel else []
        check = op.check(*args, **kwargs) if op.check else None
        for kernels in self._passing(op.name, check) if check else in_line:
            try:
                result = getattr(kernels, op.name)(*args, **kwargs)
            except NotImplementedError as error:
                if packed:
                    raise
                self._refusal = str(error)
                continue
            except Exception as error:
                if check and self._gives_up_on(cast(Kernels, kernels), op.name, check, error):
                    continue
                raise
            self._used[op.name].add(cast(Kernels, kernels).name)
            return result
        self._used[op.name].add("torch")
        self.capturable &= op.capturable
        return self.backend.run_torch(op.torch_version, args, kwargs, op.gives)

    def _pack(self, torch_version: Callable[..., R], check: Check, *args: object) -> R:
        name = torch_version.__name__
        for kernels in self._passing(name, check):
            # The check covers a format, so the kernel may still refuse this weight's shape.
            try:
                packed = getattr(kernels, name)(*args)
            except NotImplementedError as error:
                self._refusal = str(error)
            except Exception as error:
                if not self._gives_up_on(kernels, name, check, error):
                    raise
            else:
                # A library that shares the back end's layout may leave a weight to it.
                return cast(R, replace(packed, kernel=packed.kernel or kernels))
        return torch_version(*args, device=self.device)

    def _passing(self, name: str, check: Check) -> Iterator[Kernels]:
        having = (each for each in self._candidates if hasattr(each, name))
        return (each for each in having if passes(self.backend, each, name, check))

    def _gives_up_on(self, kernels: Kernels, name: str, check: Check, error: Exception) -> bool:
        """A library may lack a kernel for a size that its check did not have."""
        if kernels is self.backend or _is_not_its_fault(error) or is_sticky(error):
            return False
        _record(self.backend, kernels, name, check, describe_error(error))
        return True


class _OneKernel(Ops):
    """Runs one operation on an unchecked kernel, and all others in torch."""

    def __init__(self, backend: Backend, kernels: Kernels, name: str) -> None:
        super().__init__(backend, kernels)
        self._name = name

    def problem(self, check: Check) -> str | None:
        try:
            problem = check.compare(self, Ops(Backend()))
        except Exception as error:  # Such as a kernel that does not compile for this card.
            if (kernels := self._candidates[0]) is not self.backend and is_sticky(error):
                raise ConfigError(
                    f"engine.disabledLibraries: a kernel for {self._name} left the GPU unusable "
                    f"({describe_error(error)}); add {kernels.name} to this list"
                ) from error
            if _is_not_its_fault(error) or is_sticky(error):
                raise
            return describe_error(error)
        has_run = any(used != {"torch"} for used in self._used.values())
        return problem if has_run else _first_line(self._refusal) or problem

    def _passing(self, name: str, check: Check) -> Iterator[Kernels]:
        return iter(self._candidates[:1] if name == self._name else [])

    def _gives_up_on(self, kernels: Kernels, name: str, check: Check, error: Exception) -> bool:
        return False


def _is_not_its_fault(error: Exception) -> bool:
    return isinstance(error, ConfigError | torch.OutOfMemoryError) or is_out_of_memory(error)


def describe_error(error: Exception) -> str:
    return _first_line(f"{type(error).__name__}: {error}")


def _first_line(text: str) -> str:
    return text.partition("\n")[0][:300]


# A process that loads several models runs the same code for each.
_results: dict[object, bool] = {}
_checking = threading.Lock()


def passes(backend: Backend, kernels: Kernels, name: str, check: Check) -> bool:
    key = _key(backend, kernels, name, check)
    with _checking:
        if key not in _results:
            own = kernels.check_for(name, check) if hasattr(kernels, "check_for") else check
            if own is None:
                return False
            _record(backend, kernels, name, check, _OneKernel(backend, kernels, name).problem(own))
        return _results[key]


def _record(
    backend: Backend, kernels: Kernels, name: str, check: Check, problem: str | None
) -> None:
    if problem:
        message = "Not using the %s kernel for %s, so this worker may be slower: %s (%s)"
        log.warning(message, kernels.name, name, problem, check)
    _results[_key(backend, kernels, name, check)] = not problem


def _key(backend: Backend, kernels: Kernels, name: str, check: Check) -> object:
    return kernels.name, backend.device, backend.dtype, name, check
