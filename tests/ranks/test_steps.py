"""A leader's steps reach its followers whole, and end only when theirs have."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from disagg_worker.core.kv_layout import NO_BLOCK, table_of
from disagg_worker.core.sequence import ForwardMode, SamplingParams, ScheduledSeq
from disagg_worker.core.topology import Topology
from disagg_worker.distributed.interface import RankError
from disagg_worker.executor.codec import Message, StepCodec
from disagg_worker.executor.multi_rank import FollowerLoop, Followers
from disagg_worker.kv_cache.offload import SwapOp
from tests.support.ranks import on_ranks

PLAIN = ScheduledSeq([7], 0, [table_of([0])])
FULL = ScheduledSeq(
    tokens=[1, 2, 200_000],
    start=40,
    tables=[table_of([4, 5, 6]), table_of([NO_BLOCK, NO_BLOCK, 9])],
    sampling=SamplingParams(),
    slot=3,
    carried=True,
    dp_rank=1,
    drafts=2,
    propose=3,
    next_token=8,
    scored=True,
    hidden_from=5,
    adapter=2,
)


class Recorder:
    """A runner whose steps end once `may_end` is set. The one after `count` does not fit."""

    def __init__(self, on_device, count):
        self.on_device, self.count = on_device, count
        self.messages, self.may_end = [], threading.Event()

    def follow(self, mode, seqs):
        if len(self.messages) == self.count:
            raise MemoryError("planted")
        self.messages.append(Message(mode, seqs))
        if self.on_device:
            return self.may_end.wait
        self.may_end.wait()
        return None


def test_the_full_sequence_sets_every_field_that_a_follower_could_need():
    names = {field.name for field in dataclasses.fields(FULL)} - {"context", "accepted"}
    assert all(getattr(FULL, name) != getattr(PLAIN, name) for name in names)


@pytest.mark.parametrize("on_device", [False, True])
def test_followers_run_the_leader_s_steps_which_end_with_the_slowest(on_device):
    # Their sizes go one word at a time across that of a message's first part.
    long = [ScheduledSeq([1] * n, 0, PLAIN.tables) for n in (*range(1000, 1025), 100_000)]
    messages = [Message(ForwardMode.DRAFT, [FULL, PLAIN]), *(Message(seqs=[s]) for s in long)]
    quick, slow = recorders = [Recorder(on_device, len(messages)) for _ in range(2)]
    quick.may_end.set()
    errors, held = [], []

    def lead(followers):
        with ThreadPoolExecutor(1) as thread:
            first = thread.submit(followers.announce(messages[0]))
            with pytest.raises(TimeoutError):
                first.result(0.2)
            slow.may_end.set()
        for message in messages[1:]:
            followers.announce(message)()
        held.append(followers.announce(Message(seqs=[PLAIN])))
        for error in (MemoryError("planted"), AssertionError("it failed for good")):
            out_of_memory = pytest.raises(RankError, match=r"rank 0: .* out of memory \(planted\)")
            with out_of_memory, followers.guard():
                raise error

    def rank(shard, peers):
        if shard.rank:
            FollowerLoop(recorders[shard.rank - 1], peers.mesh, errors.append).run()
        else:
            lead(Followers(peers.mesh))

    on_ranks(Topology(tensor=3), rank)
    assert quick.messages == slow.messages == messages
    assert [type(error) for error in errors] == [RankError] * 2


def test_a_table_is_sent_again_only_when_it_has_changed():
    encoder, decoder = StepCodec(), StepCodec()
    long, grown = (dataclasses.replace(FULL, tables=[table_of(range(n))]) for n in (5000, 5001))
    swaps = [SwapOp(1, 0, [4, 9], [2, 3], True), SwapOp(0, 1, [5], [0], False)]
    for message, is_short in (
        (Message(seqs=[PLAIN, long]), False),
        (Message(ForwardMode.DRAFT, [PLAIN]), True),
        (Message(swaps=swaps), True),
        (Message(seqs=[dataclasses.replace(long, start=41), PLAIN]), True),
        (Message(seqs=[grown]), False),
    ):
        data = encoder.encode(message)
        assert decoder.decode(data) == message
        assert (len(data) < 200) == is_short
