"""Finds a model's chat template, and renders it in a Jinja sandbox as transformers does."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from disagg_api.errors import ConfigError, RequestError
from disagg_api.model_files import read_json
from disagg_api.spec.router import MAX_TEMPLATE_CHARS, Router
from disagg_api.spec_file.problems import shown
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
        problem = "does not show a user's message"
        for messages in ([user], [{"role": "system", "content": "Hello"}, user]):
            variables = {"tools": None, "documents": None, "add_generation_prompt": True}
            try:
                if _TRIAL_WORDS in self._render(variables, messages):
                    return
            except RequestError as error:
                # By `raise_exception` it may ask for variables of its own, which requests can give.
                if not isinstance(error.__context__, _RefusedError):
                    problem = f"fails on a user's message ({error.__context__})"
                elif messages[0] is not user:
                    return
        raise ConfigError(
            f"{self._field}: the chat template {problem}; set router.chatTemplate to one that "
            "shows it, or to the path of its file"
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


class _RefusedError(jinja2.TemplateError):
    pass


def _refuse(message: str) -> NoReturn:
    raise _RefusedError(message)


_FIELD = "router.chatTemplate"


def load_template(folder: Path | None, settings: Router) -> ChatTemplate | None:
    """Loads the template from the spec or the model's `folder`, if any. Raises ConfigError."""
    config = optional_json(folder, "tokenizer_config")
    tokens = named_tokens(folder)
    if settings.chat_template is not None:
        return ChatTemplate(given_source(settings.chat_template), tokens, _FIELD)
    source = _model_source(folder, config) if folder else None
    if source is None and optional_json(folder, "config").get("model_type") == "deepseek_v4":
        source = Path(__file__).with_name("deepseek_v4.jinja").read_text(encoding="utf-8")
    return None if source is None else ChatTemplate(source, tokens, "model.name")


def given_source(given: str) -> str:
    """Returns the spec's template. A value with no Jinja tag is the path of its file."""
    if "{{" in given or "{%" in given:
        return given
    path = Path(os.path.expanduser(given))  # noqa: PTH111, as Path's own can raise
    if not os.path.isfile(path):  # noqa: PTH113, likewise
        raise ConfigError(
            f"{_FIELD}: {shown(given)} is neither a Jinja template nor a file on this machine; "
            "correct the path, or give the template's text"
        )
    if path.suffix.lower() != ".json":
        return _read(path, _FIELD)
    if (source := _default_of(read_json(path).get("chat_template"))) is None:
        raise ConfigError(f"{_FIELD}: {path} has no default `chat_template`; name a Jinja file")
    return source


def optional_json(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(path) if folder and (path := folder / f"{name}.json").is_file() else {}


def named_tokens(folder: Path | None) -> dict[str, str]:
    """Entries such as `bos_token`, which hold either the text or an object around it."""
    texts = [
        (name, value.get("content") if isinstance(value, dict) else value)
        for file in ("special_tokens_map", "tokenizer_config")
        for name, value in optional_json(folder, file).items()
        if name.endswith("_token")
    ]
    return {name: text for name, text in texts if isinstance(text, str)}


def _model_source(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | None:
    """The default template, from whichever of its three homes is the newest."""
    if (path := folder / "chat_template.jinja").is_file():
        return _read(path, "model.name")
    found = tokenizer_config.get("chat_template")
    if found is None:
        found = optional_json(folder, "chat_template").get("chat_template")
    return _default_of(found)


def _default_of(found: object) -> str | None:
    """Takes a JSON file's `chat_template`, which is one template or several by name."""
    if isinstance(found, list):
        found = {e.get("name"): e.get("template") for e in found if isinstance(e, dict)}
    if isinstance(found, dict):
        found = found.get("default")
    return found if isinstance(found, str) else None


def _read(path: Path, field: str) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            source = file.read(MAX_TEMPLATE_CHARS + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"{field}: cannot read {path} as UTF-8: {error}") from None
    if len(source) > MAX_TEMPLATE_CHARS:
        raise ConfigError(f"{field}: {path} has over {MAX_TEMPLATE_CHARS} characters; shorten it")
    return source
