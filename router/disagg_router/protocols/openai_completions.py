"""OpenAI's /v1/completions."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, TypeAlias

from pydantic import BeforeValidator, Discriminator, Field, Tag

from disagg_router.protocols.base import Delta, GenerationRequest, ResponseContext
from disagg_router.protocols.common_fields import TokenId
from disagg_router.protocols.messages import Json
from disagg_router.protocols.openai import (
    MAX_CHOICES,
    OpenAIFormatter,
    OpenAIRequest,
    TopCount,
    scored_output,
    scored_prompt,
)
from disagg_router.validation import NoOpValues


def _false_as_none(value: object) -> object:
    return None if value is False else value


def _as_prompts(value: object) -> object:
    is_one = not isinstance(value, list) or not value or not isinstance(value[0], str | list)
    return [value] if is_one else value


def _prompt_kind(value: object) -> str | None:
    if isinstance(value, str):
        return "<text>"
    return "<ids>" if isinstance(value, list) else None


Prompt: TypeAlias = Annotated[
    Annotated[str, Field(min_length=1), Tag("<text>")]
    | Annotated[list[TokenId], Field(min_length=1, fail_fast=True), Tag("<ids>")],
    Discriminator(
        _prompt_kind,
        custom_error_type="prompt",
        custom_error_message="must be a string, a list of token ids, or a list of either",
    ),
]


class CompletionRequest(OpenAIRequest):
    path = "/v1/completions"
    id_prefix = "cmpl"
    operation = "text_completion"
    no_op_values: ClassVar[NoOpValues] = {
        **OpenAIRequest.no_op_values,
        "suffix": ("",),
        "detokenize": (True,),
        "return_context_logits": (False,),
        "tools": ([],),
    }

    prompt: Annotated[
        list[Prompt], Field(max_length=MAX_CHOICES, fail_fast=True), BeforeValidator(_as_prompts)
    ]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Annotated[TopCount | None, BeforeValidator(_false_as_none)] = None

    @property
    def prompt_count(self) -> int:
        return len(self.prompt)

    @property
    def token_limit(self) -> int:
        """OpenAI's default for this route is 16."""
        limit = super().token_limit
        return max(16, self.min_tokens) if limit is None else limit

    @property
    def echoes(self) -> bool:
        return self.echo

    def to_request(self) -> GenerationRequest:
        return self._request_with(
            prompt=self.prompt,
            add_special_tokens=self.add_special_tokens,
            echo=self.echo,
            logprobs=self.logprobs,
        )

    def formatter(self, request: GenerationRequest, context: ResponseContext) -> OpenAIFormatter:
        return CompletionFormatter(self, request, context)


class CompletionFormatter(OpenAIFormatter):
    def __init__(
        self, body: CompletionRequest, request: GenerationRequest, context: ResponseContext
    ) -> None:
        super().__init__(body, request, context, "text_completion")
        self._echo = request.echo
        self._text_offsets: dict[int, int] = {}

    def _add_output(self, choice: Json, delta: Delta) -> None:
        choice["text"], choice["logprobs"] = delta.text, None
        if self._top is not None:
            scored = scored_output(delta)
            echoed: Iterable[bytes] = ()
            if self._echo and delta.start == 0:
                scored = (*scored_prompt(delta), *scored)
                echoed = self._logprobs.as_echoed(delta.generation.request.prompt, delta.text)
            offset = self._text_offsets.get(delta.index, 0)
            choice["logprobs"], offset = self._logprobs.for_completion(
                scored, self._top, offset, echoed
            )
            self._text_offsets[delta.index] = offset
