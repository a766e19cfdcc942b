"""The file of `trtllm-serve disaggregated`, and srt-slurm recipes, which are converted to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from disagg_api.errors import ConfigError
from disagg_api.spec import ROLES, RoleName
from disagg_api.spec_file.problems import nearest, shown
from disagg_cli.importer import values
from disagg_cli.importer.entries import Entry, entries_of
from disagg_cli.importer.report import KeyResult, Report
from disagg_cli.trtllm.keys import ALL_KEYS, GROUPS, ORCHESTRATOR_FILE

T = TypeVar("T")


def is_for_orchestrator(options: Mapping[str, Any]) -> bool:
    """Whether the file has a role's section, even misspelt, so that the error can name it."""
    return any(nearest(key, GROUPS.values(), 0.85) for key in list(options)[: len(ALL_KEYS)])


@dataclass(frozen=True)
class OrchestratorFile:
    # What each role inherits, and then its own.
    entries: dict[RoleName, list[Entry]]
    urls: dict[RoleName, list[str]]

    @classmethod
    def of(cls, options: Mapping[str, Any], report: Report) -> Self:
        outside = {key: value for key, value in options.items() if key not in GROUPS.values()}
        inherited = entries_of(outside, ORCHESTRATOR_FILE, report)
        entries = {}
        for role, group in GROUPS.items():
            section = {} if options.get(group) is None else options[group]
            if not isinstance(section, dict):
                raise ConfigError(
                    f"{group}: {shown(section)} is not a section; write `num_instances` and "
                    "`urls` below it, indented"
                )
            entries[role] = inherited + entries_of(section, ORCHESTRATOR_FILE, report, f"{group}.")
        _agree_on_placement(entries, report)
        urls = {role: _urls(GROUPS[role], entries[role]) for role in GROUPS}
        _check_distinct([url for each in urls.values() for url in each])
        return cls(entries, urls)


def value_of(entries: Sequence[Entry], key: str, read: Callable[[Any], T], default: T) -> T:
    entry = next((entry for entry in reversed(entries) if entry.key == key), None)
    try:
        return default if entry is None or entry.value is None else read(entry.value)
    except ValueError as error:
        assert entry is not None
        raise ConfigError(f"{entry.label}: {shown(entry.value)} {error}") from None


def _agree_on_placement(entries: dict[RoleName, list[Entry]], report: Report) -> None:
    """Picks one routing policy for both roles: round-robin yields to the other role's choice."""
    chosen = {role: value_of(its, "router", _placement, None) for role, its in entries.items()}
    winner = next((p for p in ("cacheAndLoad", "roundRobin") if p in chosen.values()), None)
    for role in entries:
        if chosen[role] != winner:
            for entry in [entry for entry in entries[role] if entry.key == "router"]:
                entries[role].remove(entry)
                report.add(KeyResult.NO_EFFECT, entry.label, "the other role's router places both")


def _placement(section: Any) -> Any:
    return ALL_KEYS["router"].judge(section).fields["router.placement"]


def _urls(group: str, entries: Sequence[Entry]) -> list[str]:
    urls = value_of(entries, "urls", values.urls, list[str]())
    count = value_of(entries, "num_instances", values.whole, 1)
    if urls and len(urls) != count:
        raise ConfigError(
            f"{group}.num_instances: it is {count}, and urls has {len(urls)}; fix one"
        )
    return urls


def _check_distinct(urls: list[str]) -> None:
    if twice := next((url for url in urls if urls.count(url) > 1), None):
        raise ConfigError(
            f"urls: {twice} is listed twice. A server has one role, so that two full pools can "
            "never wait for each other; give each its own"
        )


def is_recipe(options: Mapping[str, Any]) -> bool:
    return isinstance(backend := options.get("backend"), dict) and "trtllm_config" in backend


def as_orchestrator_file(recipe: Mapping[str, Any], report: Report) -> dict[str, Any]:
    resources, model = _section(recipe, "resources"), _section(recipe, "model")
    roles = _section(recipe["backend"], "trtllm_config")
    if roles.keys() != set(ROLES):
        raise ConfigError(
            "backend.trtllm_config: a recipe needs the sections `prefill` and `decode`; import "
            "any other as a worker's file of its own"
        )
    words = "only model.path, the counts under resources and backend.trtllm_config are read"
    report.add(KeyResult.NO_EFFECT, "the rest of the recipe", words)
    options = {"model": model.get("path"), "gpus_per_node": resources.get("gpus_per_node")}
    for role in ROLES:
        count = {"num_instances": resources.get(f"{role}_workers")}
        options[GROUPS[role]] = {**_section(roles, role), **count}
    return options


def _section(options: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = options.get(name) or {}
    if not isinstance(section, dict):
        raise ConfigError(f"{name}: in a recipe this is a section; write `key: value` lines below")
    return section
