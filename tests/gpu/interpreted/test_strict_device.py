"""The GPU path on a device that runs late and replays graphs. Planted faults show that it bites."""

import asyncio
import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from disagg_api.errors import ConfigError
from disagg_worker.core.topology import Topology
from disagg_worker.executor import gpu_startup
from disagg_worker.executor.kv_pool import view_caches
from disagg_worker.kv_transfer.agent import HostMemory
from disagg_worker.kv_transfer.staging import DeviceMemory
from disagg_worker.kv_transfer.transport import open_transport
from disagg_worker.kv_transfer.transport.interface import LinkError
from disagg_worker.loader import sizing
from disagg_worker.ops.triton.kernels import TritonKernels
from disagg_worker.utils import cuda_driver
from disagg_worker.utils.device_failures import DeviceError, device_failures
from tests.gpu.harness import (
    GREEDY,
    SEEDED,
    continuation,
    handed_off,
    prompt,
    run,
    runner_for,
    scheduled,
)
from tests.gpu.strict_device import (
    HostSynchronizationError,
    LateStream,
    StrictDevice,
)
from tests.gpu.symmetric_memory import SymmetricMemory, with_one_shot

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
    done, seq = runner.stream.done, scheduled(PROMPT, 0, TABLES, SEEDED, [9])
    steps = [
        runner.execute([each]) for each in (seq, replace(seq, tokens=[0], start=5, carried=True))
    ]
    assert runner.stream.done == done, "launching waited for the device"
    return [token for step in steps for token in step.outputs()[0].tokens]


def test_a_step_is_launched_before_the_last_has_run_and_gets_its_token(graphed, reference):
    replays = graphed.stream.replays
    assert two_overlapped_steps(graphed) == continuation(reference, PROMPT, 2, SEEDED, [9])
    assert graphed.stream.replays > replays


def read_late(runner, tokens):
    steps = [runner.execute([scheduled([token], 0, TABLES)]) for token in tokens]
    return [step.outputs()[0].tokens for step in steps]


def test_steps_that_are_read_late_keep_their_own_inputs_and_tokens(graphed, reference, monkeypatch):
    expected = [continuation(reference, [token], 1) for token in (5, 6, 7)]
    assert read_late(graphed, (5, 6, 7)) == expected
    monkeypatch.setattr(graphed.device, "pinned", functools.cache(graphed.device.pinned))
    assert read_late(graphed, (5, 6, 7)) != expected, "a reused buffer would go unnoticed"


def test_a_step_uploads_only_the_blocks_and_parameters_that_have_changed(graphed, monkeypatch):
    sizes, real = [], graphed.device.pinned
    monkeypatch.setattr(graphed.device, "pinned", lambda size: sizes.append(size) or real(size))
    seq = scheduled([5], 0, [range(40), [2]], SEEDED)
    for each in (seq, seq, replace(seq, tables=[range(41), [2]])):
        graphed.execute([each]).wait()
    new, unchanged, grown = sizes[::2]
    assert new > unchanged + 40 * 4
    assert 0 < grown - unchanged <= 32


def test_a_missing_wait_for_the_result_would_be_noticed(graphed, reference, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LateStream, "record", lambda self: lambda: None)
        tokens = run(graphed, [scheduled(prompt(2), 0, TABLES)])
    graphed.device.settle()
    assert tokens != continuation(reference, prompt(2), 1)


def decode_traces(runner):
    """What two unlike decode steps of one graph size launch, after their uploads. None is run."""
    short = [scheduled([5], 0, TABLES, slot=slot) for slot in range(3)]
    long = [
        scheduled([0], 200 + slot, [range(15)] * 2, SEEDED, slot=slot, carried=True)
        for slot in range(4)
    ]
    stream, traces, real_send = runner.stream, [], runner._send
    for seqs in (short, long):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner.graphs, "_graphs", {})
            patch.setattr(stream, "_enqueue", lambda work: None)
            patch.setattr(runner, "_send", lambda upload: (real_send(upload), stream.trace.clear()))
            runner.execute(seqs)
        traces.append(list(stream.trace))
    runner._slots.forget()
    runner.sampler.forget()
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
    monkeypatch.setattr(graphed.graphs, "_sizes", ())
    short, long = decode_traces(graphed)
    assert short != long


def test_a_layer_group_is_in_the_pool_once_its_event_has_passed(eager):
    eager.pool_bytes.fill_(0)
    caches = view_caches(eager.pool_bytes, eager.sizing.layout.ranks[0], eager.sizing.block_counts)
    events = []
    result = eager.execute(
        [scheduled(PROMPT, 0, TABLES, None)], lambda *event: events.append(event)
    )
    ((layers, wait),) = events
    assert not eager.pool_bytes.any()
    wait()
    assert (layers, [bool(cache.data.any()) for cache in caches.values()]) == (1, [True, False])
    assert not result.outputs()[0].tokens


def test_a_step_out_of_memory_has_stopped_writing_when_it_fails(eager, reference, monkeypatch):
    for _ in range(2):
        with monkeypatch.context() as patch:
            before_each_norm(patch, failing(torch.OutOfMemoryError("CUDA out of memory."), 1))
            with pytest.raises(MemoryError):
                eager.execute([scheduled([5], 0, TABLES, GREEDY)])
        assert not eager.stream.waiting
    assert run(eager, [scheduled(PROMPT, 0, TABLES, GREEDY)]) == continuation(reference, PROMPT, 1)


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
        eager.execute([scheduled([5], 0, TABLES, GREEDY)])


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


@pytest.mark.parametrize(
    ("cause", "raised"),
    [
        ("Error while creating shared memory segment /dev/shm/nccl-x", DeviceError),
        ("Cuda failure 2 'out of memory'", MemoryError),
    ],
)
def test_an_nccl_error_keeps_the_cause_on_its_last_line(cause, raised):
    message = (
        "NCCL error in: NCCLUtils.cpp:94, unhandled system error, NCCL version 2.29.7\n"
        f"ncclSystemError: System call failed.\nLast error:\n{cause}\n"
        "Exception raised from create at NCCLUtils.cpp:94\nframe #0"
    )
    with pytest.raises(raised, match=cause) as failure, device_failures():
        raise torch.distributed.DistBackendError(message)
    assert "frame" not in str(failure.value)


# ---- Collectives ----


def test_a_graph_holds_the_one_shot_all_reduce_and_sums_new_values_at_each_replay():
    def replay_twice(shard, peers):
        stream, x, out = StrictDevice().stream(), torch.empty(2, 8), torch.empty(2, 8)
        replay, sums = stream.graph_pool()(lambda: peers.collectives.all_reduce(x, out)), []
        assert [name for name, _ in stream.trace] == [
            "symm_mem.one_shot_all_reduce_copy_out.default"
        ]
        for value in (1, 10):
            with stream.current():
                x.fill_(value + shard.rank)
                replay()
            stream.record()()
            sums += out.unique().tolist()
        return sums

    assert with_one_shot(SymmetricMemory(), Topology(tensor=2), replay_twice) == [[3, 21]] * 2


# ---- Sizing ----


@pytest.fixture
def small_card(monkeypatch):
    """It has 3 MiB to spare, and its allocator peaks at 1 MiB."""
    device = StrictDevice()
    device.peak = 1 << 20
    total = sizing.CUDA_CONTEXT_BYTES + sizing.STAGING_BYTES + (3 << 20)
    monkeypatch.setattr(cuda_driver, "total_memory_bytes", lambda: total)
    monkeypatch.setattr(cuda_driver, "used_memory_bytes", lambda: 0)
    monkeypatch.setattr(gpu_startup, "open_device", lambda name: device)
    return {"device": "cuda", "kv_max_tokens": None, "max_batch_tokens": 5, "graph_sizes": (1,)}


def test_the_pool_takes_its_fraction_of_what_the_measured_peak_leaves(model, reference, small_card):
    runner = runner_for(model, kv_memory_fraction=0.5, **small_card)
    assert runner.pool_bytes.nbytes == pytest.approx(1 << 20, rel=0.02)
    # The graphs are over the real pool, and not the one that was measured with.
    assert two_overlapped_steps(runner) == continuation(reference, PROMPT, 2, SEEDED, [9])


def test_the_pool_leaves_out_what_nccl_holds_beside_the_allocator(model, small_card, monkeypatch):
    beside = sizing.CUDA_CONTEXT_BYTES - sizing.LATER_OVERHEAD_BYTES + (1 << 20)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 7 << 20)
    monkeypatch.setattr(cuda_driver, "used_memory_bytes", lambda: beside + (7 << 20))
    runner = runner_for(model, kv_memory_fraction=0.5, **small_card)
    assert runner.pool_bytes.nbytes == pytest.approx(1 << 19, rel=0.04)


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
    return DeviceMemory(StrictDevice(), pool, direct=kind == "direct")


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
