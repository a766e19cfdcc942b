"""Speculative decoding."""

from typing import Literal

from pydantic import Field

from disagg_api.spec.base import Name, Section


class Speculation(Section):
    """Speculative decoding."""

    method: Literal["none", "mtp", "eagle3", "draft", "ngram"] = "none"
    """The drafter: the model's own MTP layers, an EAGLE3 head, a small model, or n-gram lookup."""
    draft_tokens: int = Field(3, ge=1, le=16)
    """The most tokens to draft in each step."""
    model: Name | None = None
    """The hub id or folder of the head or the small model."""
    acceptance: Literal["exact", "rejection", "relaxed"] = "exact"
    """How drafts are verified. `exact` changes no token."""
