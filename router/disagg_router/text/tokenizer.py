"""Turns prompts and chats into token ids, without transformers, which would import torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from disagg_api.errors import Code, RequestError
from disagg_api.model_files import read_json
from disagg_api.spec import MAX_TOKENS
from disagg_api.spec.router import Router
from disagg_api.tokens.backend import load_backend
from disagg_router.chat.dialect import Dialect
from disagg_router.schema.strict import invalid
from disagg_router.text.chat_template import ChatTemplate, find_template_source, own_template_source
from disagg_router.text.token_bytes import TokenBytes

# Ordinary text has fewer characters in a token, so text this much over the limit is suspect.
_CHARS_PER_TOKEN = 8
# Cutting a text can add a few tokens at the cut.
_CUT_MARGIN_TOKENS = 64
# Of a text that need not fit the context, since it is only to be counted or truncated.
MAX_COUNTED_TOKENS = 1 << 18


class Tokenizer:
    """Encoding releases the GIL, and may be called from any thread."""

    def __init__(self, folder: Path, settings: Router | None = None) -> None:
        settings = settings or Router.model_validate({})
        config, generation_config, tokenizer_config, token_map = (
            read_json(path) if (path := folder / f"{name}.json").is_file() else {}
            for name in ("config", "generation_config", "tokenizer_config", "special_tokens_map")
        )
        special_tokens = _named_tokens(token_map) | _named_tokens(tokenizer_config)
        self._backend = load_backend(folder, tokenizer_config)
        source = settings.chat_template or find_template_source(folder, tokenizer_config)
        if source is None:
            source = own_template_source(config.get("model_type"))
        self._template = None if source is None else ChatTemplate(source, special_tokens)
        self.dialect = Dialect.of(self._backend, source or "", settings)
        # With no special tokens, with those that divide a chat answer, and with all.
        self.token_bytes = TokenBytes(self._backend, lambda _: False)
        self.marked_bytes = TokenBytes(self._backend, self.dialect.is_marker)
        self.spelled_bytes = TokenBytes(self._backend, lambda _: True)
        # A multimodal wrapper keeps the language model's fields in a section.
        text = section if isinstance(section := config.get("text_config"), dict) else config
        # Embeddings are often padded beyond the tokenizer's vocabulary.
        self.vocab_size: int = text.get("vocab_size") or self._backend.get_vocab_size()
        self.max_positions: int = text.get("max_position_embeddings") or MAX_TOKENS
        self.end_of_text_ids = _ids_among(
            generation_config.get("eos_token_id"),
            config.get("eos_token_id"),
            text.get("eos_token_id"),
            self._backend.token_to_id(special_tokens.get("eos_token", "")),
        )

    def render_chat(self, variables: Mapping[str, Any], *, open_ended: bool = False) -> str:
        if self._template is None:
            fix = "use /v1/completions, or set router.chatTemplate"
            raise invalid("messages", f"this model has no chat template; {fix}")
        return self._template.render(variables, open_ended=open_ended)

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
        if isinstance(prompt, str):
            most = max_tokens if keep_last is None else max(max_tokens, MAX_COUNTED_TOKENS)
            prompt = self.encode(prompt, most, param, add_special_tokens=add_special_tokens)
        return self._checked_prompt(prompt[-keep_last:] if keep_last else prompt, max_tokens, param)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        text: str = self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens)
        return text

    def spelling(self, token_id: int) -> str | None:
        return self._backend.id_to_token(token_id)

    def id_of(self, spelling: str) -> int | None:
        return self._backend.token_to_id(spelling)

    def for_grammars(self) -> str:
        return self._backend.to_str()

    def check_ids(self, token_ids: Sequence[int], param: str) -> None:
        if token_ids and (largest := max(token_ids)) >= self.vocab_size:
            last = self.vocab_size - 1
            raise invalid(param, f"token id {largest} is outside the vocabulary, 0 to {last}")

    def encode(
        self, text: str, max_tokens: int, param: str, *, add_special_tokens: bool
    ) -> list[int]:
        """Tries ever longer starts of a long text, so that refusing it costs little."""
        chars = _CHARS_PER_TOKEN * (max_tokens + _CUT_MARGIN_TOKENS)
        while True:
            (encoding,) = self._backend.encode_batch_fast(
                [text[:chars]], add_special_tokens=add_special_tokens
            )
            if chars >= len(text):
                return list(encoding.ids)
            if len(encoding) > max_tokens + _CUT_MARGIN_TOKENS:
                raise _too_long(f"more than {max_tokens}", max_tokens, param)
            chars *= 2

    def _checked_prompt(self, ids: Sequence[int], max_tokens: int, param: str) -> Sequence[int]:
        if not ids:
            raise invalid(param, "there are no tokens in it")
        if len(ids) >= max_tokens:
            raise _too_long(str(len(ids)), max_tokens, param)
        self.check_ids(ids, param)
        return ids


def _too_long(count: str, max_tokens: int, param: str) -> RequestError:
    return RequestError(
        Code.CONTEXT_LENGTH_EXCEEDED,
        f"the maximum context length is {max_tokens} tokens, answer included, but the prompt has "
        f"{count}; shorten the {param}",
        param,
    )


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Entries such as `bos_token`, which hold either the text or an object around it."""
    texts = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _ids_among(*settings: object) -> tuple[int, ...]:
    values = [v for each in settings for v in (each if isinstance(each, list) else [each])]
    return tuple(sorted({value for value in values if type(value) is int and value >= 0}))
