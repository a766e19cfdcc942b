"""Reads a DisaggDeployment as people write it, and says how to fix one that is wrong."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from disagg_api.errors import ConfigError
from disagg_api.spec import KIND, Spec
from disagg_api.spec_file.documents import parse_yaml
from disagg_api.spec_file.envelope import API_VERSION, check_envelope, the_deployment
from disagg_api.spec_file.fields import FIELDS, ROOT, FieldPath
from disagg_api.spec_file.overrides import parse_override, with_value
from disagg_api.spec_file.problems import dotted, explain, refuse, shown, unknown_keys
from disagg_api.text_files import read_text


@dataclass(frozen=True)
class Manifest:
    name: str
    namespace: str | None
    spec: Spec

    def as_json(self) -> str:
        """Text that `load_manifest` reads back as this manifest."""
        metadata = {"name": self.name, "namespace": self.namespace}
        return json.dumps(
            {
                "apiVersion": API_VERSION,
                "kind": KIND,
                "metadata": metadata,
                "spec": self.spec.as_written(),
            }
        )


def load_manifest(path: Path | str, overrides: Sequence[str] = ()) -> Manifest:
    """Each override is `PATH=VALUE`, with PATH relative to `spec`."""
    changes = [parse_override(override) for override in overrides]
    try:
        text = read_text(Path(path), f"give the path of a {KIND} in a file of its own")
        document = the_deployment(parse_yaml(text))
        name, namespace = check_envelope(document)
        return Manifest(name, namespace, _validate(document.get("spec"), changes))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def parse_spec(data: Mapping[str, Any], overrides: Sequence[str] = ()) -> Spec:
    return _validate(data, [parse_override(override) for override in overrides])


def _validate(data: Any, changes: list[tuple[FieldPath, Any]]) -> Spec:
    for path, value in changes:
        data = with_value(data, path, value)
    problems: list[str] = []
    data = _normalized(data, ROOT, problems)
    refuse(problems)
    try:
        return Spec.model_validate(data)
    except ValidationError as error:
        refuse([explain(details) for details in error.errors()])
        raise


def _normalized(value: Any, path: FieldPath, problems: list[str]) -> Any:
    """Fills in empty sections and unquotes numbers. Notes unknown fields and stray booleans."""
    field = FIELDS[path]
    if (
        value is None
        and type(None) not in field.types
        and (field.is_section or dict in field.types)
    ):
        value = {}
    if field.is_section and isinstance(value, Mapping):
        known = [other[-1] for other in FIELDS if other[:-1] == path]
        problems += unknown_keys(value, path, known)
        return {
            key: _normalized(item, (*path, key), problems)
            for key, item in value.items()
            if key in known
        }
    if field.types & {int, float} and str not in field.types:
        if isinstance(value, bool):
            problems.append(f"{dotted(path)}: {shown(value)} is not a number; write one")
        elif isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value.strip()):
            return int(value)
    return value
