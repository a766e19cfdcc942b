"""Passes over models that are plain functions of the history, and the least that drives them."""

from dataclasses import dataclass, field

import numpy as np

from disagg_api.spec.speculation import Speculation
from disagg_worker.core.kv_layout import CacheSpec, KvLayout
from disagg_worker.core.sequence import SamplingContext, SamplingParams, ScheduledSeq
from disagg_worker.executor.decoding import Decoding
from disagg_worker.executor.interface import ALL_ROWS, ForwardMode
from disagg_worker.sampling.gumbel import sample_rows

LAYOUT = KvLayout((CacheSpec(layer=0, width=1), CacheSpec(layer=1, width=1)), 1, "float32", 16)
GREEDY = SamplingParams()


def markov(table):
    """The logits depend on the last token."""
    rows = np.array(table, np.float32)
    return lambda history: rows[history[-1]]


@dataclass
class ToyPass:
    rows: np.ndarray
    seqs: list
    fetched: list

    def tokens(self):
        return sample_rows(self.rows, self.seqs)

    def logits(self, rows=ALL_ROWS):
        self.fetched.append(rows)
        return self.rows[rows]


@dataclass
class ToyPasses:
    """A table's first block names a sequence, and its KV is its tokens."""

    target: object
    draft: object = None
    asynchronous: bool = False
    launched: list = field(default_factory=list)
    fetched: list = field(default_factory=list)
    caches: dict = field(default_factory=dict)

    def launch(self, program, seqs, on_layers=None):
        model, rows = self.target if program is ForwardMode.TARGET else self.draft, []
        for seq in seqs:
            tokens = seq.tokens
            if seq.carried_from is not None:
                assert self.asynchronous
                assert self.launched[-1][0] is ForwardMode.TARGET
                tokens = [self._last.tokens()[seq.carried_from]]
            cache = self.caches.setdefault((program, seq.tables[0][0]), [])
            assert seq.start <= len(cache), "a row reads KV that was never written"
            cache[seq.start :] = tokens
            ends = range(seq.end - seq.outputs + 1, seq.end + 1)
            rows += [model(cache[:end]) for end in ends]
        self.launched.append((program, seqs))
        self._last = ToyPass(np.array(rows, np.float32), seqs, self.fetched)
        return self._last


def decoding(passes, max_rows=64, **spec):
    return Decoding.of(passes, Speculation.model_validate(spec), LAYOUT, max_rows)


def generate(decoding, prompt, count, sampling=GREEDY, *, propose=3, table=(0,), **context):
    """Gives the first `count` tokens, and each step's outcome."""
    context = SamplingContext(list(prompt), context.pop("prompt_length", len(prompt)), **context)
    tokens, computed, drafts, outcomes = context.tokens, 0, [], []
    while len(tokens) < len(prompt) + count:
        banned = context.stop_tokens if len(tokens) < context.min_length else ()
        new = [*tokens[computed:], *drafts]
        more = {"drafts": len(drafts), "propose": propose, "context": context}
        seqs = [ScheduledSeq(new, computed, [table], sampling, banned, **more)]
        (outcome,) = decoding.finish(seqs, decoding.passes.launch(ForwardMode.TARGET, seqs))
        outcomes.append(outcome)
        tokens += outcome.tokens
        if outcome.error or tokens[-1] in context.stop_tokens:
            break
        computed, drafts = len(tokens) - 1, outcome.drafts
    return tokens[len(prompt) :][:count], outcomes
