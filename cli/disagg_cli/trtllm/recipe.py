"""An srt-slurm recipe, which holds both roles' options among those of a Slurm job."""

from collections.abc import Mapping
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.spec import ROLES
from disagg_cli.trtllm.keys import GROUPS
from disagg_cli.trtllm.report import Report, Verdict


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
    report.add(Verdict.NO_EFFECT, "the rest of the recipe", words)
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
