"""Looks for the layouts that would work in place of one that does not, and words them."""

from collections.abc import Callable
from dataclasses import replace

from disagg_worker.core.topology import Topology

MAX_SUGGESTED_TENSOR = 64
_PIPELINES = (1, 2, 4, 8)


def describe_layout(topology: Topology) -> str:
    parts = [f"tensor {topology.tensor}"]
    parts += [f"expert {topology.expert}"] * (topology.expert > 1)
    parts += [f"pipeline {topology.pipeline}"] * (topology.pipeline > 1)
    return ", ".join(parts + ["attentionData"] * topology.attention_data)


def working_layouts(wanted: Topology, works: Callable[[Topology], bool]) -> str | None:
    """Lists the parallel layouts that work, with the wanted PP size or else the smallest."""
    for pipeline in dict.fromkeys((wanted.pipeline, *_PIPELINES)):
        if found := _of_each_kind(replace(wanted, pipeline=pipeline), works):
            stages = "" if pipeline == wanted.pipeline == 1 else f" with pipeline {pipeline}"
            return f"these work{stages}: {'; '.join(found)}"
    return None


def _of_each_kind(base: Topology, works: Callable[[Topology], bool]) -> list[str]:
    def sizes(*, spread: bool, by_data: bool) -> str:
        tensors = range(2 if spread or by_data else 1, MAX_SUGGESTED_TENSOR + 1)
        layouts = (
            replace(base, tensor=tensor, expert=tensor if spread else 1, attention_data=by_data)
            for tensor in tensors
        )
        return ", ".join(str(layout.tensor) for layout in layouts if works(layout))

    kinds = {
        "": sizes(spread=False, by_data=False),
        " with expert equal to it": sizes(spread=True, by_data=False),
    }
    if both := sizes(spread=True, by_data=True):
        kinds[" with expert equal to it and attentionData"] = both
    elif base.attention_data:
        kinds[" with attentionData"] = sizes(spread=False, by_data=True)
    return [f"tensor {tensors}{kind}" for kind, tensors in kinds.items() if tensors]
