"""Checks a spec's LoRA adapters as a worker would at their first request."""

from pathlib import Path

from disagg_api.errors import ConfigError, adapter_error
from disagg_api.model_files.adapters import find_files
from disagg_api.spec import Spec
from disagg_api.spec.speculation import Speculation
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.peft import adaptable_shapes, check_adapter


def describe_adapters(spec: Spec, config: Path | None, *, fetch: bool) -> list[str]:
    """Says which were checked. Raises one ConfigError that names every adapter refused."""
    if not (adapters := spec.model.adapters):
        return []
    if config is None:
        return ["adapters: not checked, since that needs the model's config too"]
    shapes = adaptable_shapes(ModelConfig.read(Speculation.model_validate({}), config))
    max_rank = spec.engine_for("decode").lora.max_rank  # The roles cannot differ in it.
    absent, refusals = [], []
    for index, adapter in enumerate(adapters):
        try:
            if folder := find_files(adapter.path, adapter.revision, fetch=fetch):
                check_adapter(folder, shapes, max_rank)
            else:
                absent.append(repr(adapter.name))
        except ConfigError as error:
            refusals.append(
                f"model.adapters[{index}]: {adapter_error(adapter.name, error).message}"
            )
    if refusals:
        raise ConfigError("\n".join(refusals))
    lines = [
        f"adapters: {len(adapters) - len(absent)} of {len(adapters)} checked, and none refused"
    ]
    if absent:
        hint = "" if fetch else "; --fetch downloads those of the hub or a bucket"
        lines += [f"adapters: not on this machine, so not checked: {', '.join(absent)}{hint}"]
    return lines
