"""The fields that follow from several keys, or whose meaning differs in TensorRT-LLM."""

from collections.abc import Callable, Mapping, Sequence

from disagg_api.sizes import ceil_div
from disagg_api.spec import RoleName, Spec
from disagg_api.spec.engine import DEFAULT_BATCH_TOKENS
from disagg_cli.importer.derivation import (
    BATCH,
    DEFAULT_BATCH_SIZE,
    MAX_BATCH_SIZE,
    TOKENS,
    Role,
    check_tokenizer,
    count_over,
    let_a_batch_decode_at_once,
)
from disagg_cli.importer.entries import Entry
from disagg_cli.importer.report import Report
from disagg_cli.importer.rules import Fields
from disagg_cli.importer.translation import settle, spec_of
from disagg_cli.trtllm.keys import THEIR_DEFAULTS
from disagg_worker.config import default_graph_sizes

_GRAPHS = "engine.cudaGraphs.batchSizes"
# Clients of trtllm-serve are never turned away for their number, or for the model they name.
_LIKE_THEIRS: Fields = {
    "router.maxQueue": 1 << 16,
    "router.anyModel": True,
    "router.split": "always",
}
# Sizes that TensorRT-LLM makes far larger by default: the key, ours and theirs.
_SMALLER_HERE = {
    BATCH: ("max_batch_size", DEFAULT_BATCH_SIZE, 2048),
    TOKENS: ("max_num_tokens", f"{DEFAULT_BATCH_TOKENS} but for prefill on GPUs", 8192),
}


def translate(
    entries: Mapping[RoleName, Sequence[Entry]],
    report: Report,
    *,
    device: str,
    overrides: Sequence[str] = (),
) -> Spec:
    roles = [settle(name, its, report) for name, its in entries.items()]
    for role in roles:
        for step in _STEPS:
            step(role)
    return spec_of(roles, report, _LIKE_THEIRS | {"engine.device": device}, overrides)


def _keep_their_defaults(role: Role) -> None:
    for (field, value), defaults in THEIR_DEFAULTS.items():
        if role.fields.get(field) == value:
            for other, default in defaults.items():
                role.set(other, role.fields.get(other, default), "TensorRT-LLM's default")


def _share_out_experts(role: Role) -> None:
    if (width := role.fields.pop("expert_tensor", None)) is None:
        return
    groups = role.fields.get("parallel.expert", role.tensor // width)
    if groups * width == role.tensor:
        role.set("parallel.expert", groups, "by moe_tensor_parallel_size")
    else:
        role.refuse(
            "expert_tensor",
            f"{width} times moe_expert_parallel_size must be tensor_parallel_size, {role.tensor}",
        )


def _count_nodes(role: Role) -> None:
    ranks = role.ranks
    if ranks > (gpus := role.fields.pop("gpus_per_node", ranks)):
        role.set("nodes", ceil_div(ranks, gpus), f"{ranks} ranks, with {gpus} GPUs in a node")


def _list_graphs(role: Role) -> None:
    largest = role.fields.pop("largest_graph", None)
    if largest and _GRAPHS not in role.fields:
        sizes = default_graph_sizes(min(largest, MAX_BATCH_SIZE))
        role.set(_GRAPHS, list(sizes), "up to cuda_graph_config.max_batch_size")


def _count_over_all_ranks(role: Role) -> None:
    """Scales TensorRT-LLM's per-rank sizes to our per-worker ones, under DP attention."""
    if not role.fields.get("parallel.attentionData"):
        return
    why = f"TensorRT-LLM counts for each of the {role.tensor} ranks"
    count_over(role, role.tensor, why)
    if _GRAPHS in role.fields:
        sizes = {min(size * role.tensor, MAX_BATCH_SIZE) for size in role.fields[_GRAPHS]}
        role.set(_GRAPHS, sorted(sizes), why)


def _fit_graphs_and_batch(role: Role) -> None:
    if not (sizes := role.fields.get(_GRAPHS)):
        return
    if BATCH in role.fields:
        limit = role.fields[BATCH]
        role.set(_GRAPHS, sorted({min(size, limit) for size in sizes}), "no batch is larger")
    elif sizes[-1] > DEFAULT_BATCH_SIZE:
        role.set(BATCH, sizes[-1], "the largest graph, since max_batch_size is not set")


def _point_out_smaller_defaults(role: Role) -> None:
    for field, (key, ours, theirs) in _SMALLER_HERE.items():
        if field not in role.fields:
            role.say(f"{field} is {ours}, since {key} is not set; TensorRT-LLM's is {theirs}")


_STEPS: tuple[Callable[[Role], None], ...] = (
    _keep_their_defaults,
    check_tokenizer,
    _share_out_experts,
    _count_nodes,
    _list_graphs,
    _count_over_all_ranks,
    _fit_graphs_and_batch,
    let_a_batch_decode_at_once,
    _point_out_smaller_defaults,
)
