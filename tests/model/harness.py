"""Drives a runner as a scheduler would, and transformers as the reference."""

import json
import random
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

from disagg_api.sizes import ceil_div
from disagg_api.spec import Spec
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.sequence import ForwardMode, SamplingParams, ScheduledSeq
from disagg_worker.distributed.interface import SingleRank
from disagg_worker.executor.startup import load

BACK_ENDS = ["reference", "cpu"]
GREEDY = SamplingParams()
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_TINY_VISION = {
    "kimi_k25": _VISION,
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": _QWEN_VISION,
    "llama4": _VISION
    | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16),
}


def settings_for(model, **changes):
    spec = Spec.model_validate({"model": {"name": str(model)}, "engine": {"threads": 1}})
    return replace(RuntimeSettings.from_spec(spec, "decode"), **changes)


def runner_for(model, peers=None, **changes):
    return load(settings_for(model, **changes), lambda line: None, peers or SingleRank())


def edit_config(folder, *, without=(), **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: config[key] for key in config if key not in without}))
    return folder


def random_tokens(count, vocab_size, seed=0):
    return random.Random(seed).choices(range(vocab_size), k=count)


def block_tables(runner, lengths, seed=0):
    """For each length, a table in each group, of blocks scattered over the pool."""
    counts = [ceil_div(length, runner.sizing.layout.block_tokens) for length in lengths]
    pools = [
        random.Random(seed).sample(range(size), sum(counts)) for size in runner.sizing.block_counts
    ]
    return [[[blocks.pop() for _ in range(count)] for blocks in pools] for count in counts]


def logits_of(runner, seqs):
    return runner.forward(ForwardMode.TARGET, seqs).copy()


def logits_at(runner, tokens, ends, tables=None):
    """Computes `tokens` alone, in chunks that stop at `ends`. Gives each chunk's logits."""
    tables = tables or block_tables(runner, [len(tokens)])[0]
    return np.concatenate(
        [
            logits_of(runner, [ScheduledSeq(tokens[start:end], start, tables, GREEDY)])
            for start, end in zip([0, *ends], ends, strict=False)
        ]
    )


def logits_in_random_batches(runner, sequences, seed, largest_chunk=40):
    """The logits after each sequence, with random chunks, companions, order and blocks."""
    rng = random.Random(seed)
    tables = block_tables(runner, map(len, sequences), seed)
    done, results = [0] * len(sequences), {}
    while waiting := [i for i in range(len(sequences)) if i not in results]:
        seqs = {}
        for i in rng.sample(waiting, rng.randint(1, len(waiting))):
            start, tokens = done[i], sequences[i]
            done[i] = min(len(tokens), start + rng.choice([1, rng.randint(1, largest_chunk)]))
            sampling = GREEDY if done[i] == len(tokens) else None
            seqs[i] = ScheduledSeq(tokens[start : done[i]], start, tables[i], sampling)
        finished = [i for i, seq in seqs.items() if seq.sampling]
        results.update(zip(finished, logits_of(runner, list(seqs.values())), strict=True))
    return np.stack([results[i] for i in range(len(sequences))])


def transformers_model(folder):
    """Fails unless the checkpoint has exactly the tensors of transformers' text model."""
    fields = json.loads((folder / "config.json").read_text())
    kind, loader = fields.pop("model_type"), AutoModelForCausalLM
    if "text_config" in fields:
        loader, fields["vision_config"] = AutoModelForImageTextToText, _TINY_VISION[kind]
    # Kimi K2 runs DeepSeek's code under a name of its own.
    config = AutoConfig.for_model("deepseek_v3" if kind == "kimi_k2" else kind, **fields)
    model, report = loader.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True
    )
    faults = [key for keys in report.values() for key in keys if not is_for_vision(str(key))]
    assert not faults, report
    return model


def dequantized_gpt_oss(folder):
    """transformers widens MXFP4 to bfloat16, which holds it exactly."""
    widen = Mxfp4Config(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=widen
    ).float()


def is_for_vision(name):
    return any(word in name for word in ("vision", "visual", "projector"))


@torch.inference_mode()
def transformers_logits(model, tokens, ends):
    rows = torch.tensor(ends) - 1
    return model(torch.tensor([tokens]), logits_to_keep=rows, use_cache=False).logits[0].numpy()
