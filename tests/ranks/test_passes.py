"""A leader's passes reach its followers whole, and end only when theirs have."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from disagg_api.v1 import ranks_pb2 as pb
from disagg_worker.core.kv_layout import NO_BLOCK, table_of
from disagg_worker.core.sequence import PLACEHOLDER_TOKEN, SamplingParams, ScheduledSeq
from disagg_worker.core.topology import Topology
from disagg_worker.distributed.errors import RankError
from disagg_worker.executor.codec import StepDecoder, StepEncoder
from disagg_worker.executor.interface import ALL_ROWS, ForwardMode
from disagg_worker.executor.multi_rank import FollowerLoop, LeaderRunner
from tests.support.ranks import on_ranks

PLAIN = ScheduledSeq([7], 0, [table_of([0])])
FULL = ScheduledSeq(
    tokens=[1, 2, 200_000],
    start=40,
    tables=[table_of([4, 5, 6]), table_of([NO_BLOCK, NO_BLOCK, 9])],
    sampling=SamplingParams(0.7, 0.9, 40, seed=2**64 - 1, choice=3, ahead=1),
    banned_tokens=(2,),
    carried_from=0,
    dp_rank=1,
    drafts=2,
    propose=3,
    next_token=0,
    scored=True,
    hidden_from=5,
)


class Recorder:
    """`Passes` whose passes end once `may_end` is set. The one after `count` does not fit."""

    def __init__(self, asynchronous, count=None):
        self.asynchronous, self.count = asynchronous, count
        self.launched, self.may_end = [], threading.Event()

    def launch(self, program, seqs, on_layers=None):
        if len(self.launched) == self.count:
            raise MemoryError("planted")
        self.launched.append((program, seqs))
        for layers in (1, 2, 3) if on_layers else ():
            on_layers(layers, self.tokens)
        return self

    def tokens(self):
        self.may_end.wait()
        return [9]

    def logits(self, rows=ALL_ROWS):
        self.may_end.wait()
        return [4, 5, 6][rows]


def run_group(recorders, lead):
    """Gives the errors with which the followers stop."""
    errors = []

    def rank(shard, peers):
        if shard.rank:
            FollowerLoop(recorders[shard.rank], peers.mesh, errors.append).run()
        else:
            lead(LeaderRunner(recorders[0], peers.mesh))

    on_ranks(Topology(tensor=len(recorders)), rank)
    return errors


def test_the_full_chunk_sets_every_field_that_a_follower_could_need():
    for full, plain in ((FULL, PLAIN), (FULL.sampling, SamplingParams())):
        names = {field.name for field in dataclasses.fields(full)} - {"context"}
        assert all(getattr(full, name) != getattr(plain, name) for name in names)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_followers_run_the_leaders_passes_which_end_with_the_slowest(asynchronous):
    # Their sizes go one byte at a time across that of a pass's first message.
    long_chunks = [
        ScheduledSeq([1] * length, 0, PLAIN.tables) for length in (*range(4065, 4090), 100_000)
    ]
    passes = [
        (ForwardMode.DRAFT, [FULL, PLAIN]),
        *((ForwardMode.TARGET, [each]) for each in long_chunks),
    ]
    leader, quick, slow = recorders = [Recorder(asynchronous, len(passes)) for _ in range(3)]
    leader.may_end.set()
    quick.may_end.set()

    def lead(group):
        with ThreadPoolExecutor(1) as thread:
            first = thread.submit(group.launch(*passes[0]).tokens)
            with pytest.raises(TimeoutError):
                first.result(0.2)
            slow.may_end.set()
            assert first.result() == [9]
        layers = []
        for program, seqs in passes[1:]:
            last = group.launch(program, seqs, lambda count, wait: layers.append(count))
        assert last.logits(slice(1, 2)) == [5]
        assert set(layers) == {1, 2}, "a layer's KV is everywhere only once the next has begun"
        for _ in range(2):
            with pytest.raises(RankError, match=r"rank 0: a pass ran out of memory \(planted\)"):
                group.launch(ForwardMode.TARGET, [PLAIN])
            leader.count = None

    errors = run_group(recorders, lead)
    assert leader.launched == quick.launched == slow.launched == passes
    assert [type(error) for error in errors] == [RankError] * 2


def test_a_table_is_sent_again_only_when_it_has_changed():
    encoder, decoder = StepEncoder(), StepDecoder()
    long, grown = (dataclasses.replace(FULL, tables=[table_of(range(n))]) for n in (5000, 5001))
    for program, seqs, is_short in (
        (ForwardMode.TARGET, [PLAIN, long], False),
        (ForwardMode.DRAFT, [PLAIN], True),
        (ForwardMode.TARGET, [dataclasses.replace(long, start=41), PLAIN], True),
        (ForwardMode.TARGET, [PLAIN, long], True),
        (ForwardMode.TARGET, [grown], False),
    ):
        data = encoder.encode(program, seqs)
        assert decoder.decode(pb.Pass.FromString(data)) == (program, seqs)
        assert (len(data) < 100) == is_short


@pytest.mark.parametrize(
    "field", ["", *(each.name for each in dataclasses.fields(ScheduledSeq)[:-1])]
)
def test_a_chunk_that_only_goes_on_takes_a_few_bytes_and_any_other_change_arrives(field):
    encoder, decoder = StepEncoder(), StepDecoder()
    first = dataclasses.replace(PLAIN, tables=[table_of([1])])
    known = dataclasses.replace(PLAIN, tokens=[200_000], start=1)
    carried = dataclasses.replace(PLAIN, tokens=[PLACEHOLDER_TOKEN], start=2, carried_from=1)
    if field:
        setattr(carried, field, getattr(FULL, field))
    for seqs in ([PLAIN, first], [first, known], [carried]):
        message = pb.Pass.FromString(encoder.encode(ForwardMode.TARGET, seqs))
        assert decoder.decode(message) == (ForwardMode.TARGET, seqs)
    assert (message.ByteSize() < 8) == (not field)
