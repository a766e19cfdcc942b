"""From a checked request to its jobs, one for each choice, and to how their tokens become text."""

import hashlib
import secrets
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.generation import EngineRequest
from disagg_router.grammar.spec import GrammarSpec
from disagg_router.parsers.output_parser import THINK_END, THINK_START, ParserConfig, Section
from disagg_router.parsers.tool_calls import REQUIRED
from disagg_router.protocols.messages import Chat
from disagg_router.protocols.openai import ChatCompletionRequest, CompletionRequest
from disagg_router.protocols.openai_logprobs import MAX_LOGPROBS
from disagg_router.text.tokenizer import Tokenizer
from disagg_router.validation import invalid

Body: TypeAlias = CompletionRequest | ChatCompletionRequest


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessedRequest:
    engine_requests: Sequence[EngineRequest]
    # For each job, the text that its answer starts with.
    echoes: Sequence[str]
    # The client wants the prompt alone, so the one token that a job must generate is dropped.
    prompt_only: bool
    token_bytes: Mapping[int, bytes]
    stop_strings: Sequence[str]
    include_stop: bool
    # None where the text is all content.
    parser_config: ParserConfig | None
    # The field that asks for one, and what it asks for.
    constraint: tuple[str, GrammarSpec] | None

    def with_grammar(self, grammar: str) -> Self:
        controls = pb.Controls(grammar=grammar)
        controls.MergeFrom(self.engine_requests[0].controls or pb.Controls())
        return replace(
            self,
            engine_requests=[
                replace(request, controls=controls) for request in self.engine_requests
            ],
        )


def chat_text(chat: Chat, tokenizer: Tokenizer) -> str:
    return tokenizer.render_chat(chat.template_variables(), open_ended=chat.continue_final_message)


def process_request(
    body: Body, tokenizer: Tokenizer, max_seq_len: int, *, tenant: bytes, traceparent: str
) -> ProcessedRequest:
    if defaults := tokenizer.sampling_defaults:
        unset = defaults.keys() - body.model_fields_set
        body = body.model_copy(update={name: defaults[name] for name in unset})
    is_chat = isinstance(body, ChatCompletionRequest)
    given = [chat_text(body, tokenizer)] if isinstance(body, ChatCompletionRequest) else body.prompt
    encoded = (
        tokenizer.encode_prompt(
            prompt,
            max_seq_len,
            param="messages" if is_chat else "prompt",
            add_special_tokens=body.add_special_tokens,
            keep_last=body.truncate_prompt_tokens,
        )
        for prompt in given
    )
    # A ninth of the size of lists, for as long as the request waits and runs.
    prompts = [array("I", ids) for ids in encoded]
    parser_config = (
        _parser_config(body, tokenizer, prompts[0])
        if isinstance(body, ChatCompletionRequest)
        else None
    )
    token_bytes = tokenizer.token_bytes if parser_config is None else tokenizer.marked_bytes
    echoes = [_echo(body, tokenizer, *each) for each in zip(given, prompts, strict=True)]
    return ProcessedRequest(
        engine_requests=_jobs(body, tokenizer, prompts, _salt(body, tenant), traceparent),
        echoes=[echo for echo in echoes for _ in range(body.n)],
        prompt_only=body.token_limit == 0,
        token_bytes=token_bytes if body.skip_special_tokens else tokenizer.spelled_bytes,
        stop_strings=body.stop,
        include_stop=body.include_stop_str_in_output,
        parser_config=parser_config,
        constraint=_constraint(body, tokenizer, parser_config),
    )


def _jobs(
    body: Body,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    salt: bytes,
    traceparent: str,
) -> list[EngineRequest]:
    tokenizer.check_ids(body.stop_token_ids, "stop_token_ids")
    # Each token is checked against these, so most requests share the tokenizer's own tuple.
    stop_token_ids = () if body.ignore_eos else tokenizer.end_of_text_ids
    if body.stop_token_ids:
        stop_token_ids = tuple(sorted({*body.stop_token_ids, *stop_token_ids}))
    shared = EngineRequest(
        prompt=(),
        max_tokens=1 if body.token_limit == 0 else body.token_limit,
        min_tokens=body.min_tokens,
        stop_token_ids=stop_token_ids,
        controls=_controls(body, tokenizer, body.n * sum(map(len, prompts))),
        cache_salt=salt,
        tokenizer=tokenizer.digest,
        traceparent=traceparent,
    )
    return [
        replace(shared, prompt=prompt, sampling=_sampling(body, choice))
        for prompt in prompts
        for choice in range(body.n)
    ]


def _salt(body: Body, tenant: bytes) -> bytes:
    """No `cache_salt` can reach another tenant's blocks."""
    return tenant + (hashlib.sha256(body.cache_salt.encode()).digest() if body.cache_salt else b"")


def _sampling(body: Body, choice: int) -> pb.Sampling:
    # Drawn here and not by a worker, so that a replay on another worker draws the same tokens.
    seed = secrets.randbits(64) if body.seed is None else body.seed % (1 << 64)
    return pb.Sampling(
        temperature=body.temperature,
        # A `top_p` of 0 leaves only the likeliest token.
        top_p=body.top_p or 1.0,
        top_k=max(body.top_k, 0) if body.top_p else 1,
        seed=seed,
        choice=choice,
    )


def _controls(body: Body, tokenizer: Tokenizer, prompt_tokens: int) -> pb.Controls | None:
    biases = {int(token): bias for token, bias in body.logit_bias.items()}
    tokenizer.check_ids(list(biases), "logit_bias")
    asked = (body.prompt_logprobs, body.top_count if body.echoes else None)
    prompt_top = max((count for count in asked if count is not None), default=None)
    if prompt_top is not None and prompt_tokens * (1 + prompt_top) > MAX_LOGPROBS:
        name = "logprobs" if body.prompt_logprobs is None else "prompt_logprobs"
        raise invalid(name, f"the prompts would have over {MAX_LOGPROBS}; ask for fewer")
    controls = pb.Controls(
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=None if body.repetition_penalty == 1 else body.repetition_penalty,
        logit_bias=biases,
        logprobs=body.top_count,
        prompt_logprobs=prompt_top,
    )
    return controls if controls.ByteSize() else None


def _echo(body: Body, tokenizer: Tokenizer, given: str | Sequence[int], ids: Sequence[int]) -> str:
    if not body.echoes:
        return ""
    if isinstance(given, str) and len(ids) != body.truncate_prompt_tokens:
        return given
    return tokenizer.decode(ids, skip_special_tokens=body.skip_special_tokens)


def _parser_config(
    body: ChatCompletionRequest, tokenizer: Tokenizer, prompt: Sequence[int]
) -> ParserConfig | None:
    first, tool_format = tokenizer.output_format.first_section(prompt), None
    if body.requires_call:
        tool_format = REQUIRED
    elif body.tools and body.tool_choice == "auto":
        tool_format = tokenizer.output_format.tool_format
        if tool_format is None:
            fix = "set router.toolFormat, or tool_choice to required"
            raise invalid("tools", f"it is not known how this model writes its calls; {fix}")
    if tool_format is None and first is Section.BEFORE_CONTENT:
        return None
    tools = {tool.function.name: tool.function.parameters or {} for tool in body.tools}
    own_format = tokenizer.output_format.tool_format
    earlier = sum(len(message.tool_calls) for message in body.messages)
    first_index = earlier if own_format and own_format.numbered else None
    return ParserConfig(first, tool_format, tools, body.parallel_tool_calls, first_index)


def _constraint(
    body: Body, tokenizer: Tokenizer, parser_config: ParserConfig | None
) -> tuple[str, GrammarSpec] | None:
    """It holds for the content, and the model's reasoning before that stays free."""
    for param, source in body.constraints():
        if not tokenizer.end_of_text_ids and not body.stop_token_ids:
            raise invalid(param, "this model has no end-of-text token; name one in stop_token_ids")
        if parser_config is None:
            return param, source
        opener = _start_of_calls(parser_config, tokenizer, param)
        return param, _after_thinking(
            source._replace(start_of_calls=opener), parser_config, tokenizer, param
        )
    return None


def _start_of_calls(
    parser_config: ParserConfig, tokenizer: Tokenizer, param: str
) -> tuple[int, ...]:
    form = parser_config.tool_format
    if form is None or form is REQUIRED:
        return ()
    if form.leading:
        problem = f"this model's calls cannot be told from an answer under {param}"
        raise invalid("tool_choice", f"{problem}; set it to none or required")
    opener = form.openers[0]
    return tuple(
        tokenizer.encode(opener, len(opener.encode()) + 1, param, add_special_tokens=False)
    )


def _after_thinking(
    source: GrammarSpec, parser_config: ParserConfig, tokenizer: Tokenizer, param: str
) -> GrammarSpec:
    start, end = map(tokenizer.id_of, (THINK_START, THINK_END))
    if parser_config.first is Section.REASONING:
        if end is None:
            raise invalid(param, f"this model has no {THINK_END} token to begin after")
        return source._replace(end_of_thinking=end)
    if parser_config.first is Section.UNDECIDED and start is not None and end is not None:
        return source._replace(start_of_thinking=start, end_of_thinking=end)
    return source
