"""A small chat template for each way of writing calls."""


def _template(call, *, before="", between="", after=""):
    return (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}"
        f"{{% set name, arguments = c.function.name, c.function.arguments %}}{call}"
        f"{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}{after}{{% endif %}}"
        "<|im_end|>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )


def _each(parameter):
    return f"{{% for key, value in arguments | items %}}{parameter}{{% endfor %}}"


_JSON = "{{ arguments | tojson }}"
_OBJECT = '{"name": "{{ name }}", "arguments": ' + _JSON + "}"
_BARE = "{{ value if value is string else value | tojson }}"
_DEEPSEEK = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}

TEMPLATES = {
    "hermes": _template(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n"),
    "hermes list": _template(_OBJECT, before="<tool_call>[", between=", ", after="]</tool_call>"),
    "mistral": _template("[TOOL_CALLS]{{ name }}[ARGS]" + _JSON),
    "mistral list": _template(_OBJECT, before="[TOOL_CALLS] [", between=", ", after="]"),
    "llama": "{# ipython #}"
    + _template(_OBJECT.replace('"arguments"', '"parameters"'), between="; "),
    "llama python": "{# ipython #}"
    + _template(
        "{{ name }}(" + _each("{{ key }}={{ '%r' % (value,) }}{{ ', ' if not loop.last }}") + ")",
        before="<|python_start|>[",
        between=", ",
        after="]<|python_end|>",
    ),
    "deepseek": _template(
        "<｜tool▁call▁begin｜>{{ name }}<｜tool▁sep｜>" + _JSON + "<｜tool▁call▁end｜>", **_DEEPSEEK
    ),
    "deepseek fenced": _template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ name }}\n```json\n"
        f"{_JSON}\n```<｜tool▁call▁end｜>",
        between="\n",
        **_DEEPSEEK,
    ),
    "kimi": _template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + _JSON + "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "qwenXml": _template(
        "<tool_call>\n<function={{ name }}>\n"
        + _each(
            "<parameter={{ key }}>\n"
            "{{ value | tojson if value is iterable and value is not string else value }}"
            "\n</parameter>\n"
        )
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "glm": _template(
        "<tool_call>{{ name }}"
        + _each("<arg_key>{{ key }}</arg_key><arg_value>" + _BARE + "</arg_value>")
        + "</tool_call>"
    ),
    "harmony": _template(
        "<|start|>assistant to=functions.{{ name }}<|channel|>commentary json<|message|>"
        f"{_JSON}<|call|>"
    ),
    "minimax": _template(
        '<invoke name="{{ name }}">\n'
        + _each('<parameter name="{{ key }}">' + _BARE + "</parameter>\n")
        + "</invoke>\n",
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "dsml": _template(
        '<｜DSML｜invoke name="{{ name }}">\n'
        + _each(
            '<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
            f"{_BARE}</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>\n",
        before="<｜DSML｜tool_calls>\n",
        after="</｜DSML｜tool_calls>",
    ),
}
# These escape nothing.
BARE = ("qwenXml", "glm", "dsml", "minimax")
