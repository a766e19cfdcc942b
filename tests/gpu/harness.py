"""Runners and workers made with only what a bare GPU host has: no pydantic, UCX or install."""

import asyncio
import contextlib
import os
import random
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from types import SimpleNamespace

from disagg_api import rpc
from disagg_api.errors import Code, RequestError
from disagg_api.sizes import ceil_div
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.request import Finish, GenerationParams, Peer, Request
from disagg_worker.core.scheduler_config import SchedulerConfig
from disagg_worker.core.sequence import SamplingContext, SamplingParams, ScheduledSeq
from disagg_worker.core.topology import Shard
from disagg_worker.distributed.interface import SingleRank
from disagg_worker.executor.executor import CPUSteps, Executor, GPUSteps, NoOtherRanks
from disagg_worker.executor.startup import load
from disagg_worker.kv_transfer.agent import LocalAgent
from disagg_worker.kv_transfer.transport import open_transport
from disagg_worker.server.worker import Identity, LoadedModel, Worker


@dataclass(frozen=True)
class Drafting:
    """What a worker reads of the spec's `Speculation`."""

    method: str = "none"
    most_drafts: int = 0
    model: str | None = None
    revision = None
    acceptance: str = "exact"
    relaxed = SimpleNamespace(begin_thinking_token=None, end_thinking_token=None)
    draft_tokens = property(lambda self: self.most_drafts)
    has_caches = property(lambda self: self.method != "none")
    looks_ahead = property(lambda self: self.method in ("mtp", "eagle3"))


DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
GREEDY = SamplingParams()
SEEDED = SamplingParams(temperature=0.9, top_k=40, top_p=0.9, seed=7)
SETTINGS = RuntimeSettings(
    model="",
    revision=None,
    dtype="float32",
    device=DEVICE,
    kernels="triton",
    threads=1,
    max_seq_len=None,
    max_batch_size=4,
    max_batch_tokens=32,
    block_tokens=16,
    kv_dtype="auto",
    kv_memory_fraction=0.85,
    kv_max_tokens=1024,
    graph_sizes=(2, 4),
    speculation=Drafting(),
    shard=Shard(),
    neighbours=1,
)


def runner_for(model, peers=None, **changes):
    settings = replace(SETTINGS, model=str(model), **changes)
    runner = load(settings, lambda line: None, peers or SingleRank())
    runner.settings = settings
    return runner


def reference_for(model, **changes):
    return runner_for(model, device="cpu", kernels="reference", **changes)


def steps_of(runner):
    kind = GPUSteps if runner.settings.kernels == "triton" else CPUSteps
    return kind(runner, runner.settings, NoOtherRanks())


def finished(started):
    return (started.result() if isinstance(started, Future) else started).outputs


def scheduled(tokens, start, tables, sampling=GREEDY, banned=(), **more):
    more.setdefault("context", SamplingContext(list(tokens), len(tokens), banned, 1 << 20))
    return ScheduledSeq(tokens, start, tables, sampling, **more)


def run(runner, seqs):
    """Gives each sequence's tokens, end to end."""
    seqs = [replace(seq, slot=slot) for slot, seq in enumerate(seqs)]
    return [token for output in finished(steps_of(runner).start(seqs)) for token in output.tokens]


def tables(runner, blocks):
    return [blocks] * len(runner.sizing.layout.groups)


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(3, 259), k=length)


def continuation(runner, tokens, count, sampling=GREEDY, banned=()):
    """What a host runner generates, with no cache, batch or overlap."""
    tokens = list(tokens)
    table = range(ceil_div(len(tokens) + count, runner.sizing.layout.block_tokens))
    for _ in range(count):
        tokens += run(runner, [scheduled(tokens, 0, tables(runner, table), sampling, banned)])
    return tokens[-count:]


def scheduler_config_for(runner, settings=SETTINGS, **changes):
    return SchedulerConfig(
        block_counts=tuple(runner.sizing.block_counts),
        attention_windows=runner.sizing.layout.groups,
        max_outputs=runner.sizing.max_outputs,
        block_tokens=runner.sizing.layout.block_tokens,
        vocab_size=runner.sizing.architecture.vocab_size,
        max_seq_len=runner.sizing.max_seq_len,
        max_batch_size=settings.max_batch_size,
        max_batch_tokens=settings.max_batch_tokens,
        **changes,
    )


@contextlib.asynccontextmanager
async def serving(role, runner, *, overlap, transport="tcp"):
    """A real worker, with its gRPC server, on this event loop."""
    # It brings in Triton, whose mode the runner has set by now.
    from disagg_worker.kv_transfer.staging import DeviceMemory

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    crashes = []
    identity = Identity(role, role, f"127.0.0.1:{port}", "", 0)
    worker = Worker(identity, rpc.GrpcDialer("secret"), crashes.append)
    server = rpc.create_server(worker, "secret", "127.0.0.1", port)
    await server.start()
    links = await open_transport(transport, "127.0.0.1", DEVICE)
    memory = DeviceMemory(runner.device, runner.pool_bytes, direct=transport != "tcp")
    model = LoadedModel(
        run_step=Executor(runner, runner.settings, ThreadPoolExecutor(1)).run_step,
        config=scheduler_config_for(runner, overlap=overlap),
        layout=runner.sizing.layout,
        agents=[LocalAgent(memory, links)],
        transport=transport,
        fingerprint=runner.model.identity.fingerprint,
        device=DEVICE,
        kernels=runner.model.ops.backend.name,
    )
    try:
        await worker.start(model)
        yield worker
        # A step that is still in flight would write to the pool during the next test.
        while worker.context.engine.in_step:
            await asyncio.sleep(0.01)
    finally:
        # Its tasks end with the event loop, as a real worker's do with its process.
        worker.fail(RequestError(Code.UNAVAILABLE, "the test is over"))
        await server.stop(None)
        await links.close()
        assert not crashes


async def generate(submit, tokens, count, **wanted):
    """`submit` is a worker's `generate`, or an engine's `submit`."""
    request = Request(list(tokens), GenerationParams(len(tokens) + count, **wanted))
    ended = asyncio.Event()
    submit(request, lambda _: request.outcome and ended.set())
    await asyncio.wait_for(ended.wait(), 240)
    assert request.outcome is Finish.LENGTH
    return request.tokens[len(tokens) :]


def handed_off(prefill_runner, decode_runner, jobs, *, overlap, transport="tcp"):
    """Runs (prompt, count, sampling) jobs at once, each through a hand-off."""

    async def both():
        async with (
            serving("prefill", prefill_runner, overlap=overlap, transport=transport) as prefill,
            serving("decode", decode_runner, overlap=overlap, transport=transport) as decode,
        ):
            peer = Peer(prefill.identity.address, prefill.identity.incarnation)
            answers = await asyncio.gather(
                *(
                    generate(decode.generate, tokens, count, sampling=sampling, prefill=peer)
                    for tokens, count, sampling in jobs
                )
            )
            assert decode.context.totals.handoffs == len(jobs)
            return answers

    return asyncio.run(both())
