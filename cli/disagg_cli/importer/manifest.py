"""An imported spec as a DisaggDeployment in YAML."""

import json
import re
from typing import Any

import yaml

from disagg_api.spec import MAX_NAME_LENGTH, Spec
from disagg_api.spec_file import Manifest


def as_yaml(spec: Spec, name: str | None = None) -> str:
    document = json.loads(Manifest(name or _name_after(spec.served_name), None, spec).as_json())
    del document["metadata"]["namespace"]
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=100)


def _name_after(model: str) -> str:
    words = re.sub(r"[^a-z0-9]+", "-", model.rstrip("/").rpartition("/")[2].lower())
    return words.lstrip("-0123456789")[:MAX_NAME_LENGTH].rstrip("-") or "imported"


class _Dumper(yaml.SafeDumper):
    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)
