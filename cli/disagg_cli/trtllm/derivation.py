"""The fields that follow from several keys, or whose meaning differs in TensorRT-LLM."""

from collections.abc import Callable
from typing import Any

from disagg_api.sizes import ceil_div
from disagg_api.spec.engine import DEFAULT_BATCH_TOKENS, Engine
from disagg_api.spec_file.problems import shown
from disagg_cli.trtllm.keys import THEIR_DEFAULTS
from disagg_cli.trtllm.report import KeyResult, Report
from disagg_cli.trtllm.rules import Fields, sets
from disagg_worker.config import default_graph_sizes

MAX_BATCH_SIZE = 4096
_BATCH, _TOKENS = "engine.maxBatchSize", "engine.maxBatchTokens"
_GRAPHS = "engine.cudaGraphs.batchSizes"
_OURS = Engine.model_validate({})
# Sizes that TensorRT-LLM makes far larger by default: the key, ours and theirs.
_SMALLER_HERE = {
    _BATCH: ("max_batch_size", _OURS.max_batch_size, 2048),
    _TOKENS: ("max_num_tokens", f"{DEFAULT_BATCH_TOKENS} but for prefill on GPUs", 8192),
}


class _Role:
    def __init__(self, name: str, fields: Fields, report: Report) -> None:
        self._name, self.fields, self._report = name, fields, report

    @property
    def tensor(self) -> int:
        return int(self.fields.get("parallel.tensor", 1))

    @property
    def decoding_tokens(self) -> int:
        """Returns the tokens in one decode step of a full batch."""
        drafts = self.fields.get("engine.speculation.draftTokens", 0)
        return int(self.fields.get(_BATCH, _OURS.max_batch_size) * (1 + drafts))

    def set(self, field: str, value: Any, why: str) -> None:
        if self.fields.get(field) != value:
            self.fields[field] = value
            self.say(sets(field, value, why).words)

    def say(self, words: str) -> None:
        self._report.add(KeyResult.DERIVED, self._name, words)

    def refuse(self, key: str, words: str) -> None:
        self._report.add(KeyResult.REFUSED, key, words)


def derive(name: str, fields: Fields, report: Report) -> None:
    """Completes one role's fields, and takes out the values that only inform them."""
    role = _Role(name, fields, report)
    for step in _STEPS:
        step(role)


def _keep_their_defaults(role: _Role) -> None:
    for (field, value), defaults in THEIR_DEFAULTS.items():
        if role.fields.get(field) == value:
            for other, default in defaults.items():
                role.set(other, role.fields.get(other, default), "TensorRT-LLM's default")


def _check_tokenizer(role: _Role) -> None:
    tokenizer, model = role.fields.pop("tokenizer", None), role.fields.get("model.name")
    if tokenizer and model and tokenizer.rstrip("/") != model.rstrip("/"):
        fix = "put its files into a copy of the model's folder"
        role.refuse("tokenizer", f"{shown(tokenizer)} is not the model, whose own is used; {fix}")


def _share_out_experts(role: _Role) -> None:
    if (width := role.fields.pop("expert_tensor", None)) is None:
        return
    groups = role.fields.get("parallel.expert", role.tensor // width)
    if groups * width == role.tensor:
        role.set("parallel.expert", groups, "by moe_tensor_parallel_size")
    else:
        role.refuse(
            "moe_tensor_parallel_size",
            f"{width} times moe_expert_parallel_size must be tensor_parallel_size, {role.tensor}",
        )


def _count_nodes(role: _Role) -> None:
    ranks = role.tensor * role.fields.get("parallel.pipeline", 1)
    if ranks > (gpus := role.fields.pop("gpus_per_node", ranks)):
        role.set("nodes", ceil_div(ranks, gpus), f"{ranks} ranks, with {gpus} GPUs in a node")


def _list_graphs(role: _Role) -> None:
    largest = role.fields.pop("largest_graph", None)
    if largest and _GRAPHS not in role.fields:
        sizes = default_graph_sizes(min(largest, MAX_BATCH_SIZE))
        role.set(_GRAPHS, list(sizes), "up to cuda_graph_config.max_batch_size")


def _count_over_all_ranks(role: _Role) -> None:
    """Scales TensorRT-LLM's per-rank sizes to our per-worker ones, under DP attention."""
    fields, why = role.fields, f"TensorRT-LLM counts for each of the {role.tensor} ranks"
    if not fields.get("parallel.attentionData"):
        return
    if _BATCH in fields:
        role.set(_BATCH, min(fields[_BATCH] * role.tensor, MAX_BATCH_SIZE), why)
    if _GRAPHS in fields:
        sizes = {min(size * role.tensor, MAX_BATCH_SIZE) for size in fields[_GRAPHS]}
        role.set(_GRAPHS, sorted(sizes), why)
    if _TOKENS in fields:
        # Every rank holds all of a step's rows here, so it grows only as far as decoding needs.
        needed = min(fields[_TOKENS] * role.tensor, role.decoding_tokens)
        role.set(_TOKENS, max(fields[_TOKENS], needed), why)


def _fit_graphs_and_batch(role: _Role) -> None:
    if not (sizes := role.fields.get(_GRAPHS)):
        return
    if _BATCH in role.fields:
        limit = role.fields[_BATCH]
        role.set(_GRAPHS, sorted({min(size, limit) for size in sizes}), "no batch is larger")
    elif sizes[-1] > _OURS.max_batch_size:
        role.set(_BATCH, sizes[-1], "the largest graph, since max_batch_size is not set")


def _let_a_batch_decode_at_once(role: _Role) -> None:
    if _TOKENS not in role.fields and role.decoding_tokens > DEFAULT_BATCH_TOKENS:
        role.set(_TOKENS, role.decoding_tokens, "a full batch, since max_num_tokens is not set")


def _point_out_smaller_defaults(role: _Role) -> None:
    for field, (key, ours, theirs) in _SMALLER_HERE.items():
        if field not in role.fields:
            role.say(f"{field} is {ours}, since {key} is not set; TensorRT-LLM's is {theirs}")


_STEPS: tuple[Callable[[_Role], None], ...] = (
    _keep_their_defaults,
    _check_tokenizer,
    _share_out_experts,
    _count_nodes,
    _list_graphs,
    _count_over_all_ranks,
    _fit_graphs_and_batch,
    _let_a_batch_decode_at_once,
    _point_out_smaller_defaults,
)
