"""TensorRT-LLM's files as one DisaggDeployment."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from disagg_api.spec import MAX_NAME_LENGTH, ROLES, RoleName, Spec
from disagg_api.spec_file import Manifest
from disagg_cli.trtllm.entries import Entry, entries_of, flag_entry
from disagg_cli.trtllm.keys import WORKER
from disagg_cli.trtllm.orchestrator_file import (
    OrchestratorFile,
    as_orchestrator_file,
    is_for_orchestrator,
    is_recipe,
)
from disagg_cli.trtllm.report import KeyResult, Report
from disagg_cli.trtllm.translation import translate

Options = Mapping[str, Any]


def import_options(
    common: Options,
    workers: Mapping[RoleName, Options],
    report: Report,
    *,
    model: str | None,
    device: str,
) -> Spec:
    """`common` is a recipe, an orchestrator's file or a worker's. A role's own file wins."""
    if is_recipe(common):
        common = as_orchestrator_file(common, report)
    if is_for_orchestrator(common):
        roles = OrchestratorFile.of(common, report).entries
    else:
        entries = entries_of(common, WORKER, report)
        if workers or has_transceiver(entries):
            roles = dict.fromkeys(ROLES, entries)
        else:
            roles = {"decode": entries}
            words = "replicas = 0, since there is no cache_transceiver_config; set it to split"
            report.add(KeyResult.DERIVED, "prefill", words)
    named = [] if model is None else [flag_entry("model", model)]
    complete = {
        role: [*entries, *entries_of(workers.get(role, {}), WORKER, report, f"({role}) "), *named]
        for role, entries in roles.items()
    }
    return translate(complete, report, device=device)


def has_transceiver(entries: Iterable[Entry]) -> bool:
    """Whether there is a cache_transceiver_config, which a server needs for KV transfer."""
    return any(entry.rule and entry.key.startswith("cache_transceiver_") for entry in entries)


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
