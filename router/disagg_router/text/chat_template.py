"""Finds a model's chat template, and renders it in a Jinja sandbox as transformers does."""

import difflib
import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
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
from disagg_router.validation import MAX_QUOTED_CHARS, invalid, quoted

MAX_UNUSED_VARIABLES = 64
# Marks a place in a message, to be found again in the prompt.
_CUT = "\ufdd0cut\ufdd1"
_TRIAL_WORDS = "31415926"
_TRIAL_USER = {"role": "user", "content": "Hello"}
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = ("enable_thinking", "thinking")
# Each comes from a field of the request, and never from `chat_template_kwargs`.
REQUEST_VARIABLES = {"messages", "add_generation_prompt", "tools", "documents"}


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        field: str,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """Compiles it. `field` is the spec field to name in a ConfigError."""
        self.source, self._field, self._defaults = source, field, defaults or {}
        # The template for a chat with tools.
        self.for_tools = self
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
        if problem := self._why_misspelled(self._defaults):
            raise ConfigError(f"{_DEFAULTS_FIELD}: {problem}")

    def check(self) -> None:
        """Raises ConfigError if it would give the model a prompt without the user's words."""
        user = {"role": "user", "content": _TRIAL_WORDS}
        problem = "does not show a user's message"
        for messages in ([user], [{"role": "system", "content": "Hello"}, user]):
            variables = {"tools": None, "documents": None, "add_generation_prompt": True}
            try:
                if _TRIAL_WORDS in self._render(self.with_defaults(variables), messages):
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
        messages = list(map(_with_reasoning, variables["messages"]))
        if open_ended:
            last = {**messages[-1], "content": f"{messages[-1]['content']}{_CUT} "}
            text, cut, rest = self._render(variables, [*messages[:-1], last]).rpartition(_CUT)
            if not cut:
                raise invalid("continue_final_message", "the chat template leaves that message out")
            # A template that took our space off would have taken the message's own.
            return text if rest.startswith(" ") else text.rstrip()
        return self._render(variables, messages)

    def with_defaults(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """A request's switch wins over the spec's under any of its names, unless it is null."""
        defaults, own = map(self._with_own_switches, (self._defaults, variables))
        return own | {name: value for name, value in defaults.items() if own.get(name) is None}

    def _with_own_switches(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Maps `reasoning_effort`, and either name of the thinking switch, to what it reads."""
        own, effort = dict(variables), variables.get("reasoning_effort")
        asked = [variables[name] for name in _SWITCHES if name in variables]
        if effort in EFFORTS:
            asked.append(effort != "none")
            own["reasoning_effort"] = self._efforts[effort]
        return dict.fromkeys(_SWITCHES, asked[0]) | own if asked else own

    @cached_property
    def _efforts(self) -> dict[str, str]:
        """Maps each effort to the nearest that the template knows."""
        lines = "\n".join(line for line in self.source.splitlines() if "reasoning_effort" in line)
        named = [each for each in EFFORTS if re.search(f"['\"]{each}['\"]", lines)]
        prompts = {
            each: self._trial(
                [_TRIAL_USER], reasoning_effort=each, **dict.fromkeys(_SWITCHES, True)
            )
            for each in (*EFFORTS, _TRIAL_WORDS)
        }
        levels = [each for each in named if each != "none"]
        if not levels or _TRIAL_WORDS in prompts[_TRIAL_WORDS]:
            levels = sorted({"low", "medium", "high", *levels}, key=EFFORTS.index)
        elif levels[0] != "minimal" and prompts["low"] not in ("", *map(prompts.get, levels)):
            levels.insert(0, "low")  # Its lowest level is the one that it does not name.
        return {
            effort: effort if effort in named else _nearest(effort, levels) for effort in EFFORTS
        }

    @cached_property
    def shows_system(self) -> bool:
        system = {"role": "system", "content": _TRIAL_WORDS}
        return _TRIAL_WORDS in self._trial([system, _TRIAL_USER])

    @cached_property
    def shows_later_system(self) -> bool:
        """Others refuse such a message, drop it, or leave the model to go on with its text."""
        first, later = ({"role": "system", "content": each} for each in ("Hello", _TRIAL_WORDS))
        prompt = self._trial([first, _TRIAL_USER, later])
        return bool(prompt.partition(_TRIAL_WORDS)[2].strip())

    @cached_property
    def shows_tools(self) -> bool:
        prompt = self._trial([_TRIAL_USER], tools=_trial_tools(_TRIAL_WORDS))
        return _TRIAL_WORDS in prompt if prompt else "tools" in self._variables

    @cached_property
    def shows_calls(self) -> bool:
        """Some templates show a message's calls only if it has no content, or only if it has."""
        prompts = (self._trial_loop(content, _TRIAL_WORDS, "") for content in ("", "Hello"))
        return all(
            _TRIAL_WORDS in each if each else "tool_calls" in self.source for each in prompts
        )

    @cached_property
    def shows_results(self) -> bool:
        """One that writes any role's name shows them in a turn that the model has never seen."""
        if not self.shows_calls and not re.search("['\"]tool['\"]", self.source):
            return False
        prompt = self._trial_loop("", "", _TRIAL_WORDS)
        return _TRIAL_WORDS in prompt if prompt else self.shows_calls

    def _trial_loop(self, content: str, argument: str, result: str) -> str:
        function = {"name": "trial", "arguments": {"text": argument}}
        call = {"id": "abcdefghi", "type": "function", "function": function}
        messages: list[Mapping[str, Any]] = [
            _TRIAL_USER,
            {"role": "assistant", "content": content, "tool_calls": [call]},
            {"role": "tool", "content": result, "tool_call_id": call["id"]},
        ]
        return self._trial(messages, tools=_trial_tools("trial"))

    def _trial(self, messages: Sequence[Mapping[str, Any]], **variables: object) -> str:
        """Returns "" if the template fails."""
        usual = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return self._render(usual | variables, messages)
        except RequestError:
            return ""

    def _check_used(self, variables: Mapping[str, Any]) -> None:
        if variables.get("documents") and "documents" not in self._variables:
            fix = "remove it, or set router.chatTemplate to one that does"
            raise invalid("documents", f"the model's chat template does not use this; {fix}")
        if problem := self._why_misspelled(variables):
            raise invalid("chat_template_kwargs", problem)

    def _why_misspelled(self, variables: Mapping[str, Any]) -> str | None:
        """An unused variable cannot change the answer, unless it was meant for one that is used."""
        unused = variables.keys() - self._variables - REQUEST_VARIABLES
        unused -= {*_SWITCHES, "reasoning_effort"}
        if len(unused) > MAX_UNUSED_VARIABLES:
            problem = f"the chat template has no use for over {MAX_UNUSED_VARIABLES} of its keys"
            return f"{problem}; remove them"
        for name in sorted(unused):
            unset = self._variables - variables.keys()
            for meant in difflib.get_close_matches(name[:MAX_QUOTED_CHARS], unset, 1, 0.9):
                problem = f"the model's chat template does not use {quoted(name)}"
                return f"{problem}; did you mean {meant}?"
        return None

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


def _nearest(effort: str, levels: Sequence[str]) -> str:
    """The higher of two that are as near."""
    return min(reversed(levels), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))


def _trial_tools(name: str) -> list[dict[str, Any]]:
    properties = {"text": {"type": "string", "description": "Some text."}}
    parameters = {"type": "object", "properties": properties, "required": ["text"]}
    function = {"name": name, "description": "A trial.", "parameters": parameters}
    return [{"type": "function", "function": function}]


def _with_reasoning(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates written for vLLM may read a past turn's reasoning under its name for it."""
    thinking = message.get("reasoning_content")
    return {**message, "reasoning": thinking} if thinking else message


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


_FIELD, _DEFAULTS_FIELD = "router.chatTemplate", "router.chatTemplateKwargs"
# For checkpoints that have a Python encoder instead. Copies of them differ in `model_type`.
_OWN_TEMPLATES = {
    "DeepseekV32ForCausalLM": "deepseek_v32.jinja",
    "DeepseekV4ForCausalLM": "deepseek_v4.jinja",
}


def load_template(folder: Path | None, settings: Router) -> ChatTemplate | None:
    """Loads the template from the spec or the model's `folder`, if any. Raises ConfigError."""
    config = optional_json(folder, "tokenizer_config")
    tokens, defaults = named_tokens(folder), settings.chat_template_kwargs
    if taken := defaults.keys() & REQUEST_VARIABLES:
        raise ConfigError(f"{_DEFAULTS_FIELD}: {min(taken)} comes from each request; remove it")
    if settings.chat_template is not None:
        return ChatTemplate(given_source(settings.chat_template), tokens, _FIELD, defaults)
    sources = _model_sources(folder, config) if folder else {}
    if not sources:
        sources = _own_sources(optional_json(folder, "config"))
    if "default" not in sources:
        return None
    template = ChatTemplate(sources["default"], tokens, "model.name", defaults)
    if "tool_use" in sources:
        template.for_tools = ChatTemplate(sources["tool_use"], tokens, "model.name", defaults)
    return template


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
    if (source := _by_name(read_json(path).get("chat_template")).get("default")) is None:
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


def _model_sources(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """The templates by name, from whichever of their three homes is the newest."""
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    found = tokenizer_config.get("chat_template")
    if found is None:
        found = optional_json(folder, "chat_template").get("chat_template")
    in_files = {name: _read(path, "model.name") for name, path in files.items() if path.is_file()}
    return in_files if "default" in in_files else _by_name(found) | in_files


def _own_sources(config: Mapping[str, Any]) -> dict[str, str]:
    for architecture, file in _OWN_TEMPLATES.items():
        if config.get("architectures") == [architecture]:
            return {"default": _read(Path(__file__).with_name(file), "model.name")}
    return {}


def _by_name(found: object) -> dict[str, str]:
    """Takes a JSON file's `chat_template`, which is one template or several by name."""
    if isinstance(found, list):
        found = {str(e.get("name")): e.get("template") for e in found if isinstance(e, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def _read(path: Path, field: str) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            source = file.read(MAX_TEMPLATE_CHARS + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"{field}: cannot read {path} as UTF-8: {error}") from None
    if len(source) > MAX_TEMPLATE_CHARS:
        raise ConfigError(f"{field}: {path} has over {MAX_TEMPLATE_CHARS} characters; shorten it")
    return source
