"""Models that are plain functions of the history, under the CPU's steps or the GPU's."""

from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from disagg_api.spec.speculation import Speculation
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import CacheSpec, KvLayout
from disagg_worker.core.sequence import SamplingContext, SamplingParams, ScheduledSeq
from disagg_worker.core.topology import Shard
from disagg_worker.executor.device import InterpreterDevice
from disagg_worker.executor.executor import CPUSteps, GPUSteps, NoOtherRanks
from disagg_worker.executor.gpu_runner import GPUModelRunner
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.table import Ops

LAYOUT = KvLayout((CacheSpec(layer=0, width=1), CacheSpec(layer=1, width=1)), 1, "float32", 16)
GREEDY = SamplingParams()


def markov(table):
    """The logits depend on the last token."""
    rows = np.array(table, np.float32)
    return lambda history: rows[history[-1]]


class ToyModel:
    """A table's first block names a sequence, and its KV is its tokens."""

    shard = Shard()
    adapters = None

    def __init__(self, target, draft):
        self.ops, self.drafter = Ops(Backend()), [draft] * bool(draft)
        self.vocab_size = len(target([0]))
        self.passes, self._target, self._caches = [], target, {}

    def forward(self, _, mode, batch, after_kv=None):
        model, ids, histories = [self._target, *self.drafter][mode], batch.input_ids.tolist(), {}
        for tokens, tables in batch.sequences():
            start = int(batch.positions[tokens[0]])
            cache = self._caches.setdefault((mode, int(tables[0, 0])), [])
            assert start <= len(cache), "a token reads KV that was never written"
            cache[start:] = ids[tokens.start : tokens.stop]
            histories |= {token: (cache, start + 1 + at) for at, token in enumerate(tokens)}
        self.passes.append((mode, len(histories)))
        logits = np.zeros((len(batch.logits_indices), self.vocab_size), np.float32)
        for row, index in zip(logits, batch.logits_indices.tolist(), strict=True):
            if index >= 0:
                cache, end = histories[index]
                row[:] = model(cache[:end])
        return torch.from_numpy(logits)


def toy_steps(target, draft=None, device=False, max_tokens=64, **spec):
    spec = Speculation.model_validate({"draftTokens": 3} | spec if spec else {})
    model = ToyModel(target, draft if spec.has_caches else None)
    settings = SimpleNamespace(
        speculation=spec, shard=Shard(), max_batch_size=8, max_batch_tokens=max_tokens
    )
    sizing = SimpleNamespace(layout=LAYOUT, block_counts=(1,), max_seq_len=4096, max_outputs=32)
    if device:
        settings.graph_sizes, settings.prefill_graph_tokens = (2, 4), ()
        sizing.architecture = model
        where = InterpreterDevice()
        runner = GPUModelRunner(settings, sizing, model, where, where.stream())
        steps = GPUSteps(runner, settings, NoOtherRanks())
    else:

        def forward(mode, seqs):
            return model.forward(None, mode, InputBatch.from_seqs(seqs)).numpy()

        steps = CPUSteps(SimpleNamespace(sizing=sizing, forward=forward), settings, NoOtherRanks())
    steps.model = model
    return steps


def finished(started):
    return (started.result() if isinstance(started, Future) else started).outputs


def step(steps, *seqs):
    return finished(steps.start([replace(seq, slot=slot) for slot, seq in enumerate(seqs)]))


def generate(steps, prompt, count, sampling=GREEDY, *, propose=3, table=(0,), **context):
    """Gives the first `count` tokens, and each step's output."""
    context = SamplingContext(list(prompt), context.pop("prompt_length", len(prompt)), **context)
    tokens, computed, drafts, outputs = context.tokens, 0, [], []
    while len(tokens) < len(prompt) + count:
        more = {"drafts": len(drafts), "propose": propose, "context": context}
        new = [*tokens[computed:], *drafts]
        (output,) = step(steps, ScheduledSeq(new, computed, [table], sampling, **more))
        outputs.append(output)
        tokens += output.tokens
        if output.error or tokens[-1] in context.stop_tokens:
            break
        computed, drafts = len(tokens) - 1, output.drafts
    return tokens[len(prompt) :][:count], outputs
