"""Checks a checkpoint's tensor names and shapes against the model, before any weight is read."""

import fnmatch
import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from disagg_worker.checkpoint.catalog import Catalog, Packing, WrongTensorError
from disagg_worker.checkpoint.interface import Shape
from disagg_worker.loader.model_config import ModelConfig, for_each_checkpoint
from disagg_worker.loader.weight_counter import Inventory
from disagg_worker.models.transformers_backend import TransformersModel

_SHOWN_PROBLEMS = 3
_ACTIVATION_SCALE = re.compile(r".*[._](input|input_global|q|prob)_scale")
_BESIDE_WEIGHTS = ("*.weight_shape", "*.k_scale", "*.v_scale", "*.kv_scale")


@dataclass(frozen=True, slots=True)
class Audit:
    catalog: Catalog
    # Every tensor that some rank reads, in order.
    names: tuple[str, ...]
    notes: tuple[str, ...]


class _RequiredTensors(Inventory):
    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.catalog = catalog
        self.ignored = [*_BESIDE_WEIGHTS]
        self.attentions: list[str] = []

    def ignore(self, *patterns: str) -> None:
        self.ignored += patterns

    def tie(self, module: str, original: str) -> None:
        self.ignore(glob.escape(f"{module}.weight"))

    def kv_scales(self, attention: str) -> None:
        self.attentions.append(attention)


def audit(model_config: ModelConfig, kv_dtype: str) -> tuple[Audit, ...]:
    """Audits each checkpoint. Raises for tensors that are missing, misshapen or left over."""
    if isinstance(model_config.target, TransformersModel):
        # transformers renames and fuses tensors, so they are checked as it loads them.
        catalogs = (each.catalog for each in model_config.checkpoints if each.catalog)
        return tuple(Audit(each, tuple(sorted(each.index)), ()) for each in catalogs)
    needs = [_RequiredTensors(each.catalog) for each in model_config.checkpoints if each.catalog]
    model_config.build(needs)
    return for_each_checkpoint(partial(_audit, scaled_cache=kv_dtype == "fp8"), needs)


def _audit(needs: _RequiredTensors, *, scaled_cache: bool) -> Audit:
    catalog, names, problems = needs.catalog, set[str](), list[str]()
    for find in _finders(needs, scaled_cache):
        try:
            names.update(find())
        except WrongTensorError as error:
            problems.append(error.problem)
    ignored = re.compile("|".join(map(fnmatch.translate, needs.ignored)))
    others = [name for name in catalog.index if name not in names and not ignored.match(name)]
    extra = [name for name in others if not _ACTIVATION_SCALE.fullmatch(name)]
    report_problems(
        catalog, problems or [f"tensor {name!r} is not part of the model" for name in extra]
    )
    notes = [*_surprises(needs)]
    if scaled_cache and catalog.quantization.fp8_cache and not _has_kv_scales(needs):
        notes.append(f"{catalog.folder} declares an FP8 KV cache but has no scales, so they are 1")
    return Audit(catalog, tuple(sorted(names)), tuple(notes))


def report_problems(catalog: Catalog, problems: list[str]) -> None:
    if problems:
        shown, rest = ", ".join(problems[:_SHOWN_PROBLEMS]), len(problems) - _SHOWN_PROBLEMS
        raise WrongTensorError(catalog.folder, f"{shown} (and {rest} more)" if rest > 0 else shown)


def _finders(
    needs: _RequiredTensors, scaled_cache: bool
) -> Iterator[Callable[[], tuple[str, ...]]]:
    catalog = needs.catalog

    def matrix(module: str, shape: Shape) -> tuple[str, ...]:
        found = catalog.matrix(module, shape)
        return found.names if isinstance(found, Packing) else (found,)

    def tensor(name: str, shape: Shape) -> tuple[str, ...]:
        return (catalog.plain(name, shape, whole_numbers=catalog.holds_whole_numbers(name)),)

    for module, shape in (*needs.matrices.items(), *needs.stacks.items()):
        yield partial(matrix, module, shape)
    for name, tensor_shape in needs.tensors.items():
        yield partial(tensor, name, tensor_shape)
    for attention in needs.attentions if scaled_cache else ():
        yield partial(catalog.kv_scales, attention)


def _has_kv_scales(needs: _RequiredTensors) -> bool:
    return any(map(needs.catalog.kv_scales, needs.attentions))


def _surprises(needs: _RequiredTensors) -> Iterator[str]:
    catalog, configured = needs.catalog, needs.catalog.quantization
    modules = [*needs.matrices, *needs.stacks] if configured.rules else []

    def is_odd(module: str) -> bool:
        if (found := catalog.format_of(module)) is None:
            return configured.format_of(module) is not None
        return found != configured.format_if_packed(module)

    if odd := [*filter(is_odd, modules)]:
        stored, expected = (each.format_of(odd[0]) or "plain" for each in (catalog, configured))
        yield (
            f"{len(odd)} modules in {catalog.folder} are not stored as its config says, and are "
            f"read as they are; {odd[0]} is {stored}, not {expected}"
        )
