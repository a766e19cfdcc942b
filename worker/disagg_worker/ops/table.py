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
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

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
from disagg_worker.ops.torch import attention as gqa_mla
from disagg_worker.ops.torch import deepseek_v4, elementwise, sampling
from disagg_worker.ops.torch import linear as dense
from disagg_worker.ops.torch import moe as mixture

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")


class Kernels(Protocol):
    """Any tuned kernels. One raises NotImplementedError for a shape that it does not take."""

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

    rope_and_cache = Op(gqa_mla.rope_and_cache, checks.rope_and_cache, capturable=False)
    attention = Op(gqa_mla.attention, checks.paged_attention, capturable=False)
    mla_rope_and_cache = Op(gqa_mla.mla_rope_and_cache, checks.mla_rope_and_cache, capturable=False)
    mla_attention = Op(gqa_mla.mla_attention, checks.paged_attention, capturable=False)

    rms_norm = Op(elementwise.rms_norm, checks.rms_norm)
    add = Op(elementwise.add, checks.copies)
    concat = Op(elementwise.concat, checks.copies)
    columns = Op(elementwise.columns, checks.copies)
    select_outputs = Op(elementwise.select_outputs, checks.copies, gives=TokenSet.OUTPUTS)
    local_tokens = Op(elementwise.local_tokens, checks.copies, gives=TokenSet.LOCAL)
    all_tokens = Op(elementwise.all_tokens, checks.copies, gives=TokenSet.ALL)
    store_hidden = Op(elementwise.store_hidden, checks.copies)
    load_hidden = Op(elementwise.load_hidden, checks.copies)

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
        self._choices: dict[tuple[str, Check], Kernels | None] = {}
        self._used: defaultdict[str, set[str]] = defaultdict(set)

    def kernel_names(self) -> dict[str, str]:
        """For each operation that has run: its kernel, or several if they differ by shape."""
        return {name: "+".join(sorted(used)) for name, used in sorted(self._used.items())}

    # ---- Loading. Each copies its weights, and decides which kernel will multiply by them. ----

    def pack(self, weight: Weight) -> PackedWeight:
        return self._pack(dense.pack, checks.pack(weight), weight)

    def pack_gated(self, gate: Weight, up: Weight) -> PackedWeight:
        return self._pack(dense.pack_gated, checks.pack_gated(gate), gate, up)

    def pack_heads(self, weight: Weight, heads: int) -> PackedWeight:
        return self._pack(dense.pack_heads, checks.pack_heads(weight), weight, heads)

    def pack_experts(self, experts: range, read: Callable[[int], ExpertWeights]) -> PackedExperts:
        first = {experts.start: read(experts.start)}
        check = checks.pack_experts(first[experts.start])
        return self._pack(
            mixture.pack_experts, check, experts, lambda i: first.pop(i, None) or read(i)
        )

    def hidden_states(self, max_tokens: int, width: int) -> Tensor:
        """Allocates what `store_hidden` writes."""
        return torch.zeros(max_tokens, width, dtype=self.backend.dtype, device=self.device)

    # ---- Choosing ----

    def dispatch(self, op: Op[..., Any], *args: Any, **kwargs: Any) -> Any:
        packed = next((arg for arg in args if isinstance(arg, PackedWeight | PackedExperts)), None)
        kernels: Any = packed.kernel if packed else None
        if op.check is not None:
            kernels = self._choose(op.name, op.check(*args, **kwargs))
        self._used[op.name].add(kernels.name if kernels else "torch")
        if kernels:
            return getattr(kernels, op.name)(*args, **kwargs)
        self.capturable &= op.capturable
        return self.backend.run_torch(op.torch_version, args, kwargs, op.gives)

    def _pack(self, torch_version: Callable[..., R], check: Check, *args: object) -> R:
        name = torch_version.__name__
        for kernels in self._passing(name, check):
            # The check covers a format, so the kernel may still refuse this weight's shape.
            with suppress(NotImplementedError):
                packed: R = replace(getattr(kernels, name)(*args), kernel=kernels)
                return packed
        return torch_version(*args, device=self.device)

    def _choose(self, name: str, check: Check) -> Kernels | None:
        if (name, check) not in self._choices:
            self._choices[name, check] = next(self._passing(name, check), None)
        return self._choices[name, check]

    def _passing(self, name: str, check: Check) -> Iterator[Kernels]:
        having = (each for each in self._candidates if hasattr(each, name))
        return (each for each in having if passes(self.backend, each, name, check))


class _OneKernel(Ops):
    """Runs one operation on an unchecked kernel, and all others in torch."""

    def __init__(self, backend: Backend, kernels: Kernels, name: str) -> None:
        super().__init__(backend)
        self._kernels, self._name = kernels, name

    def _passing(self, name: str, check: Check) -> Iterator[Kernels]:
        return iter([self._kernels] if name == self._name else [])


# A process that loads several models runs the same code for each.
_results: dict[object, bool] = {}
_checking = threading.Lock()


def passes(backend: Backend, kernels: Kernels, name: str, check: Check) -> bool:
    key = (kernels.name, backend.device, backend.dtype, name, check)
    with _checking:
        if key not in _results:
            try:
                problem = check.compare(_OneKernel(backend, kernels, name), Ops(Backend()))
            except NotImplementedError as error:
                problem = str(error)
            if problem:
                message = "Not using the %s kernel for %s, so this worker is slower: %s (%s)"
                log.warning(message, kernels.name, name, problem, check)
            _results[key] = not problem
        return _results[key]
