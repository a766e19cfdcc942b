"""Runs sequences as two workers would: chunked prefill, a hand-off to another pool, and decode.

Every block that a sequence does not hold is full of NaN, so reading one that a window has dropped,
or one that the hand-off left out, spoils the logits.
"""

import random
from itertools import pairwise

import numpy as np

from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import NO_BLOCK
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.core.topology import Topology
from disagg_worker.kv_cache.copy_plan import CopyPlanner, Region, covering
from disagg_worker.kv_cache.rank_mapping import RankMapping
from tests.model.harness import GREEDY, logits_of, runner_for
from tests.support.ranks import on_ranks

ONE_RANK = Topology()
_NAN = 0xFF  # In every floating-point format.


def split_logits(
    folder, sequences, ends, handed_off, prefill=ONE_RANK, decode=ONE_RANK, **settings
):
    """[sequence, end, vocabulary]. The steps stop at `ends`, one of which is `handed_off`."""
    small = {"kv_max_tokens": 4 * len(sequences) * ends[-1], "max_seq_len": ends[-1]}
    settings = small | {"max_batch_size": 8} | settings
    steps = list(pairwise([0, *ends]))

    def start(shard, peers):
        return _Rank(runner_for(folder, peers, shard=shard, **settings), shard, sequences)

    def run_prefill(shard, peers):
        rank = start(shard, peers)
        return rank, [rank.step(*step) for step in steps if step[1] <= handed_off]

    def run_decode(shard, peers):
        rank = start(shard, peers)
        assert (
            rank.runner.model.identity.fingerprint == senders[0].runner.model.identity.fingerprint
        )
        rank.receive(senders, handed_off)
        return [rank.step(*step) for step in steps if step[1] > handed_off]

    senders, early = zip(*on_ranks(prefill, run_prefill), strict=True)
    return np.stack(early[0] + on_ranks(decode, run_decode)[0], axis=1)


class _Rank:
    """All ranks of a worker pick the same blocks, since they draw from one seed."""

    def __init__(self, runner, shard, sequences):
        self.runner, self.layout, self.shard = runner, runner.sizing.layout, shard
        self.sequences = sequences
        # The first pool of several stays idle.
        last = shard.topology.dp_size - 1
        self.dp_ranks = sorted(max(last - index, 0) for index in range(len(sequences)))
        self.tables = [[[] for _ in self.layout.groups] for _ in sequences]
        self.rng = random.Random(0)
        self.free = [list(range(count)) for count in runner.sizing.block_counts]
        pool = np.frombuffer(runner.pool_bytes, np.uint8)
        pool[:] = _NAN
        offsets = self.layout.ranks[shard.rank].group_offsets(runner.sizing.block_counts)
        self.groups = [pool[start:end] for start, end in pairwise(offsets)]

    def step(self, start, end):
        self._hold(start, end)
        seqs = [
            ScheduledSeq(tokens[start:end], start, tables, GREEDY, dp_rank=dp_rank)
            for tokens, tables, dp_rank in zip(
                self.sequences, self.tables, self.dp_ranks, strict=True
            )
        ]
        return logits_of(self.runner, seqs)

    def receive(self, senders, tokens):
        self._hold(tokens, tokens)
        source, region = senders[0], Region(0, tokens, 0, self.layout.layers)
        for index, dp_rank in enumerate(self.dp_ranks):
            planner = CopyPlanner(RankMapping(source.layout, self.layout, dp_rank), 0, tokens)
            sides = (covering(region, side.layout, side.tables[index]) for side in (source, self))
            for pair, copies, _ in planner.plan(region, source.dp_ranks[index], *sides):
                for group, start, to, size in copies if pair.destination == self.shard.rank else ():
                    assert min(start, to) >= 0, "a dropped block was sent"
                    sent = senders[pair.source].groups[group][start : start + size]
                    self.groups[group][to : to + size] = sent

    def _hold(self, computed, end):
        """Exactly the blocks that the tokens from `computed` to `end` need."""
        size = self.layout.block_tokens
        for tables in self.tables:
            for group, (table, free) in enumerate(zip(tables, self.free, strict=True)):
                first = self.layout.groups[group].first_block(computed, size)
                for block in set(table[:first]) - {NO_BLOCK}:
                    self.groups[group].reshape(self.runner.sizing.block_counts[group], -1)[
                        block
                    ] = _NAN
                    free.append(block)
                table[:first] = [NO_BLOCK] * first
                # As the scheduler does, it keeps no recurrent state in the middle of a chunk.
                if self.layout.groups[group].recurrent:
                    table += [NO_BLOCK] * (end // size - 1 - len(table))
                while len(table) < ceil_div(end, size):
                    table.append(free.pop(self.rng.randrange(len(free))))
