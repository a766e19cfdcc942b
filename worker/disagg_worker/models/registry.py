"""The families that a worker can run, by the class name in config.json's `architectures`."""

import importlib
import pkgutil
from collections.abc import Callable

from disagg_worker.checkpoint.config import Config
from disagg_worker.checkpoint.unread import refuse_unsupported
from disagg_worker.models import families
from disagg_worker.models.architecture import Architecture
from disagg_worker.models.transformers_backend import describe_with_transformers

_MODULES = [
    importlib.import_module(f"{families.__name__}.{found.name}")
    for found in pkgutil.iter_modules(families.__path__)
]
FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    name: module.describe for module in _MODULES for name in module.ARCHITECTURES
}


def describe(config: Config) -> Architecture:
    for name, family in FAMILIES.items():
        if config.get("architectures") == [name]:
            architecture = family(config)
            refuse_unsupported(config)
            return architecture
    raise config.error("architectures", f"use a model with one of: {', '.join(FAMILIES)}")


def describe_target(config: Config) -> Architecture:
    """Falls back to transformers' code, but never for a model that its own family refuses."""
    names = config.texts("architectures")
    if len(names) != 1 or names[0] in FAMILIES:
        return describe(config)
    return describe_with_transformers(config, ", ".join(FAMILIES))
