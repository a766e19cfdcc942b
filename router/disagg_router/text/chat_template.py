"""A model's chat template, rendered in a sandbox in the dialect that transformers defines."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from disagg_api.errors import ConfigError, RequestError
from disagg_router.text.control_tokens import without_marks
from disagg_router.validation import invalid, quoted

# Marks a place in a message, to be found again in the prompt.
_CUT = "\ufdd0cut\ufdd1"
_TRIAL_WORDS = "31415926"
# Any other variable came in `chat_template_kwargs`.
_ALWAYS_GIVEN = {"messages", "add_generation_prompt"}
_OPTIONAL_FIELDS = {"tools", "documents", "reasoning_effort"}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], field: str) -> None:
        """Compiles it. `field` is the spec field to name in a ConfigError."""
        self.source, self._field = source, field
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        names = {
            **special_tokens,
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        try:
            self._template = environment.from_string(source, names)
            self._variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"{field}: the chat template is broken at line {error.lineno}: {error.message}"
            ) from None

    def check(self) -> None:
        """Raises ConfigError if it would give the model a prompt without the user's words."""
        user = {"role": "user", "content": _TRIAL_WORDS}
        for messages in ([user], [{"role": "system", "content": "Hello"}, user]):
            variables = {"tools": None, "documents": None, "add_generation_prompt": True}
            try:
                if _TRIAL_WORDS in self._render(variables, messages):
                    return
            except RequestError:
                # It may need variables of its own, and tells a request that lacks them.
                if messages[0] is not user:
                    return
        raise ConfigError(
            f"{self._field}: the chat template does not show a user's message; set "
            "router.chatTemplate to one that does, or to the path of its file"
        )

    def render(self, variables: Mapping[str, Any], *, open_ended: bool = False) -> str:
        """Renders the prompt. With `open_ended`, it stops where the last message's text does."""
        self._check_used(variables)
        messages = variables["messages"]
        if open_ended:
            messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _CUT}]
        text = self._render(variables, messages)
        if open_ended and _CUT not in text:
            raise invalid("continue_final_message", "the chat template leaves that message out")
        return text.rpartition(_CUT)[0] if open_ended else text

    def _check_used(self, variables: Mapping[str, Any]) -> None:
        for name in sorted(variables.keys() - self._variables - _ALWAYS_GIVEN):
            is_field = name in _OPTIONAL_FIELDS
            if variables[name] or not is_field:
                param = name if is_field else "chat_template_kwargs"
                what = "this" if is_field else quoted(name)
                fix = "remove it, or set router.chatTemplate to one that does"
                raise invalid(param, f"the model's chat template does not use {what}; {fix}")

    def _render(self, variables: Mapping[str, Any], messages: Sequence[Mapping[str, Any]]) -> str:
        try:
            try:
                return self._template.render(variables, messages=messages)
            except TypeError:
                # DeepSeek's templates add a call's arguments to a string.
                return self._template.render(variables, messages=list(map(_as_text, messages)))
        except Exception as error:  # A template is a program, and may raise anything.
            problem = f"the model's chat template refused them: {without_marks(str(error))}"
            raise invalid("messages", problem) from None


def _as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    calls = [
        {
            **call,
            "function": {**call["function"], "arguments": _to_json(call["function"]["arguments"])},
        }
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, this leaves HTML characters and the order of keys alone."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
