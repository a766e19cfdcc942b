"""The GPU path on a device that runs late and replays graphs. Planted faults show that it bites."""

import asyncio
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from disagg_api.errors import ConfigError
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.executor import gpu_startup
from disagg_worker.executor.failures import DeviceError, device_failures
from disagg_worker.executor.interface import ForwardMode
from disagg_worker.executor.kv_pool import view_caches
from disagg_worker.kv_transfer.agent import HostMemory
from disagg_worker.kv_transfer.staging import DeviceMemory
from disagg_worker.kv_transfer.transport import open_transport
from disagg_worker.kv_transfer.transport.interface import LinkError
from disagg_worker.loader import sizing
from disagg_worker.ops.triton import TritonKernels
from disagg_worker.utils import cuda_driver
from tests.gpu.harness import GREEDY, SEEDED, continuation, handed_off, prompt, run, runner_for
from tests.gpu.strict_device import (
    HostSynchronizationError,
    LateStream,
    StrictDevice,
)

PROMPT = prompt(5)
# The model has a group that keeps everything, and one with a window.
TABLES = [[3], [2]]
SPANS = np.array([[4096, 2048], [16, 32]])


@pytest.fixture(scope="module")
def graphed(model):
    return runner_for(model)


@pytest.fixture(scope="module")
def eager(model):
    return runner_for(model, graph_sizes=())


def before_each_norm(monkeypatch, fault):
    real = TritonKernels.rms_norm
    monkeypatch.setattr(TritonKernels, "rms_norm", lambda self, x, n: real(self, fault(x), n))


def failing(error, after=0):
    calls = itertools.count()

    def fault(x=None):
        if next(calls) >= after:
            raise error
        return x

    return fault


# ---- Steps ----


def two_overlapped_steps(runner):
    runner.pool_bytes.fill_(255)
    stream = runner.model.stream
    done = stream.done
    first = runner.launch(ForwardMode.TARGET, [ScheduledSeq(PROMPT, 0, TABLES, SEEDED, [9])])
    second = runner.launch(
        ForwardMode.TARGET, [ScheduledSeq([0], len(PROMPT), TABLES, SEEDED, [9], carried_from=0)]
    )
    assert stream.done == done, "launching waited for the device"
    return first.tokens() + second.tokens()


def test_a_step_is_launched_before_the_last_has_run_and_gets_its_token(graphed, reference):
    replays = graphed.model.stream.replays
    assert two_overlapped_steps(graphed) == continuation(reference, PROMPT, 2, SEEDED, [9])
    assert graphed.model.stream.replays == replays + 1


def two_unrelated_steps(runner):
    results = [
        runner.launch(ForwardMode.TARGET, [ScheduledSeq([token], 0, TABLES, GREEDY)])
        for token in (5, 6)
    ]
    return [result.tokens() for result in results]


def test_a_pinned_buffer_that_is_reused_too_soon_would_be_noticed(graphed, reference, monkeypatch):
    expected = [continuation(reference, [token], 1) for token in (5, 6)]
    assert two_unrelated_steps(graphed) == expected
    monkeypatch.setattr(graphed, "_next_slot", lambda: graphed._slots[0])
    assert two_unrelated_steps(graphed) != expected


def test_passes_that_are_read_late_or_never_keep_their_own_tokens(graphed, reference):
    tokens = (5, 6, 7)
    passes = [
        graphed.launch(ForwardMode.TARGET, [ScheduledSeq([t], 0, TABLES, GREEDY)]) for t in tokens
    ]
    assert [each.tokens() for each in passes] == [continuation(reference, [t], 1) for t in tokens]


def test_logits_are_waited_for_and_have_no_bans(graphed, reference):
    seqs = [ScheduledSeq(PROMPT, 0, TABLES, GREEDY, banned_tokens=[4], scored=True)]
    launched = graphed.launch(ForwardMode.TARGET, seqs)
    expected = reference.launch(ForwardMode.TARGET, seqs).logits()
    assert launched.logits() == pytest.approx(expected, abs=1e-4)
    assert launched.logits(slice(2, 3)) == pytest.approx(expected[2:3], abs=1e-4)
    run(graphed, [ScheduledSeq([5], 0, TABLES, GREEDY)])
    with pytest.raises(AssertionError, match="overwritten"):
        launched.logits()


def test_a_missing_wait_for_the_result_would_be_noticed(graphed, reference, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LateStream, "record", lambda self: lambda: None)
        tokens = run(graphed, [ScheduledSeq(prompt(2), 0, TABLES, GREEDY)])
    graphed.model.device.settle()
    assert tokens != continuation(reference, prompt(2), 1)


def decode_traces(runner):
    """What two unlike decode steps of one graph size launch, after their uploads. None is run."""
    short = [ScheduledSeq([5], 0, TABLES, GREEDY)] * 3
    long = [
        ScheduledSeq([0], 700 + i, [range(45)] * 2, SEEDED, [1, 2], carried_from=i)
        for i in range(4)
    ]
    stream, traces = runner.model.stream, []
    for seqs in (short, long):
        stream.trace.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner, "_graphs", {})
            patch.setattr(stream, "_enqueue", lambda work: None)
            run(runner, seqs)
        traces.append(stream.trace[1:])
    return traces


def test_a_decode_step_makes_no_host_synchronization_and_its_launches_are_static(graphed):
    short, long = decode_traces(graphed)
    assert len(short) > 20
    assert short == long


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.nonzero, lambda x: bool(x[0, 0])])
def test_a_host_synchronization_would_be_noticed(graphed, monkeypatch, read):
    before_each_norm(monkeypatch, read)
    with pytest.raises(HostSynchronizationError):
        decode_traces(graphed)


def test_a_shape_that_follows_the_lengths_would_be_noticed(graphed, monkeypatch):
    real = graphed._launch

    def launch(program, capacity, seqs, on_layers):
        entries = sum(2 * len(seq.tables[0]) + 2 for seq in seqs)
        return real(program, replace(capacity, list_entries=entries), seqs, on_layers)

    monkeypatch.setattr(graphed, "_launch", launch)
    short, long = decode_traces(graphed)
    assert short != long


def test_a_layer_group_is_in_the_pool_once_its_event_has_passed(eager):
    eager.pool_bytes.fill_(0)
    caches = view_caches(eager.pool_bytes, eager.layout.ranks[0], eager.block_counts)
    events = []
    result = eager.launch(
        ForwardMode.TARGET, [ScheduledSeq(PROMPT, 0, TABLES)], lambda *event: events.append(event)
    )
    ((layers, wait),) = events
    assert not eager.pool_bytes.any()
    wait()
    assert (layers, [bool(cache.data.any()) for cache in caches.values()]) == (1, [True, False])
    assert result.tokens() == []


def test_a_step_out_of_memory_has_stopped_writing_when_it_fails(eager, reference, monkeypatch):
    for _ in range(3):  # More often than there are slots.
        with monkeypatch.context() as patch:
            before_each_norm(patch, failing(torch.OutOfMemoryError("CUDA out of memory."), 1))
            with pytest.raises(MemoryError):
                eager.launch(ForwardMode.TARGET, [ScheduledSeq([5], 0, TABLES, GREEDY)])
        assert not eager.model.stream.waiting
    assert run(eager, [ScheduledSeq(PROMPT, 0, TABLES, GREEDY)]) == continuation(
        reference, PROMPT, 1
    )


@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("CUDA error: an illegal memory access was encountered\nFor debugging", DeviceError),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`", DeviceError),
        ("Triton Error [CUDA]: unspecified launch failure", DeviceError),
        ("a bug of ours", RuntimeError),
    ],
)
def test_a_cuda_error_is_told_from_a_bug(eager, monkeypatch, message, raised):
    before_each_norm(monkeypatch, failing(RuntimeError(message)))
    with pytest.raises(raised, match=message[-8:] if raised is RuntimeError else "the GPU failed"):
        eager.launch(ForwardMode.TARGET, [ScheduledSeq([5], 0, TABLES, GREEDY)])


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_a_full_card_is_not_taken_for_a_broken_one(message):
    with pytest.raises(MemoryError), device_failures():
        raise RuntimeError(message)


# ---- Sizing ----


@pytest.fixture
def small_card(monkeypatch):
    """It has 3 MiB to spare, and its allocator peaks at 1 MiB."""
    device = StrictDevice()
    device.peak = 1 << 20
    total = sizing.CUDA_CONTEXT_BYTES + sizing.STAGING_BYTES + (3 << 20)
    monkeypatch.setattr(cuda_driver, "total_memory_bytes", lambda: total)
    monkeypatch.setattr(gpu_startup, "open_device", lambda name: device)
    return {"device": "cuda", "kv_max_tokens": None, "max_batch_tokens": 5, "graph_sizes": (1,)}


def test_the_pool_takes_its_fraction_of_what_the_measured_peak_leaves(model, reference, small_card):
    runner = runner_for(model, kv_memory_fraction=0.5, **small_card)
    assert runner.pool_bytes.nbytes == pytest.approx(1 << 20, rel=0.02)
    # The graphs are over the real pool, and not the one that was measured with.
    assert two_overlapped_steps(runner) == continuation(reference, PROMPT, 2, SEEDED, [9])


def test_running_out_of_memory_at_start_up_names_the_fix(model, small_card, monkeypatch):
    monkeypatch.setattr(StrictDevice, "pinned", lambda *_: failing(torch.OutOfMemoryError("no"))())
    with pytest.raises(ConfigError, match=r"engine\.kvCache\.memoryFraction: .* lower it"):
        runner_for(model, **small_card)


# ---- Hand-offs ----


def test_a_hand_off_over_ucx_between_late_streams_gives_the_right_tokens(
    eager, graphed, jobs, expected
):
    graphed.pool_bytes.fill_(255)
    assert handed_off(eager, graphed, jobs, overlap=True, transport="ucx") == expected


def memory_over(pool, kind):
    if kind == "host":
        return HostMemory(pool.numpy().data)
    return DeviceMemory(StrictDevice(), TritonKernels(), pool, direct=kind == "direct")


def arrives_intact(transport, sender, receiver, packed):
    source = torch.randint(256, (8192,), dtype=torch.uint8, generator=torch.manual_seed(0))
    target, wanted = torch.zeros_like(source), torch.zeros_like(source)
    for offset, size in SPANS:
        wanted[offset : offset + size] = source[offset : offset + size]
    sending, receiving = memory_over(source, sender), memory_over(target, receiver)

    async def swap():
        links = await open_transport(transport, "127.0.0.1")
        handshake = links.new_handshake()
        out, back = await asyncio.gather(handshake.accepted(), links.connect(handshake.text))
        await asyncio.gather(
            sending.send(out, SPANS, packed=packed), receiving.receive(back, SPANS, packed=packed)
        )
        arrived = torch.equal(target, wanted)
        _, echo = await asyncio.gather(
            sending.send_trial(out, b"trial"), receiving.receive_trial(back, 5)
        )
        await links.close()
        return arrived and echo == b"trial"

    return asyncio.run(swap())


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("transport", "sender", "receiver"),
    [
        ("ucx", "direct", "direct"),
        ("ucx", "direct", "host"),
        ("tcp", "pinned", "pinned"),
        ("tcp", "host", "pinned"),
    ],
)
def test_spans_move_between_any_two_kinds_of_memory(transport, sender, receiver, packed):
    assert arrives_intact(transport, sender, receiver, packed)


@pytest.mark.parametrize(("sender", "receiver"), [("pinned", "host"), ("host", "pinned")])
def test_a_missing_wait_for_a_copy_would_be_noticed(monkeypatch, sender, receiver):
    monkeypatch.setattr(LateStream, "record", lambda self: lambda: None)
    assert not arrives_intact("tcp", sender, receiver, packed=True)


class StuckLink:
    """Takes buffers, and fills them only after the call has been given up."""

    def __init__(self):
        self.called = asyncio.Event()

    async def receive(self, messages):
        self.messages = messages
        self.called.set()
        await asyncio.Event().wait()


async def test_a_late_write_after_a_cancelled_receive_reaches_no_block():
    pool, link = torch.zeros(8192, dtype=torch.uint8), StuckLink()
    receiving = asyncio.create_task(memory_over(pool, "pinned").receive(link, SPANS, packed=False))
    await link.called.wait()
    receiving.cancel()
    await asyncio.wait([receiving])
    for message in link.messages:
        message[:] = b"x" * len(message)
    assert not pool.any()


async def test_no_memory_for_a_transfer_fails_the_link_and_not_the_worker(monkeypatch):
    monkeypatch.setattr(StrictDevice, "pinned", lambda *_: failing(torch.OutOfMemoryError("no"))())
    memory = memory_over(torch.zeros(8192, dtype=torch.uint8), "pinned")
    with pytest.raises(LinkError, match="memoryFraction"):
        await memory.receive(StuckLink(), SPANS, packed=True)
