"""`disagg check`: validates a spec, with no cluster and none of the model's weights."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import click

from disagg_api import model_files
from disagg_api.errors import ConfigError
from disagg_api.spec import ROLES, Spec, check_name
from disagg_cli import options
from disagg_cli.adapter_check import describe_adapters
from disagg_cli.preflight import (
    FindDrafter,
    check_chat_settings,
    describe_fit,
    find_config,
    roles_in_use,
)
from disagg_cli.spec_options import PointsFromVllm, gpu_share, read_manifest, spec_options
from disagg_cli.vllm.gpu_share import within_share
from disagg_operator.resources import model_volumes
from disagg_worker.utils.resources import machine_memory_bytes

_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([kmgt])(i?)b?", re.IGNORECASE)


@click.command("check", cls=PointsFromVllm)
@spec_options
@click.option("--model-config", type=options.FILE, help="The model's config.json, or its folder.")
@click.option("--draft-config", type=options.FILE, help="The same for engine.speculation.model.")
@click.option("--fetch", is_flag=True, help="Download the configs and adapters, but not the model.")
@click.option(
    "--memory",
    metavar="SIZE",
    help="Each GPU's or rank's memory, such as 80GiB.  [default: a share of this machine's]",
)
def command(
    model_config: Path | None,
    draft_config: Path | None,
    fetch: bool,
    memory: str | None,
    **given: Any,
) -> None:
    """Validate a spec and, given its model's config, say whether it fits in memory.

    It takes MODEL, a file and flags as `disagg serve` does.
    Exits 0, or 2 with the field and the fix. Only --fetch uses the network.
    """
    if fetch and model_config:
        raise ConfigError("give --fetch or --model-config, not both")
    rank_bytes = None if memory is None else _parse_size(memory)
    manifest = read_manifest(given)
    check_name(manifest.name)
    spec = manifest.spec
    model_volumes.check(spec.model)
    config = model_config or find_config(spec.model.name, spec.model.revision, fetch=fetch)

    def find_drafter(name: str, revision: str | None) -> Path | None:
        return draft_config or find_config(
            name, revision, fetch=fetch, get=model_files.fetch_drafter
        )

    if draft_config and not any(spec.engine_for(role).speculation.model for role in ROLES):
        raise ConfigError("--draft-config: the spec has no engine.speculation.model; remove it")
    check_chat_settings(spec, config if config is None or config.is_dir() else config.parent)
    if config is None:
        fit = [
            f"The fit in memory was not checked: {spec.model.name!r} has no config on this "
            "machine. Add --fetch to download it, or --model-config PATH."
        ]
    else:
        if rank_bytes is not None:
            share = gpu_share(given)
            spec = within_share(spec, share, config, rank_bytes, lambda _: 1, find_drafter)
        fit = _check_fit(spec, config, find_drafter, rank_bytes)
    adapters = describe_adapters(spec, config, fetch=fetch)
    counts = f"{spec.prefill.replicas} prefill, {spec.decode.replicas} decode"
    subject = (
        f"{given['file']}: {manifest.name}" if given["file"] else f"{spec.model.name}: the spec"
    )
    click.echo("\n".join([f"{subject} is valid ({counts})", *fit, *adapters]))


def _parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ConfigError(f"--memory {text!r}: write a number and a unit, such as 80GiB or 512MB")
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))


def _check_fit(
    spec: Spec, config: Path, find_drafter: FindDrafter, rank_bytes: int | None
) -> list[str]:
    on_cpu = [spec.role(role) for role in ROLES if spec.device_for(role) == "cpu"]
    lines, ranks_here = [], sum(role.replicas * role.parallel.ranks for role in on_cpu)
    for role in roles_in_use(spec):
        describe = partial(describe_fit, spec, role, config, find_drafter=find_drafter)
        if rank_bytes is not None or spec.device_for(role) == "cuda":
            lines += describe(rank_bytes, neighbours=1)
            continue
        try:
            lines += describe(machine_memory_bytes(), ranks_here)
        except ConfigError as error:
            raise ConfigError(
                f"{error}\nThis was checked for `disagg serve` on this machine. "
                "For another, give each worker's memory with --memory."
            ) from None
    return lines
