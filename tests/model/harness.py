"""Drives a runner as a scheduler would, and transformers as the reference."""

import json
import random
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from disagg_api.spec import Spec
from disagg_worker.core.layout import blocks_for
from disagg_worker.core.plan import Chunk, Sampling
from disagg_worker.runtime.loading import load
from disagg_worker.runtime.settings import RuntimeSettings

BACK_ENDS = ["reference", "cpu"]
GREEDY = Sampling()


def settings_for(model, **changes):
    spec = Spec.model_validate({"model": {"name": str(model)}, "engine": {"threads": 1}})
    return replace(RuntimeSettings.from_spec(spec, "decode"), **changes)


def runner_for(model, **changes):
    return load(settings_for(model, **changes), lambda line: None)


def edit_config(folder, *, without=(), **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: config[key] for key in config if key not in without}))
    return folder


def random_tokens(count, vocab_size, seed=0):
    return random.Random(seed).choices(range(vocab_size), k=count)


def block_tables(runner, lengths, seed=0):
    """A table for each length, of blocks scattered over the pool."""
    counts = [blocks_for(length, runner.layout.block_tokens) for length in lengths]
    blocks = random.Random(seed).sample(range(runner.block_count), sum(counts))
    return [[blocks.pop() for _ in range(count)] for count in counts]


def logits_at(runner, tokens, ends, table=None):
    """Computes `tokens` alone, in chunks that stop at `ends`. Gives each chunk's logits."""
    table = table or block_tables(runner, [len(tokens)])[0]
    return np.concatenate(
        [
            runner.logits([Chunk(tokens[start:end], start, table, GREEDY)]).copy()
            for start, end in zip([0, *ends], ends, strict=False)
        ]
    )


def logits_in_random_batches(runner, sequences, seed, largest_chunk=40):
    """The logits after each sequence, with random chunks, companions, order and blocks."""
    rng = random.Random(seed)
    tables = block_tables(runner, map(len, sequences), seed)
    done, results = [0] * len(sequences), {}
    while waiting := [i for i in range(len(sequences)) if i not in results]:
        chunks = {}
        for i in rng.sample(waiting, rng.randint(1, len(waiting))):
            start, tokens = done[i], sequences[i]
            done[i] = min(len(tokens), start + rng.choice([1, rng.randint(1, largest_chunk)]))
            sampling = GREEDY if done[i] == len(tokens) else None
            chunks[i] = Chunk(tokens[start : done[i]], start, tables[i], sampling)
        finished = [i for i, chunk in chunks.items() if chunk.sampling]
        results.update(zip(finished, runner.logits(list(chunks.values())).copy(), strict=True))
    return np.stack([results[i] for i in range(len(sequences))])


def transformers_model(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.inference_mode()
def transformers_logits(model, tokens, ends):
    rows = torch.tensor(ends) - 1
    return model(torch.tensor([tokens]), logits_to_keep=rows, use_cache=False).logits[0].numpy()
