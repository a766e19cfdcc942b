"""One YAML text in the forms in which people save it. Each must mean the same."""

import re
import textwrap

_NUMBER = re.compile(r"(?m)(: |- )([0-9.]+)$")
_CONSTANT = re.compile(r"(?m)(: \"?)([A-Z_]+|True|False|Eagle)(\"?)$")

SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "indented": lambda text: textwrap.indent(text, "    ").encode(),
    "quoted numbers": lambda text: _NUMBER.sub(r'\1"\2"', text).encode(),
    "quoted booleans": lambda text: re.sub(r"(?mi): (true|false)$", r': "\1"', text).encode(),
    "lower case": lambda text: _CONSTANT.sub(lambda match: match[0].lower(), text).encode(),
}
