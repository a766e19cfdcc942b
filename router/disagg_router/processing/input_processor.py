"""Input processing: templates and tokenizes a request, and makes an `EngineRequest` per choice."""

import hashlib
import secrets
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from disagg_api.blocks import adapter_salt
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.generation import EngineRequest
from disagg_router.grammar.schemas import ToolSchema
from disagg_router.grammar.spec import GrammarSpec
from disagg_router.parsers.formats import REQUIRED
from disagg_router.parsers.formats.base import ToolFormat
from disagg_router.parsers.output_parser import ParserConfig, Section
from disagg_router.processing.constraints import constraint_of
from disagg_router.protocols.base import MAX_LOGPROBS, GenerationRequest, SamplingParams
from disagg_router.protocols.messages import Chat
from disagg_router.text.tokenizer import Tokenizer
from disagg_router.validation import invalid, quoted

# A GPU keeps this many for each bad word.
MAX_BAD_WORD_TOKENS = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessedRequest:
    """A tokenized request, with what the output processor needs to turn its output into text."""

    engine_requests: Sequence[EngineRequest]
    # For each choice, the echoed prompt that its text starts with.
    echoes: Sequence[str]
    # Set for `max_tokens` 0. A worker always generates one token, which is then dropped.
    prompt_only: bool
    token_bytes: Mapping[int, bytes]
    stop_strings: Sequence[str]
    include_stop: bool
    # None if the output has neither reasoning nor tool calls to parse.
    parser_config: ParserConfig | None
    stream: bool
    # The field to name in errors, and the grammar that is still to be compiled.
    constraint: tuple[str, GrammarSpec] | None

    def with_grammar(self, grammar: str) -> Self:
        logits_params = pb.LogitsParams(grammar=grammar)
        logits_params.MergeFrom(self.engine_requests[0].logits_params or pb.LogitsParams())
        constrained = [replace(each, logits_params=logits_params) for each in self.engine_requests]
        return replace(self, engine_requests=constrained)

    def with_adapter(self, adapter: pb.Adapter) -> Self:
        salt = adapter_salt(self.engine_requests[0].cache_salt, adapter.name, adapter.version)
        adapted = [replace(each, adapter=adapter, cache_salt=salt) for each in self.engine_requests]
        return replace(self, engine_requests=adapted)


def process_request(
    request: GenerationRequest,
    tokenizer: Tokenizer,
    max_seq_len: int,
    *,
    tenant: bytes,
    traceparent: str,
) -> ProcessedRequest:
    prompt = request.prompt
    given = [prompt.render(tokenizer)] if isinstance(prompt, Chat) else prompt
    encoded = (
        tokenizer.encode_prompt(
            each,
            max_seq_len,
            param="messages" if isinstance(prompt, Chat) else "prompt",
            add_special_tokens=request.add_special_tokens,
            keep_last=request.truncate_prompt_tokens,
        )
        for each in given
    )
    # Arrays take a ninth of the memory of lists, and are held until the request ends.
    prompts = [array("I", ids) for ids in encoded]
    parser_config = None
    if isinstance(prompt, Chat):
        parser_config = _parser_config(request, prompt, tokenizer, str(given[0]))
    token_bytes = tokenizer.token_bytes if parser_config is None else tokenizer.marked_bytes
    echoes = [_echo(request, tokenizer, *each) for each in zip(given, prompts, strict=True)]
    return ProcessedRequest(
        engine_requests=_engine_requests(request, tokenizer, prompts, tenant, traceparent),
        echoes=[echo for echo in echoes for _ in range(request.n)],
        prompt_only=request.max_tokens == 0,
        token_bytes=token_bytes if request.skip_special_tokens else tokenizer.spelled_bytes,
        stop_strings=request.stop,
        include_stop=request.include_stop_str_in_output,
        parser_config=parser_config,
        stream=request.stream,
        constraint=constraint_of(request, tokenizer, parser_config),
    )


def _engine_requests(
    request: GenerationRequest,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    tenant: bytes,
    traceparent: str,
) -> list[EngineRequest]:
    params = SamplingParams(**{**tokenizer.sampling_defaults, **request.sampling})
    tokenizer.check_ids(request.stop_token_ids, "stop_token_ids")
    # Every token is checked against these, so most requests share the tokenizer's own tuple.
    stop_token_ids = () if request.ignore_eos else tokenizer.end_of_text_ids
    if request.stop_token_ids:
        stop_token_ids = tuple(sorted({*request.stop_token_ids, *stop_token_ids}))
    salt = hashlib.sha256(request.cache_salt.encode()).digest() if request.cache_salt else b""
    shared = EngineRequest(
        prompt=(),
        max_tokens=1 if request.max_tokens == 0 else request.max_tokens,
        min_tokens=request.min_tokens,
        stop_token_ids=stop_token_ids,
        logits_params=_logits_params(
            request, params, tokenizer, request.n * sum(map(len, prompts))
        ),
        # The tenant comes first, so that no `cache_salt` can reach another tenant's blocks.
        cache_salt=tenant + salt,
        tokenizer=tokenizer.digest,
        traceparent=traceparent,
    )
    return [
        replace(shared, prompt=prompt, sampling=_sampling(params, request.seed, choice))
        for prompt in prompts
        for choice in range(request.n)
    ]


def _sampling(params: SamplingParams, seed: int | None, choice: int) -> pb.Sampling:
    return pb.Sampling(
        temperature=params.temperature,
        # A `top_p` of 0 leaves only the likeliest token.
        top_p=params.top_p or 1.0,
        top_k=max(params.top_k, 0) if params.top_p else 1,
        # Drawn here and not by a worker, so that a replay on another worker draws the same tokens.
        seed=secrets.randbits(64) if seed is None else seed % (1 << 64),
        choice=choice,
    )


def _logits_params(
    request: GenerationRequest, params: SamplingParams, tokenizer: Tokenizer, prompt_tokens: int
) -> pb.LogitsParams | None:
    tokenizer.check_ids(list(request.logit_bias), "logit_bias")
    tokenizer.check_ids(request.allowed_token_ids, "allowed_token_ids")
    asked = (request.prompt_logprobs, request.logprobs if request.echo else None)
    prompt_top = max((count for count in asked if count is not None), default=None)
    if prompt_top is not None and prompt_tokens * (1 + prompt_top) > MAX_LOGPROBS:
        name = "logprobs" if request.prompt_logprobs is None else "prompt_logprobs"
        raise invalid(name, f"the prompts would have over {MAX_LOGPROBS}; ask for fewer")
    logits_params = pb.LogitsParams(
        min_p=params.min_p,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=None if params.repetition_penalty == 1 else params.repetition_penalty,
        logit_bias=request.logit_bias,
        bad_words=_bad_words(request.bad_words, tokenizer),
        allowed_token_ids=request.allowed_token_ids,
        logprobs=request.logprobs,
        prompt_logprobs=prompt_top,
    )
    return logits_params if logits_params.ByteSize() else None


def _bad_words(words: Sequence[str], tokenizer: Tokenizer) -> list[pb.TokenSequence]:
    """Returns each word's tokens, as it is at the start of a text and as it is after a space."""
    sequences = set()
    for word in words:
        for text in (word.lstrip() or word, f" {word.lstrip()}" if word.strip() else word):
            ids = tokenizer.backend.encode(text, add_special_tokens=False).ids
            if not 0 < len(ids) <= MAX_BAD_WORD_TOKENS:
                problem = f"{quoted(word)} has {len(ids)} tokens, not 1 to {MAX_BAD_WORD_TOKENS}"
                raise invalid("bad_words", f"{problem}; change it")
            sequences.add(tuple(ids))
    return [pb.TokenSequence(token_ids=ids) for ids in sorted(sequences)]


def _echo(
    request: GenerationRequest, tokenizer: Tokenizer, given: str | Sequence[int], ids: Sequence[int]
) -> str:
    if not request.echo:
        return ""
    if isinstance(given, str) and len(ids) != request.truncate_prompt_tokens:
        return given
    return tokenizer.decode(ids, skip_special_tokens=request.skip_special_tokens)


def _parser_config(
    request: GenerationRequest, chat: Chat, tokenizer: Tokenizer, prompt: str
) -> ParserConfig | None:
    model = tokenizer.output_format
    continued = chat.messages[-1].content if chat.continue_final_message else ""
    first = model.first_section(prompt, continued)
    tool_format: ToolFormat | None = None
    functions = [tool.function for tool in chat.tools if request.tool_choice != "none"]
    tools = {f.name: ToolSchema(f.parameters, bool(f.strict)) for f in functions}
    if request.tool_choice == "required":
        named = {k: v for k, v in tools.items() if request.tool_name in (None, k)}
        if not named:
            raise invalid("tool_choice", "asks for a tool that is not among `tools`; add it")
        tool_format = model.tool_format if model.tool_format.has_channels else REQUIRED
        tools = {name: replace(tool, strict=True) for name, tool in named.items()}
    elif tools:
        if not tokenizer.can_read_calls:
            fix = "set router.toolFormat, or tool_choice to required"
            raise invalid("tools", f"it is not known how this model writes its calls; {fix}")
        tool_format = model.tool_format
    if tool_format is None and first is Section.ANSWER:
        return None
    earlier = sum(len(message.tool_calls) for message in chat.messages)
    return ParserConfig(
        first=first,
        is_continued=bool(continued),
        think_tags=model.think_tags,
        has_channels=model.tool_format.has_channels,
        tool_format=tool_format,
        tools=tools,
        parallel=request.parallel_tool_calls and request.tool_name is None,
        first_index=earlier if model.tool_format.numbered else None,
    )
