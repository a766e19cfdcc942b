"""What the arguments of `trtllm-serve` ask for."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from disagg_api.errors import ConfigError
from disagg_api.spec import RoleName, Spec
from disagg_api.spec_file import parse_spec
from disagg_api.spec_file.documents import MAX_DEPTH, parse_yaml
from disagg_api.spec_file.problems import shown
from disagg_cli.importer import values
from disagg_cli.importer.entries import (
    Entry,
    entries_of,
    load_options,
    variable_entries,
)
from disagg_cli.importer.report import KeyResult, Report
from disagg_cli.importer.rules import sets
from disagg_cli.importer.translation import SPEC_PREFIX, nested, settle, spec_overrides
from disagg_cli.trtllm import keys
from disagg_cli.trtllm.derivation import translate
from disagg_cli.trtllm.importing import flag_entry, has_transceiver
from disagg_cli.trtllm.orchestrator_file import OrchestratorFile, is_for_orchestrator, value_of
from disagg_cli.trtllm.serving.orchestrator import Orchestrator
from disagg_worker.kv_transfer.transport.nixl_library import PACKAGE as NIXL_PACKAGE

# Of an orchestrator's file, what `disaggregated` reads for itself.
_ADDRESSES = ("hostname", "port", "urls", "num_instances", "model")


@dataclass(frozen=True)
class ServerArguments:
    # Later ones win: the file, then flags, then --set.
    entries: list[Entry]
    # `PATH=VALUE` in the spec, over all of those.
    overrides: list[str]

    @classmethod
    def of(
        cls,
        flags: Mapping[str, Any],
        config: Path | None,
        settings: Sequence[str],
        environment: Mapping[str, str],
        report: Report,
    ) -> Self:
        options = load_options(config) if config else {}
        if is_for_orchestrator(options):
            raise ConfigError(f"{config}: this is for `disagg trtllm-serve disaggregated -c`")
        entries = variable_entries(environment, keys.VARIABLES)
        entries += entries_of(options, keys.WORKER_FILE, report)
        for flag, value in flags.items():
            entries.append(flag_entry(flag, value))
        for setting in settings:
            if not setting.startswith(SPEC_PREFIX):
                entries += entries_of(_as_options(setting), keys.WORKER_FILE, report, "--set ")
        return cls(
            entries, spec_overrides(each for each in settings if each.startswith(SPEC_PREFIX))
        )

    @property
    def hands_off(self) -> bool:
        """Whether KV transfer is configured, which early releases did by environment alone."""
        asked = (entry for entry in self.entries if values.word(entry.value) == "1")
        return has_transceiver(self.entries) or any(
            entry.key in keys.HAND_OFF_VARIABLES for entry in asked
        )

    def spec(self, role: RoleName, device: str, report: Report) -> Spec:
        spec = translate({role: self.entries}, report, device=device, overrides=self.overrides)
        if spec.engine.transport != "nixl" or importlib.util.find_spec(NIXL_PACKAGE):
            return spec
        # It is what TensorRT-LLM's own examples ask for, and it runs over UCX there too.
        why = "NIXL is not installed; `pip install '.[nixl]'` on all hosts or on none"
        report.add(KeyResult.DERIVED, role, sets("engine.transport", "ucx", why).words)
        return parse_spec(spec.as_written(), ["engine.transport=ucx"])


def _as_options(setting: str) -> dict[str, Any]:
    path, equals, text = setting.partition("=")
    try:
        documents = parse_yaml(text)
    except ConfigError as error:
        raise ConfigError(f"--set {shown(setting)}: {error}") from None
    if not equals or len(documents) != 1 or path.count(".") > MAX_DEPTH:
        raise ConfigError(f"--set {shown(setting)}: write PATH=VALUE, such as max_seq_len=4096")
    return nested({path.strip(): documents[0]})


def read_orchestrator(
    config: Path, request_timeout_s: int, environment: Mapping[str, str], report: Report
) -> Orchestrator:
    """Reads the orchestrator's file. As in TensorRT-LLM, its worker options have no effect."""
    file = OrchestratorFile.of(load_options(config), report)
    own = []
    for entry in (*file.entries["prefill"], *file.entries["decode"]):
        if entry.key in _ADDRESSES:
            continue
        if entry.key in keys.ORCHESTRATOR:
            own += [] if entry in own else [entry]
        else:
            report.add(KeyResult.NO_EFFECT, entry.label, "each server has its own arguments")
    variables = variable_entries(environment, keys.VARIABLES)
    for entry in variables:
        report.add(KeyResult.NO_EFFECT, entry.label, "only a server heeds variables")
    fields = settle("decode", own, report).fields
    report.check()
    for role, group in keys.GROUPS.items():
        wanted = role == "decode" or value_of(file.entries[role], "num_instances", values.whole, 1)
        if wanted and not file.urls[role]:
            raise ConfigError(
                f"{group}.urls: list each server's host:port, as there is no registry"
            )
    entries = file.entries["decode"]
    return Orchestrator(
        host=value_of(entries, "hostname", values.name, "localhost"),
        port=value_of(entries, "port", values.port, 8000),
        urls=file.urls,
        model=value_of(entries, "model", values.name, "") or None,
        settings=nested(fields | {"router.queueTimeout": f"{request_timeout_s}s"}),
    )
