"""LoRA adapters, and the room that a worker keeps for them."""

from collections import Counter
from collections.abc import Sequence

from pydantic import Field

from disagg_api.spec.base import Name, Section

MAX_ADAPTERS = 512


class Adapter(Section):
    """A LoRA adapter of the model, as PEFT saves it."""

    name: str = Field(min_length=1, max_length=256)
    """The name that clients put in `model` to use it."""
    path: Name
    """A hub id, or a folder with adapter_config.json and adapter_model.safetensors. As for
    `model.name`, the folder may be in an object store."""
    revision: Name | None = None
    """The hub branch, tag or commit. Default: main."""


class Lora(Section):
    """The memory that a worker keeps for adapters, if `model.adapters` is given."""

    max_rank: int = Field(64, ge=1, le=512)
    """The largest rank that an adapter may have."""
    slots: int = Field(8, ge=1, le=256)
    """Adapters that a worker holds at once, and so the most in one batch. The one least recently
    used makes room for another."""


def check_adapters(adapters: Sequence[Adapter], served_name: str) -> None:
    names = Counter([served_name, *(adapter.name for adapter in adapters)])
    for name, count in names.items():
        if count > 1:
            other = "the model" if name == served_name else "another adapter"
            raise ValueError(f"model.adapters: {name!r} is also the name of {other}; rename it")
