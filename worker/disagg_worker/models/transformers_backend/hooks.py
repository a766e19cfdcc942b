"""Calls a transformers model with our attention in place of its own.

transformers looks up attention, and the function that makes its mask, by the name in the config.
Our mask is only a description, so a model that reads or alters its mask fails, and is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.config import Config
from disagg_worker.utils.device_failures import is_out_of_memory

IMPLEMENTATION = "disagg"


@dataclass(frozen=True, slots=True)
class Mask:
    # Maps (sequence, head, query's position, key's position) to whether the query sees the key.
    sees: Callable[..., Tensor]


class AttentionCall(NamedTuple):
    # Its place among the forward pass's calls.
    layer: int
    module: torch.nn.Module
    # Each is [1, head, token, width], after any norm and RoPE.
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: object
    options: dict[str, Any]

    @property
    def scale(self) -> float:
        scale = self.options.get("scaling")
        return float(self.queries.shape[-1] ** -0.5 if scale is None else scale)


# Returns [1, token, head, width].
Attend: TypeAlias = Callable[[AttentionCall], Tensor]

# Not an argument, since some models do not pass theirs down to attention.
_current: ContextVar[tuple[Attend, Iterator[int]]] = ContextVar("attention")


class UnsupportedError(Exception):
    """Says what the model does that cannot be served, to follow the words "since"."""


def forward(
    model: Any, attend: Attend, ids: Tensor, positions: Tensor | None, outputs: Tensor
) -> Tensor:
    """Returns the logits of the tokens at `outputs`. All tokens go in as one sequence, which only
    `attend` tells apart. With no `positions`, the model numbers the tokens itself."""
    given = {} if positions is None else {"position_ids": positions[None]}
    token = _current.set((attend, count()))
    try:
        with torch.no_grad():
            result = model(
                input_ids=ids[None],
                # Without one, transformers reads the positions on the host, to find sequences.
                attention_mask=torch.ones_like(ids)[None],
                logits_to_keep=outputs,
                use_cache=False,
                return_dict=True,
                **given,
            )
    finally:
        _current.reset(token)
    logits: Tensor = result.logits[0]
    return logits


@contextmanager
def refusing(config: Config, doing: str) -> Iterator[None]:
    """Turns a failure in transformers' code into an error that names the model."""
    try:
        yield
    except Exception as error:  # Model code raises every kind.
        if isinstance(error, ConfigError | torch.OutOfMemoryError) or is_out_of_memory(error):
            raise
        said = " ".join(str(error).split())[:300]
        if not isinstance(error, UnsupportedError):
            said = f"{doing} fails ({type(error).__name__}: {said})"
        fix = f"it cannot be served on transformers' code, since {said}; use another model"
        raise config.error("architectures", fix) from error


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[Tensor, None]:
    attend, layers = _current.get()
    call = AttentionCall(next(layers), module, query, key, value, attention_mask, options)
    return attend(call), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, lambda mask_function, **_: Mask(mask_function))
