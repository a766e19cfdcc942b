"""Speculative decoding, and the combinations of its fields that cannot work."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from disagg_api.spec.base import MAX_TOKENS, Name, Section

_TokenId: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOKENS)]


class Ngram(Section):
    """Drafts are what followed the sequence's last tokens when they occurred before."""

    min_match: int = Field(3, ge=1, le=16)
    """The fewest last tokens that must have occurred before. Such a match gives one draft, and
    each further matching token one more. Just after an edit to a copy, one token is enough."""
    max_match: int = Field(8, ge=1, le=64)
    """Among earlier places, the longest match wins, counted up to this many tokens. A match of
    this length gives all `draftTokens`."""


class Relaxed(Section):
    """While the model thinks, a draft also passes if it is nearly the likeliest token."""

    top_k: int = Field(10, ge=1, le=1024)
    """A draft must be among this many likeliest tokens."""
    delta: float = Field(0.6, ge=0, le=1)
    """Its probability may be this much below the likeliest token's."""
    begin_thinking_token: _TokenId | None = None
    """The id of the token that opens the thinking phase, such as 128798 in DeepSeek-R1."""
    end_thinking_token: _TokenId | None = None
    """The id of the token that closes it, such as 128799 in DeepSeek-R1."""


class Speculation(Section):
    """Speculative decoding."""

    method: Literal["none", "mtp", "eagle3", "draft", "ngram"] = "none"
    """The drafter: the model's own MTP layers, an EAGLE3 head, a small model, or n-gram lookup."""
    draft_tokens: int = Field(3, ge=1, le=16)
    """The most tokens to draft in each step."""
    model: Name | None = None
    """The hub id or folder of the EAGLE3 head or the small model."""
    revision: Name | None = None
    """Its hub branch, tag or commit. Default: main."""
    acceptance: Literal["exact", "rejection", "relaxed"] = "exact"
    """How drafts are verified. `exact` changes no token. `rejection` keeps the distribution, but
    not a seed's tokens. `relaxed` is lossy."""
    ngram: Ngram = Ngram.model_validate({})
    relaxed: Relaxed = Relaxed.model_validate({})

    @property
    def has_caches(self) -> bool:
        """Whether the drafter has KV of its own, which prefill computes and hands off."""
        return self.method in ("mtp", "eagle3", "draft")

    @property
    def looks_ahead(self) -> bool:
        """Whether that KV depends, at each position, on the next token too."""
        return self.method in ("mtp", "eagle3")

    @property
    def most_drafts(self) -> int:
        return 0 if self.method == "none" else self.draft_tokens


def check_speculation(prefill: Speculation | None, decode: Speculation) -> None:
    """Takes each role's merged settings, and None for a role that has no workers."""
    _check_drafter(decode)
    _check_acceptance(decode)
    if prefill is None or not (prefill.has_caches or decode.has_caches):
        return
    for field in ("method", "model", "revision"):
        if getattr(prefill, field) != getattr(decode, field):
            raise _refusal(
                field,
                "the roles differ, yet prefill computes the drafter's KV for decode; set it once, "
                "in spec.engine",
            )


def _check_drafter(spec: Speculation) -> None:
    loads_model = spec.method in ("eagle3", "draft")
    if loads_model and spec.model is None:
        raise _refusal("model", f"method {spec.method} needs one; give its hub id or folder")
    for field in ("model", "revision"):
        if not loads_model and getattr(spec, field) is not None:
            fix = "remove it, or set method to eagle3 or draft"
            raise _refusal(field, f"method {spec.method} loads no second model; {fix}")
    if spec.method != "ngram" and spec.ngram != Ngram.model_validate({}):
        raise _refusal("ngram", f"method is {spec.method}; set that to ngram, or remove this")
    if spec.ngram.min_match > spec.ngram.max_match:
        raise _refusal("ngram.minMatch", f"it is beyond maxMatch, {spec.ngram.max_match}; lower it")


def _check_acceptance(spec: Speculation) -> None:
    if spec.method == "none" and spec.acceptance != "exact":
        raise _refusal("acceptance", "there are no drafts to accept; set a method, or remove it")
    if spec.method == "ngram" and spec.acceptance == "rejection":
        raise _refusal(
            "acceptance",
            "n-gram drafts have no probabilities, so rejection accepts no more of them than "
            "exact does; set it to exact",
        )
    relaxed = spec.relaxed
    markers = {relaxed.begin_thinking_token, relaxed.end_thinking_token} - {None}
    if spec.acceptance == "relaxed" and len(markers) < 2:
        raise _refusal(
            "relaxed",
            "set beginThinkingToken and endThinkingToken to the two ids that the model's "
            "tokenizer has for them, such as those of <think> and </think>",
        )
    if spec.acceptance != "relaxed" and relaxed != Relaxed.model_validate({}):
        fix = "set that to relaxed, or remove this"
        raise _refusal("relaxed", f"acceptance is {spec.acceptance}; {fix}")


def _refusal(field: str, reason: str) -> ValueError:
    return ValueError(f"engine.speculation.{field}: {reason}")
