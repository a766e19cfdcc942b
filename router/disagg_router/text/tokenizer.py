"""Turns prompts and chats into token ids, without transformers, which would import torch."""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from pydantic import ValidationError
from pydantic.alias_generators import to_camel

from disagg_api.errors import Code, ConfigError, RequestError
from disagg_api.model_files import read_json
from disagg_api.model_files.tokenizer_files import tokenizer_digest
from disagg_api.spec import MAX_TOKENS
from disagg_api.spec.router import Router, SamplingDefaults
from disagg_api.tokens.backend import load_backend
from disagg_router.grammar.lark import Vocabulary
from disagg_router.parsers.output_format import OutputFormat
from disagg_router.text.chat_prompt import render_prompt
from disagg_router.text.chat_template import load_template, named_tokens, optional_json
from disagg_router.text.control_tokens import ControlTokens
from disagg_router.text.detokenizer import TokenBytes
from disagg_router.validation import invalid

# The spec, generation_config.json and a request all have these names.
_FIELDS = [name for name in SamplingDefaults.model_fields if name != "use_generation_config"]
# Fields of generation_config.json that change what transformers generates, with their idle values.
_NOT_APPLIED = {
    "max_new_tokens": None,
    "min_new_tokens": 0,
    "suppress_tokens": None,
    "bad_words_ids": None,
    "stop_strings": None,
}

log = logging.getLogger(__name__)


def sampling_defaults(folder: Path, settings: SamplingDefaults) -> dict[str, Any]:
    """Raises ConfigError."""
    path = folder / "generation_config.json"
    config = read_json(path) if settings.use_generation_config and path.is_file() else {}
    if config.get("do_sample") is False:
        config["temperature"] = 0
    if ignored := [
        name
        for name, idle in _NOT_APPLIED.items()
        if config.get(name, idle) not in (idle, None, [])
    ]:
        log.warning("%s sets %s, which only a request can do here", path, ", ".join(ignored))
    chosen = config | settings.model_dump(exclude_none=True)
    try:
        checked = SamplingDefaults.model_validate({to_camel(f): chosen.get(f) for f in _FIELDS})
    except ValidationError as error:
        problem = error.errors()[0]
        name = problem["loc"][0]
        raise ConfigError(
            f"model.name: {path} has a default for {name} that cannot be used "
            f"({problem['msg']}); correct it, or set router.sampling.{name}"
        ) from None
    return checked.model_dump(include={*_FIELDS}, exclude_none=True)


WINDOW_CHARS = 1 << 15
# The overlap's first quarter lets the later window settle, and its last half may be cut short.
OVERLAP_CHARS = 1 << 10
# In a run of one character, a window that starts out of step with the tokens stays so.
MAX_SHIFT_CHARS = 64


class _Window(NamedTuple):
    start: int
    end: int
    ids: list[int]
    # Where each token starts in the whole text.
    starts: list[int]

    def between(self, low: int, high: int) -> slice:
        return slice(bisect_left(self.starts, low), bisect_left(self.starts, high))


def encode_in_windows(backend: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    """Yields a long text's ids in runs, without the special tokens that go around it.

    The library takes up to 200 bytes for each byte of input. So the text is encoded in overlapping
    windows, joined where both give the same tokens.
    """

    def encode(start: int, chars: int) -> _Window:
        # Unlike `encode`, this releases the GIL.
        (encoding,) = backend.encode_batch([text[start : start + chars]], add_special_tokens=False)
        starts = [start + offset for offset, _ in encoding.offsets]
        return _Window(start, start + chars, encoding.ids, starts)

    window, done = encode(0, WINDOW_CHARS), 0
    while window.end < len(text):
        overlap = window.end - OVERLAP_CHARS
        low, high = overlap + OVERLAP_CHARS // 4, overlap + OVERLAP_CHARS // 2
        ours, first = window.between(low, high), bisect_left(window.starts, overlap)
        boundary = window.starts[first] if first < ours.start else overlap
        for start in range(boundary, boundary - MAX_SHIFT_CHARS, -1):
            trial = encode(start, window.end - start)
            theirs = trial.between(low, high)
            if (trial.ids[theirs], trial.starts[theirs]) == (window.ids[ours], window.starts[ours]):
                yield window.ids[done : ours.start]
                window, done = encode(start, WINDOW_CHARS), theirs.start
                break
        else:
            window = encode(window.start, window.end - window.start + WINDOW_CHARS)
    yield window.ids[done:]


class Tokenizer:
    """Encoding releases the GIL, and may be called from any thread."""

    def __init__(self, folder: Path, settings: Router | None = None) -> None:
        settings = settings or Router.model_validate({})
        config, generation_config, tokenizer_config = (
            optional_json(folder, name)
            for name in ("config", "generation_config", "tokenizer_config")
        )
        self.digest = tokenizer_digest(folder)
        self.backend = load_backend(folder, tokenizer_config)
        self.template = load_template(folder, settings)
        self.sampling_defaults = sampling_defaults(folder, settings.sampling)
        source = self.template.source + self.template.for_tools.source if self.template else ""
        self.output_format = OutputFormat.of(source, settings)
        self._controls = ControlTokens(
            self.backend,
            lambda spelling: spelling in source or self.output_format.is_marker(spelling),
        )
        # The ids that `add_special_tokens` puts before a text, and after it.
        sample = self.backend.encode("a")
        own = [i for i, sequence in enumerate(sample.sequence_ids) if sequence is not None] or [0]
        self._opening, self._closing = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]
        # Token bytes with no special tokens, with only the parser's markers, and with all.
        self.token_bytes = TokenBytes(self.backend, lambda _: False)
        self.marked_bytes = TokenBytes(self.backend, self.output_format.is_marker)
        self.spelled_bytes = TokenBytes(self.backend, lambda _: True)
        # A multimodal wrapper keeps the language model's fields in a section.
        text = section if isinstance(section := config.get("text_config"), dict) else config
        # Embeddings are often padded beyond the tokenizer's vocabulary.
        self.vocab_size: int = text.get("vocab_size") or self.backend.get_vocab_size()
        self.max_positions: int = text.get("max_position_embeddings") or MAX_TOKENS
        self.class_name = tokenizer_config.get("tokenizer_class") or "PreTrainedTokenizerFast"
        self.named_tokens = named_tokens(folder)
        if not self.named_tokens:
            # As in GPT-2, whose tokenizer class in transformers has them built in.
            for name in ("bos_token", "eos_token"):
                ids = _ids_among(text.get(f"{name}_id"))
                for token in filter(None, map(self.backend.id_to_token, ids)):
                    self.named_tokens.setdefault(name, token)
        self.end_of_text_ids = _ids_among(
            generation_config.get("eos_token_id"),
            config.get("eos_token_id"),
            text.get("eos_token_id"),
            self.backend.token_to_id(self.named_tokens.get("eos_token", "")),
            *map(self.backend.token_to_id, self.output_format.tool_format.stop_tokens),
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.backend)

    @property
    def can_read_calls(self) -> bool:
        """False if the template teaches the model a format for its calls that is none of ours."""
        template = self.template.for_tools if self.template else None
        teaches = template and template.shows_tools and template.shows_calls
        return self.output_format.is_tool_format_known or not teaches

    def render_chat(self, variables: Mapping[str, Any], *, open_ended: bool = False) -> str:
        """Renders the chat template. The text may hold escape marks, so it is only for encoding."""
        if self.template is None:
            fix = "use /v1/completions, or set router.chatTemplate"
            raise invalid("messages", f"this model has no chat template; {fix}")
        form = self.output_format.tool_format
        # Harmony's markers are never part of a message, so in a reply they can only be quoted.
        escaped = self._controls.escape_chat(variables, trusts_markup=not form.has_channels)
        return render_prompt(self.template, escaped, form, open_ended=open_ended)

    def encode_prompt(
        self,
        prompt: str | Sequence[int],
        max_tokens: int,
        *,
        param: str = "prompt",
        add_special_tokens: bool = True,
        keep_last: int | None = None,
    ) -> Sequence[int]:
        """Token ids that leave room for an answer within `max_tokens`."""
        ids: list[int] = []
        runs = self._runs(prompt, add_special_tokens) if isinstance(prompt, str) else [prompt]
        for run in runs:
            if len(ids) >= max_tokens:
                raise _too_long(f"at least {len(ids)}", max_tokens, param)
            ids += run
            if keep_last:
                del ids[:-keep_last]
        if not ids:
            raise invalid(param, "there are no tokens in it")
        if len(ids) >= max_tokens:
            raise _too_long(str(len(ids)), max_tokens, param)
        self.check_ids(ids, param)
        return ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        text: str = self.backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens)
        return text

    def check_ids(self, token_ids: Sequence[int], param: str) -> None:
        if token_ids and (largest := max(token_ids)) >= self.vocab_size:
            last = self.vocab_size - 1
            raise invalid(param, f"token id {largest} is outside the vocabulary, 0 to {last}")

    def encode(
        self, text: str, max_tokens: int, param: str, *, add_special_tokens: bool
    ) -> list[int]:
        """Encodes a text that need not fit the context."""
        ids: list[int] = []
        for run in self._runs(text, add_special_tokens):
            ids += run
            if len(ids) > max_tokens:
                problem = f"it has over {max_tokens} tokens, the most that are counted; split it"
                raise invalid(param, problem)
        return ids

    def _runs(self, text: str, add_special_tokens: bool) -> Iterator[Sequence[int]]:
        """Yields the ids in parts, so that refusing a long text costs little."""
        backend, real_ids = self._controls.encoder_for(text)
        if add_special_tokens:
            yield self._opening
        if len(text) > WINDOW_CHARS:
            runs = encode_in_windows(backend, text)
        else:
            runs = (e.ids for e in backend.encode_batch_fast([text], add_special_tokens=False))
        for run in runs:
            yield [real_ids.get(each, each) for each in run] if real_ids else run
        if add_special_tokens and self._closing:
            yield self._closing


def _too_long(count: str, max_tokens: int, param: str) -> RequestError:
    return RequestError(
        Code.CONTEXT_LENGTH_EXCEEDED,
        f"the maximum context length is {max_tokens} tokens, answer included, but the prompt has "
        f"{count}; shorten the {param}",
        param,
    )


def _ids_among(*settings: object) -> tuple[int, ...]:
    values = [v for each in settings for v in (each if isinstance(each, list) else [each])]
    return tuple(sorted({value for value in values if type(value) is int and value >= 0}))
