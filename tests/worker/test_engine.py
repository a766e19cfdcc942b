"""The engine and a router's session together: the gate, and what an Output says."""

import asyncio
import math

import pytest

from disagg_api.errors import Code, RequestError
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.kv_layout import FULL_ATTENTION, AttentionWindow
from disagg_worker.core.request import Finish, State, Timeline, TransferResult
from disagg_worker.core.sequence import Grammar, LogitsParams, Logprobs
from disagg_worker.engine.engine import Engine
from disagg_worker.server import session
from disagg_worker.server.messages import request_from
from tests.support.frames import outputs_of
from tests.worker.driving import PREFILL, request_for, scheduler, sevens


class Rig:
    """An engine over a model that says 7, and the host and stream of a session with it."""

    def __init__(self, *blocks, **config):
        self.engine = Engine(scheduler(*blocks, **config), self._run_step, lambda: None)
        self.steps, self.frames, self.infos_built = [], [], 0
        self.inbox = asyncio.Queue()
        self.read, self.generate = self.inbox.get, self.engine.submit
        self._tasks = []

    async def __aenter__(self):
        self._tasks = [
            *map(asyncio.create_task, (self.engine.run(), session.Session(self, self).run()))
        ]
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            if task.done():
                task.result()
            task.cancel()

    async def _run_step(self, seqs, on_layers):
        self.steps.append(seqs)
        return [self._outcome(seq) for seq in seqs]

    def _outcome(self, seq):
        if seq.context.logits_params is None:
            return sevens(seq)
        tokens = [7] * (seq.sampling is not None) * (1 + seq.drafts)
        scored = seq.context.tokens[seq.start + 1 : seq.end + 1] * seq.scored
        return sevens(seq)._replace(
            tokens=tokens,
            logprobs=[Logprobs(-0.5, [7, 3], [-0.5, -1.0])] * len(tokens),
            prompt_logprobs=[Logprobs(-token) for token in scored],
        )

    def submit(self, *args, **kwargs):
        request = request_for(*args, **kwargs)
        self.engine.submit(request, lambda _: None)
        return request

    async def ask(self, *submits):
        self.inbox.put_nowait(pb.RouterFrame(submits=submits))
        await settle()
        return [output for frame in self.frames for output in outputs_of(frame)]

    async def write(self, frame):
        self.frames.append(frame)

    def info(self):
        self.infos_built += 1
        return pb.WorkerInfo(role="decode")

    def load(self):
        return pb.WorkerLoad()

    def cancel(self, request):
        self.engine.end(request, Finish.CANCELLED)


async def settle():
    for _ in range(200):
        await asyncio.sleep(0)


def submit(prompt, new, number=1, **fields):
    return pb.Submit(
        id=number, token_ids=prompt, max_new_tokens=new, sampling={"top_p": 1}, **fields
    )


# Like DeepSeek-V4 with MTP under attention data parallelism. Each owner has room for three.
GATED = {
    "attention_windows": (FULL_ATTENTION, AttentionWindow(4)),
    "dp_size": 2,
    "draft_tokens": 3,
    "looks_ahead": True,
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("prefill", [None, PREFILL], ids=["local", "handed_off"])
async def test_waiting_at_the_gate_grows_no_cache_and_is_no_stall(overlap, prefill):
    async with Rig(9, 6, batch_gate=6, overlap=overlap, **GATED) as rig:
        engine = rig.engine

        async def arrive():
            return await serve(rig.submit(12, new=9, prefill=prefill))

        async def serve(request):
            await settle()
            engine.granted(request)
            await settle()
            if request.state is State.RECEIVING:
                engine.received(request, TransferResult())
                engine.transfer_over(request)
            return request

        for _ in range(2):  # It closes again once the worker has run empty.
            requests = [await arrive() for _ in range(5)]
            usage, steps = engine.scheduler.usage, len(rig.steps)
            for _ in range(50):
                engine.transfer_over(requests[0])  # Makes it look again.
                await asyncio.sleep(0)
            assert (engine.scheduler.usage, len(rig.steps)) == (usage, steps)
            assert [(len(r.tokens), r.computed) for r in requests] == [(12, 11)] * 5
            assert not engine.owes_progress
            requests.append(await arrive())
            await settle()
            first = next(step for step in rig.steps[steps:] if any(c.sampling for c in step))
            assert [seq.start for seq in first if seq.sampling] == [11] * 6
            for request in requests * 3:  # One that was preempted has another hand-off.
                await serve(request)
            assert [request.outcome for request in requests] == [Finish.LENGTH] * 6


async def test_requests_with_one_prompt_fill_the_gate():
    async with Rig(16, batch_gate=3) as rig:
        requests = [rig.submit(range(8)) for _ in range(3)]
        await settle()
        assert [request.outcome for request in requests] == [Finish.LENGTH] * 3


@pytest.mark.parametrize(
    ("blocks", "config", "words"),
    [
        ((9, 20), {}, "only 6 of this size fit.*maxTokens"),
        ((40, 5), {}, "only 4 of this size fit.*maxTokens"),
        ((12, 20), {"reserve": True}, "only 6 of this size fit"),
        ((40, 20), {"max_batch_size": 5}, "only 5 of this size fit.*maxBatchSize"),
    ],
)
async def test_a_gate_that_cannot_fill_says_at_once_how_many_fit(blocks, config, words):
    async with Rig(*blocks, batch_gate=7, **GATED, **config) as rig:
        with pytest.raises(RequestError, match=words) as refusal:
            rig.submit(12)
        assert refusal.value.code is Code.GATE_CANNOT_FILL


async def test_those_at_the_gate_fail_with_a_request_that_it_cannot_take():
    async with Rig(8, batch_gate=2) as rig:
        small = rig.submit(4)
        await settle()
        with pytest.raises(RequestError):
            rig.submit(20)
        assert (small.outcome.code, rig.engine.scheduler.usage.held) == (Code.GATE_CANNOT_FILL, 0)


async def test_stats_come_on_admission_and_then_only_when_they_change():
    async with Rig(max_batch_tokens=3) as rig:
        first, *rest, last = await rig.ask(submit(range(5), 7))
    assert (first.token_ids, first.stats.HasField("prefill_s")) == ([], False)
    assert first.stats.HasField("queue_s")
    assert [output.HasField("stats") for output in rest] == [1, 0, 0, 1, 0, 0]
    assert (last.stats.chunks, last.stats.blocks, last.stats.HasField("transfer_s")) == (
        2,
        3,
        False,
    )
    assert (last.stats.prefill_s, rig.infos_built) == (rest[0].stats.prefill_s, 1)


async def test_logprobs_come_once_for_each_token_and_acceptance_with_the_stats():
    wanted = {"logprobs": 2, "prompt_logprobs": 0}
    async with Rig(draft_tokens=2, max_outputs=3) as rig:
        await rig.ask(submit(range(9), 1, number=2))
        rig.frames.clear()
        outputs = await rig.ask(submit(range(9), 7, logits_params=wanted))
    assert [len(output.token_ids) for output in outputs] == [0, 1, 3, 3]
    assert [len(output.logprobs) for output in outputs] == [0, 1, 3, 3]
    assert [len(output.prompt_logprobs) for output in outputs] == [0, 8, 0, 0]
    assert [-entry.logprob for entry in outputs[1].prompt_logprobs] == [*range(1, 9)]
    assert (outputs[1].cached_tokens, outputs[1].logprobs[0].top_token_ids) == (0, [7, 3])
    assert outputs[-1].stats.drafted == outputs[-1].stats.accepted == [2, 2]


async def test_outputs_with_many_logprobs_are_spread_over_frames(monkeypatch):
    monkeypatch.setattr(session, "FULL_FRAME_BYTES", 60)
    wanted = {"prompt_logprobs": 0}
    async with Rig(16) as rig:
        await rig.ask(
            *(submit([number] * 9, 1, number, logits_params=wanted) for number in (1, 2, 3))
        )
    finished = [[output.id for output in frame.outputs if output.finish] for frame in rig.frames]
    assert [ids for ids in finished if ids] == [[1], [2], [3]]


def test_what_a_router_asks_reaches_the_sampler():
    wire = {"min_p": 0.5, "logit_bias": {3: -1}, "grammar": "g", "logprobs": 0}
    context = request_from(submit([1, 2, 3], 1, generated_tokens=1, logits_params=wire)).context
    assert context.logits_params == LogitsParams(
        min_p=0.5, logit_bias={3: -1}, grammar=Grammar("g"), logprobs=0
    )
    assert context.prompt_length == 2
    assert request_from(submit([1], 1, logits_params={})).context.logits_params is None


@pytest.mark.parametrize(
    ("remote_s", "transfer_s"), [(3, 1), (0, 4), (-1, 4), (math.nan, 4), (9, 0), (math.inf, 0)]
)
def test_phases_add_up_whatever_the_prefill_worker_claims(remote_s, transfer_s):
    times = Timeline(arrived=1, admitted=3, received=7, prefilled=8, remote_s=remote_s)
    assert (times.queue_s, times.transfer_s, times.prefill_s) == (2, transfer_s, 5 - transfer_s)


async def test_a_wait_for_prefill_or_for_blocks_ends_at_its_deadline():
    async with Rig(8, max_transfers=1) as rig:
        patient = rig.submit(9, prefill=PREFILL, queue_limit_s=60)
        await settle()
        hasty = rig.submit(9, prefill=PREFILL, queue_limit_s=0.01)
        while hasty.outcome is None:
            await asyncio.sleep(0.01)
        assert (hasty.outcome.code, patient.state) == (Code.OVERLOADED, State.REQUESTED)
        assert not rig.engine.owes_progress
