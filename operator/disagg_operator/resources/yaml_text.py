"""Objects as YAML that people can read, and that kubectl reads as it was meant."""

import re
from collections.abc import Iterable

import yaml

from disagg_api.kubernetes import Object

# Text to PyYAML, but a number or a boolean to kubectl. A hash such as 12e4567 is one of them.
_AMBIGUOUS = re.compile(r"[-+]?[0-9_.]+[eE][-+]?[0-9]+|[-+]?[0-9_]+|0o[0-7]+|[yYnN]")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    style = "|" if "\n" in text else "'" if _AMBIGUOUS.fullmatch(text) else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def to_yaml(objects: Iterable[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
