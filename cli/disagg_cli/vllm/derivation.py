"""The fields that follow from several flags, or whose default differs in vLLM."""

from collections.abc import Callable
from pathlib import Path

from disagg_api.sizes import ceil_div
from disagg_cli.importer.derivation import (
    BATCH,
    Role,
    check_tokenizer,
    count_over,
    let_a_batch_decode_at_once,
)
from disagg_worker.checkpoint.config import read_config
from disagg_worker.checkpoint.quantization import read_quantization

# Takes a model's name and revision, and gives its config if that is at hand.
FindConfig = Callable[[str, str | None], Path | None]

# The least of vLLM's defaults, which depend on the GPU.
GPU_BATCH_SIZE = 256
_BLOCK_TOKENS = 16
_NGRAM_MATCH = 5
_MATCHES = ("engine.speculation.ngram.minMatch", "engine.speculation.ngram.maxMatch")


def derive(role: Role, device: str, find_config: FindConfig) -> None:
    check_tokenizer(role)
    _check_quantized(role, find_config)
    if role.fields.get("engine.device", device) == "cuda" and BATCH not in role.fields:
        role.set(BATCH, GPU_BATCH_SIZE, "vLLM's default is this or more")
    _list_adapters(role)
    _lay_out_ranks(role)
    _count_blocks(role)
    _match_ngrams(role)
    let_a_batch_decode_at_once(role)


def _check_quantized(role: Role, find_config: FindConfig) -> None:
    """vLLM rounds a plain checkpoint to some formats as it loads, which workers do not."""
    if not role.fields.pop("quantized", False) or "model.name" not in role.fields:
        return
    config = find_config(role.fields["model.name"], role.fields.get("model.revision"))
    if config is None:
        role.say("a plain checkpoint would be served as it is; its config is not here to check")
    elif not read_quantization(read_config(config)).formats:
        fix = "name a quantized one, or remove this"
        role.refuse("quantized", f"the checkpoint is plain, and is not rounded to that; {fix}")


def _list_adapters(role: Role) -> None:
    fields, enabled = role.fields, role.fields.pop("lora", None)
    if "model.adapters" not in fields:
        if enabled:
            role.set("model.adapters", [], "list them there, since no request loads one")
    elif enabled is False:
        role.refuse("lora", f"it contradicts {role.labels['model.adapters']}; keep one")
    elif fields.get("router.anyModel") and not role.labels["router.anyModel"].startswith("$"):
        why = "further names take router.anyModel, so the model would answer for a misspelt adapter"
        role.refuse("router.anyModel", f"{why}; keep one name")


def _lay_out_ranks(role: Role) -> None:
    fields = role.fields
    copies, by_expert = fields.pop("data_parallel", 1), fields.pop("expert_parallel", False)
    nodes = fields.pop("all_nodes", 1)
    nodes = max(nodes, ceil_div(copies, fields.pop("data_parallel_here", copies)))
    if copies > 1 and by_expert:
        why = f"{copies} data-parallel ranks of {role.tensor} are one worker"
        role.set("parallel.tensor", copies * role.tensor, why)
        role.set("parallel.attentionData", True, "each rank keeps whole requests")
        count_over(role, copies, f"vLLM counts for each of the {copies} data-parallel ranks")
    elif copies > 1:
        role.set("replicas", copies, "each has the whole model, with any experts")
    if by_expert and role.tensor > 1:
        role.set("parallel.expert", role.tensor, "by --enable-expert-parallel")
    if nodes > 1:
        fields["one_of_many"] = True
        role.set("nodes", ceil_div(nodes, fields.get("replicas", 1)), f"there are {nodes} in all")


def _count_blocks(role: Role) -> None:
    if blocks := role.fields.pop("blocks", None):
        tokens = role.fields.get("engine.kvCache.blockSize", _BLOCK_TOKENS)
        role.set("engine.kvCache.maxTokens", blocks * tokens, f"{blocks} blocks of {tokens}")


def _match_ngrams(role: Role) -> None:
    if role.fields.get("engine.speculation.method") == "ngram":
        given = next((role.fields[each] for each in _MATCHES if each in role.fields), _NGRAM_MATCH)
        for field in _MATCHES:
            role.set(field, role.fields.get(field, given), "vLLM's default")
