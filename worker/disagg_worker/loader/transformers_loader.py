"""Loads a model that runs on transformers' code.

transformers gets the tensors from our reader, and never the folder. So it loads exactly what the
fingerprint covers, and finds no adapter, pickle or code to load beside them.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import EllipsisType
from typing import Any

import torch
import transformers
from torch import Tensor

from disagg_worker.checkpoint.catalog import FLOATS, WrongTensorError
from disagg_worker.checkpoint.weights import DTYPES, StoredWeights
from disagg_worker.config import RuntimeSettings
from disagg_worker.loader.audit import report_problems
from disagg_worker.models.transformers_backend import TransformersModel
from disagg_worker.models.transformers_backend.config import freeze_dynamic_rope
from disagg_worker.models.transformers_backend.hooks import IMPLEMENTATION, refusing
from disagg_worker.models.transformers_backend.paged import paged_forward
from disagg_worker.models.transformers_backend.verify import verify
from disagg_worker.ops.selection import select_backend
from disagg_worker.ops.table import Ops
from disagg_worker.ops.vendor.paged_sdpa import PagedSdpa

# Integers of one byte, and FP8, would be the codes of a quantized weight.
_PLAIN = (*FLOATS, "I64", "I32", "BOOL")


@dataclass(frozen=True, slots=True)
class _LazyTensor:
    """Like a safetensors slice, it is read when indexed, so only one copy of the model is held."""

    weights: StoredWeights
    name: str
    # transformers reads from several threads.
    reading: threading.Lock

    def __getitem__(self, everything: EllipsisType) -> Tensor:
        catalog = self.weights.catalog
        stored = catalog.index[self.name]
        if stored.dtype not in _PLAIN:
            problem = f"tensor {self.name!r} is {stored.dtype}, not {' or '.join(FLOATS)}"
            raise WrongTensorError(catalog.folder, problem)
        with self.reading:
            return self.weights.reader.rows(self.name).view(stored.shape)


def eager_ops(settings: RuntimeSettings, ops: Ops) -> Ops:
    """transformers' code cannot be recorded, for the CPU's kernels or as a CUDA graph."""
    if settings.kernels != "triton":
        ops = Ops(select_backend("reference", settings.threads), PagedSdpa())
    ops.capturable = False
    return ops


def load_with_transformers(
    described: TransformersModel, weights: StoredWeights, dtype: str, device: torch.device
) -> Callable[..., Tensor]:
    with refusing(described.config, "loading its weights"):
        model = _read(described, weights, DTYPES[dtype]).requires_grad_(False).to(device)
    freeze_dynamic_rope(model)
    with refusing(described.config, "a trial run"):
        verify(model, described)
    return partial(paged_forward, model)


def _read(described: TransformersModel, weights: StoredWeights, dtype: torch.dtype) -> Any:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    reading = threading.Lock()
    model, report = described.model_class.from_pretrained(
        None,
        config=described.pretrained_config,
        state_dict={name: _LazyTensor(weights, name, reading) for name in weights.catalog.index},
        dtype=dtype,
        attn_implementation=IMPLEMENTATION,
        use_kernels=False,  # They would be downloaded from the hub.
        ignore_mismatched_sizes=True,  # They are reported below, by name.
        output_loading_info=True,
    )
    problems = [f"tensor {name!r} is missing" for name in sorted(report["missing_keys"])]
    for name, found, expected in sorted(report["mismatched_keys"]):
        problems.append(f"tensor {name!r} is {[*found]}, not {[*expected]}")
    for name in sorted(report["unexpected_keys"]):
        problems.append(f"tensor {name!r} is not part of the model")
    report_problems(weights.catalog, [*problems, *report["error_msgs"]])
    return model
