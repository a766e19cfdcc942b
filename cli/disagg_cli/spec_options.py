"""How `disagg serve` and `disagg check` get a spec: from a model, a file, --set and a few flags."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from disagg_api.errors import ConfigError
from disagg_api.spec import ROLES
from disagg_api.spec_file import Manifest, load_manifest, parse_spec
from disagg_api.spec_file.problems import shown
from disagg_api.spec_file.vllm_names import paths_for
from disagg_cli import options
from disagg_cli.importer.report import KeyResult
from disagg_cli.vllm.arguments import as_flag, flag_named
from disagg_cli.vllm.flags import FLAGS, SHORT_FORMS

# These have vLLM's names, and take its values.
_VLLM_FLAGS = {
    "served_model_name": ("NAME", "The name that clients put in `model`."),
    "revision": ("REVISION", "The model's hub branch, tag or commit."),
    "dtype": ("DTYPE", "The weights' precision: auto, bfloat16 or float32."),
    "max_model_len": ("TOKENS", "The longest prompt plus answer, such as 4096 or 32K."),
    "max_num_seqs": ("N", "Requests that a worker runs at once."),
    "tensor_parallel_size": ("N", "Ranks in each worker, one for each GPU."),
    "gpu_memory_utilization": ("SHARE", "The share of each GPU for weights, steps and KV cache."),
    "kv_cache_dtype": ("DTYPE", "The KV cache's precision: auto, bfloat16 or fp8."),
}
_OPTIONS = (
    click.argument("model", required=False),
    click.option(
        "--prefill",
        type=click.IntRange(min=0),
        metavar="N",
        help="Prefill workers; 0 serves without a split.  [default: 1]",
    ),
    click.option(
        "--decode", type=click.IntRange(min=1), metavar="N", help="Decode workers.  [default: 1]"
    ),
    *(
        click.option(
            *(short for short, its in SHORT_FORMS.items() if its == name),
            as_flag(name),
            name,
            metavar=metavar,
            help=words,
        )
        for name, (metavar, words) in _VLLM_FLAGS.items()
    ),
    click.option("-f", "--file", type=options.FILE, help="A DisaggDeployment, in YAML or JSON."),
    options.overrides,
)


def spec_options(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the parameters that `read_manifest` takes."""
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


class PointsFromVllm(click.Command):
    """Answers a flag of vLLM's with what stands for it here."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # This comes first, since click would read a short form such as -pp letter by letter.
        ours = {spelling for each in self.get_params(ctx) for spelling in each.opts}
        for word in args:
            written = re.split("[=.]", word)[0]
            if word.startswith("-") and written not in ours and (name := flag_named(written)):
                ctx.fail(f"{written} is vLLM's. {_counterpart(name, ours)}")
        return super().parse_args(ctx, args)


def _counterpart(name: str, ours: set[str]) -> str:
    if name == "model":
        return "Give the model with no flag before it."
    if name == "config":
        return "Give a spec to -f; `disagg import FILE` makes one of vLLM's file."
    if as_flag(name) in ours:
        return f"Write {as_flag(name)}."
    fields = " and ".join(paths_for(name))
    own = f"Here it is {fields}, which --set sets. " if fields else ""
    return f"{own}`disagg vllm serve` and `disagg import vllm serve` take vLLM's own flags."


def read_manifest(given: Mapping[str, Any], default_model: str | None = None) -> Manifest:
    """Arguments win over --set, and --set over the file."""
    model: str | None = given["model"]
    if model is not None and os.path.isfile(model):  # noqa: PTH113, as Path's own can raise
        raise ConfigError(f"{shown(model)} is a file; give a model's folder, or -f before a spec")
    fields = {"model.name": model} | {f"{role}.replicas": given[role] for role in ROLES}
    for name in _VLLM_FLAGS:
        if given[name] is not None:
            fields |= _fields_of(name, given[name])
    changes = [f"{path}={json.dumps(value)}" for path, value in fields.items() if value is not None]
    overrides = [*given["overrides"], *changes]
    file: Path | None = given["file"]
    if file is not None:
        return load_manifest(file, overrides)
    if model is None and default_model is None:
        raise ConfigError("give a MODEL, or a spec with -f FILE")
    return Manifest("local", None, parse_spec({"model": {"name": default_model}}, overrides))


def gpu_share(given: Mapping[str, Any]) -> float | None:
    """Call it after `read_manifest`, which checks the value."""
    share = given["gpu_memory_utilization"]
    return None if share is None else float(share)


def _fields_of(name: str, value: str) -> dict[str, Any]:
    try:
        outcome = FLAGS.table[name].judge(value)
    except ValueError as error:
        raise ConfigError(f"{as_flag(name)}: {shown(value)} {error}") from None
    if outcome.result is KeyResult.REFUSED:
        raise ConfigError(f"{as_flag(name)}: {outcome.words}")
    return {path: its for its in outcome.fields.values() for path in paths_for(name)}
