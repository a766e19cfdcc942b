"""Runs of each family and drafter, for the stand-in for CUDA and for a real GPU alike."""

import json
from dataclasses import replace

import numpy as np
from safetensors.numpy import save_file

from disagg_worker.core.sequence import SamplingContext, SamplingParams, ScheduledSeq
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.weight_counter import Inventory
from tests.gpu.harness import DEVICE, GREEDY, Drafting, finished, prompt, steps_of, tables
from tests.support.deepseek_v4 import tiny_v4
from tests.support.models import SMALL_VOCABULARY, random_weights, tiny_model
from tests.support.quantize import as_gpt_oss, quantize

# The interpreter's time grows with each tile.
_SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
_DEEPSEEK = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "num_nextn_predict_layers": 1,
}
_LLAMA4 = {
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 4,
    "floor_scale": 4,
    "intermediate_size_mlp": 32,
    "num_local_experts": 2,
}
MODELS = {
    "deepseek_v3": (_DEEPSEEK, "nvfp4"),
    "llama4_maverick": (_LLAMA4, "fp8-channel"),
    "glm4_moe": ({"n_routed_experts": 2, "num_hidden_layers": 1, "first_k_dense_replace": 0}, None),
    "minimax_m2": ({"num_local_experts": 2, "num_hidden_layers": 1}, None),
    "gpt_oss": ({"num_local_experts": 3, "sliding_window": 4}, "mxfp4"),
    "qwen3_moe": ({"num_experts": 4, "num_hidden_layers": 1}, None),
}
PROMPTS = (prompt(7), prompt(2), prompt(3))
SAMPLINGS = (SamplingParams(temperature=0.9, seed=7), GREEDY, GREEDY)
STEPS = 3 if DEVICE == "cpu" else 16


def small_model(folder, family):
    config, kind = MODELS[family]
    plain = tiny_model(folder / "plain", family, small_vocabulary=True, **_SMALL | config)
    if family == "deepseek_v3":
        save_file(_random_tensors(drafting("mtp"), plain), plain / "model.safetensors")
    if family == "gpt_oss":
        return as_gpt_oss(plain, folder / kind)
    return quantize(plain, folder / kind, kind) if kind else plain


def small_glm(folder, *, mtp=True):
    """Its second layer reuses the first one's picks."""
    sparse = {"indexer_types": ["full", "shared"], "index_topk": 3, "v_head_dim": 16}
    config = _SMALL | _DEEPSEEK | sparse | {"first_k_dense_replace": 2}
    plain = tiny_model(folder, "glm_moe_dsa", small_vocabulary=True, **config)
    if mtp:
        save_file(_random_tensors(drafting("mtp"), plain), plain / "model.safetensors")
    return plain


def small_hybrid(folder):
    layers = ["linear_attention", "full_attention"]
    config = _SMALL | {"layer_types": layers, "linear_num_key_heads": 1}
    return tiny_model(folder, "qwen3_5", small_vocabulary=True, linear_num_value_heads=1, **config)


def small_v4(folder):
    return tiny_v4(
        folder,
        hidden_size=32,
        num_hidden_layers=1,
        num_nextn_predict_layers=0,
        compress_ratios=[4],
        sliding_window=4,
        index_topk=1,
        num_attention_heads=2,
        o_groups=2,
        moe_intermediate_size=32,
        n_routed_experts=2,
        hc_sinkhorn_iters=2,
    )


def with_eagle3(folder):
    """A target, and the settings for a head that knows every other token."""
    sizes = _SMALL | {"num_hidden_layers": 3}
    target, head = tiny_model(folder / "target", small_vocabulary=True, **sizes), folder / "head"
    known = SMALL_VOCABULARY // 2
    config = json.loads((target / "config.json").read_text()) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": known,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    }
    head.mkdir()
    (head / "config.json").write_text(json.dumps(config))
    eagle3 = drafting("eagle3", head)
    tensors = _random_tensors(eagle3, target, head) | {"d2t": np.arange(known)}
    save_file(tensors, head / "model.safetensors")
    return target, eagle3


def _random_tensors(speculation, *folders):
    """For the last of the folders."""
    inventories = [Inventory(stored=()) for _ in folders]
    ModelConfig.read(speculation, *folders).build(inventories)
    return random_weights(inventories[-1], seed=0)


def drafting(method, model=None, drafts=2):
    return Drafting(method, drafts, model and str(model))


def schedule(runner, dp_ranks=(0, 0, 0), features=(None, None, None)):
    """Yields each step's sequences, as a scheduler that overlaps them would.

    The first request ends early, so that the others' tokens are carried to other rows."""
    drafts = runner.settings.speculation.most_drafts
    seqs = [
        ScheduledSeq(
            tokens=tokens,
            start=0,
            tables=tables(runner, range(5 * slot, 5 * slot + 5)),
            sampling=sampling,
            slot=slot,
            dp_rank=dp_ranks[slot],
            propose=drafts,
            context=SamplingContext(list(tokens), len(tokens), logits_params=features[slot]),
        )
        for slot, (tokens, sampling) in enumerate(zip(PROMPTS, SAMPLINGS, strict=True))
    ]
    for step in range(STEPS):
        yield seqs
        following = {"tokens": [0] * (1 + drafts), "carried": True, "drafts": drafts}
        seqs = [replace(seq, start=seq.end, **following) for seq in seqs[step == 1 :]]


def decoded(runner, *arguments):
    """Each step's outputs. On a device, a step is launched before the one before it is read."""
    steps, started, outputs = steps_of(runner), [], []

    def read_oldest():
        seqs, launched = started.pop(0)
        outputs.append(finished(launched))
        for seq, output in zip(seqs, outputs[-1], strict=True):
            seq.context.tokens.extend(output.tokens)

    for seqs in schedule(runner, *arguments):
        started.append((seqs, steps.start(seqs)))
        if len(started) == 2:
            read_oldest()
    read_oldest()
    return outputs


def tokens_and_drafts(outputs):
    return [[(list(each.tokens), list(each.drafts)) for each in step] for step in outputs]


def generated(runner, *arguments):
    return tokens_and_drafts(decoded(runner, *arguments))
