"""TensorRT-LLM's files as one DisaggDeployment."""

from collections.abc import Iterable, Mapping
from typing import Any

from disagg_api.spec import ROLES, RoleName, Spec
from disagg_cli.importer.entries import Entry, entries_of
from disagg_cli.importer.report import KeyResult, Report
from disagg_cli.trtllm.derivation import translate
from disagg_cli.trtllm.keys import SPELLINGS, WORKER, WORKER_FILE
from disagg_cli.trtllm.orchestrator_file import (
    OrchestratorFile,
    as_orchestrator_file,
    is_for_orchestrator,
    is_recipe,
)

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
        entries = entries_of(common, WORKER_FILE, report)
        if workers or has_transceiver(entries):
            roles = dict.fromkeys(ROLES, entries)
        else:
            roles = {"decode": entries}
            words = "replicas = 0, since there is no cache_transceiver_config; set it to split"
            report.add(KeyResult.DERIVED, "prefill", words)
    named = [] if model is None else [flag_entry("model", model)]
    complete = {
        role: [
            *entries,
            *entries_of(workers.get(role, {}), WORKER_FILE, report, f"({role}) "),
            *named,
        ]
        for role, entries in roles.items()
    }
    return translate(complete, report, device=device)


def flag_entry(flag: str, value: Any) -> Entry:
    key = SPELLINGS.get(flag, flag)
    return Entry(key, WORKER[key], value, f"--{flag}")


def has_transceiver(entries: Iterable[Entry]) -> bool:
    """Whether there is a cache_transceiver_config, which a server needs for KV transfer."""
    return any(entry.rule and entry.key.startswith("cache_transceiver_") for entry in entries)
