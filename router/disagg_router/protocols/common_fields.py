"""The fields that every generating route takes, under the names that vLLM gives them."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeAlias

from pydantic import BeforeValidator, Field

from disagg_api.spec import MAX_TOKENS
from disagg_router.grammar.spec import GrammarSpec
from disagg_router.protocols.base import GenerationRequest, RequestBody, SamplingParams
from disagg_router.validation import NoOpValues, Refusal, invalid

MAX_STOP_STRINGS = 32
MAX_STOP_CHARS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_LOGIT_BIASES = 1024
MAX_BAD_WORDS = 128
MAX_ALLOWED_TOKEN_IDS = 1 << 14


def _without_empty(value: object) -> object:
    """Forms send an empty string for no stop."""
    value = [value] if isinstance(value, str) else value
    return [each for each in value if each != ""] if isinstance(value, list) else value


TokenId: TypeAlias = Annotated[int, Field(ge=0, lt=1 << 32)]
TokenCount: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
TokenLimit: TypeAlias = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
_Phrase: TypeAlias = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]
StopStrings: TypeAlias = Annotated[
    list[_Phrase],
    Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
    BeforeValidator(_without_empty),
]
LogitBias: TypeAlias = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]


class CommonFields(RequestBody):
    ignored_fields: ClassVar[tuple[str, ...]] = (
        "guided_decoding_backend",
        "mm_processor_kwargs",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "spaces_between_special_tokens",
        "store",
    )
    no_op_values: ClassVar[NoOpValues] = {
        **dict.fromkeys(("best_of", "length_penalty", "num_beams", "tfs_z", "typical_p"), (1,)),
        **dict.fromkeys(("mirostat", "no_repeat_ngram_size", "top_a", "top_p_min"), (0,)),
        **dict.fromkeys(("early_stopping", "use_beam_search"), (False,)),
        "do_sample": (True,),
        "logits_processors": ([],),
        "vllm_xargs": ({},),
        **dict.fromkeys(("disaggregated_params", "kv_transfer_params", "lora_request"), ()),
        **dict.fromkeys(("chat_template", "prompt_embeds", "prompt_token_ids"), ()),
        **dict.fromkeys(("guided_whitespace_pattern", "moderation", "structural_tag"), ()),
    }
    refusals: ClassVar[Mapping[str, Refusal]] = {
        "extra_body": Refusal("put its fields in the body itself", no_op_values=({},)),
    }

    model: str | None = None
    min_tokens: TokenCount = 0
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: LogitBias = Field({}, max_length=MAX_LOGIT_BIASES)
    bad_words: list[_Phrase] = Field([], max_length=MAX_BAD_WORDS, fail_fast=True)
    allowed_token_ids: list[TokenId] = Field(
        [], min_length=1, max_length=MAX_ALLOWED_TOKEN_IDS, fail_fast=True
    )
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 63)
    stop_token_ids: list[TokenId] = Field([], max_length=MAX_STOP_TOKEN_IDS, fail_fast=True)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # -1 keeps as many as fit.
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, le=MAX_TOKENS)] | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    stream: bool = False
    # Lower is sooner.
    priority: int = Field(0, ge=-(1 << 63), lt=1 << 63)
    # Without API keys, it tells clients apart.
    user: str | None = None

    @property
    @abstractmethod
    def token_limit(self) -> int | None: ...

    @abstractmethod
    def constraints(self) -> list[tuple[str, GrammarSpec]]:
        """Lists the requested grammars, each with the name of its field."""

    def check_combinations(self) -> None:
        limit = self.token_limit
        if limit is not None and self.min_tokens > limit:
            raise invalid("min_tokens", f"is more than max_tokens, {limit}; lower it")
        if self.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", "must be 1 or more, or -1 for as many as fit")
        match [name for name, _ in self.constraints()]:
            case [first, second, *_]:
                raise invalid(second, f"{first} already constrains the answer; send only one")
            case [name] if self.ignore_eos or self.min_tokens:
                other = "ignore_eos" if self.ignore_eos else "min_tokens"
                raise invalid(other, f"{name} decides where the answer ends; send only one")

    def _request_with(self, **own_fields: Any) -> GenerationRequest:
        """Adds the shared fields. Those that are named as in the neutral request carry over."""
        names = type(self).model_fields.keys() & GenerationRequest.__dataclass_fields__.keys()
        given = self.model_fields_set.intersection(SamplingParams._fields)
        converted: dict[str, Any] = {
            "max_tokens": self.token_limit,
            "sampling": {name: getattr(self, name) for name in given},
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "constraint": next(iter(self.constraints()), None),
        }
        shared = {name: getattr(self, name) for name in names}
        return GenerationRequest(**shared | converted | own_fields)
