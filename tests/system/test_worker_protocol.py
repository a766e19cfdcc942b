"""A real `disagg worker`, spoken to by a peer that gets things wrong."""

import asyncio
import contextlib

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from disagg_api import rpc
from disagg_api.streams import StreamEndedError
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.kv_transfer.transport import open_transport
from tests.support.workers import TOKEN, worker_process

BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 2


def job(token_ids, blocks, start=0):
    destination = pb.Destination(start=start, tables=[pb.BlockTable(blocks=blocks)])
    return pb.PrefillCall(request=pb.PrefillRequest(token_ids=token_ids)), pb.PrefillCall(
        destination=destination
    )


JOB, DESTINATION = job([5] * 20, [0, 1])


@pytest.fixture(scope="module")
def worker(model, tmp_path_factory):
    spec = {"model": {"name": str(model)}, "engine": {"transport": "tcp"}}
    with worker_process(tmp_path_factory.mktemp("worker"), spec) as process:
        yield process


async def first_frame_that(worker, is_wanted):
    while True:
        assert worker.poll() is None
        with (
            contextlib.closing(rpc.GrpcDialer(TOKEN).session(worker.address)) as session,
            contextlib.suppress(StreamEndedError),
        ):
            while not is_wanted(frame := await session.read()):
                pass
            return frame
        await asyncio.sleep(0.05)


@pytest.fixture
async def info(worker):
    yield (await first_frame_that(worker, lambda f: f.info.state == pb.WORKER_STATE_READY)).info
    await first_frame_that(worker, lambda f: f.load.kv_held == f.load.requests == 0)


def layout(block_tokens=16, tensor=1):
    return pb.Layout(block_tokens=block_tokens, tensor=tensor, pipeline=1)


def hello(info, **changes):
    right = {"incarnation": info.incarnation, "fingerprint": info.fingerprint, "transport": "tcp"}
    return pb.PrefillCall(
        open=pb.OpenTransfer(**right | {"layout": layout(), "trial": b"hi"} | changes)
    )


@contextlib.asynccontextmanager
async def open_transfer_session(worker, info):
    transport = await open_transport("tcp", "127.0.0.1")
    with contextlib.closing(rpc.GrpcDialer(TOKEN).prefill(worker.address)) as call:
        await call.write(hello(info))
        link = await transport.connect((await call.read()).opened.handshakes[0])
        await link.receive([memoryview(bytearray(2))])
        yield call, link
        await link.close()
    await transport.close()


async def take_job(call, link):
    """The bytes that arrive for JOB. Its two blocks are one message if they are neighbours."""
    received = b""
    while not (reply := await call.read()).HasField("sent"):
        if reply.HasField("sending"):
            blocks = reply.sending.tables[0].blocks
            merged = len(blocks) == 2 and blocks[1] == blocks[0] + 1
            sizes = [2 * BLOCK_BYTES] if merged else [BLOCK_BYTES] * len(blocks)
            buffers = [bytearray(size) for size in sizes]
            await link.receive([memoryview(buffer) for buffer in buffers])
            received += b"".join(buffers)
    return received


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"incarnation": "its last life"}, "restarted"),
        ({"fingerprint": "another model"}, "differ in weights"),
        ({"transport": "ucx"}, "one worker uses 'ucx'"),
        ({"layout": layout(block_tokens=24)}, "cannot be copied"),
        ({"layout": layout(tensor=0)}, "cannot have 0 ranks"),
    ],
)
async def test_a_stale_or_mismatched_peer_is_refused_before_any_request(
    worker, info, changes, words
):
    with contextlib.closing(rpc.GrpcDialer(TOKEN).prefill(worker.address)) as call:
        await call.write(hello(info, **changes))
        assert words in (await call.read()).error.message


async def test_incident_a_an_early_doubled_or_unknown_message_fails_only_its_own_transfer_session(
    worker, info
):
    beyond_vocabulary, _ = job([10**6], [0])
    too_few_blocks = job([5] * 40, [0])
    past_its_end = job([5], [0], start=16)
    async with open_transfer_session(worker, info) as bystander:
        with contextlib.closing(rpc.GrpcDialer(TOKEN).prefill(worker.address)) as early:
            await early.write(JOB)
            assert "must start with OpenTransfer" in (await early.read()).error.message
        for wrong in (
            *([each] for each in (hello(info), pb.PrefillCall(), DESTINATION, beyond_vocabulary)),
            too_few_blocks,
            past_its_end,
            (JOB, JOB),
        ):
            async with open_transfer_session(worker, info) as (call, _):
                for message in wrong[:-1]:
                    await call.write(message)
                    while not (await call.read()).HasField("started"):
                        pass
                await call.write(wrong[-1])
                assert (await call.read()).error.message
        async with open_transfer_session(worker, info) as (abandoned, _):
            await abandoned.write(JOB)
            await abandoned.read()
        await bystander[0].write(JOB)
        await bystander[0].write(DESTINATION)
        assert len(await take_job(*bystander)) == 2 * BLOCK_BYTES


async def test_a_peer_from_another_deployment_is_turned_away(worker, info):
    with (
        contextlib.closing(rpc.GrpcDialer("another secret").session(worker.address)) as session,
        pytest.raises(StreamEndedError, match=rpc.TOKEN_VARIABLE),
    ):
        await session.read()


async def test_probes_and_grpc_health_say_ready(worker, info):
    assert worker.probe("livez") == worker.probe("readyz") == (200, "ready: ")
    async with grpc.aio.insecure_channel(worker.address) as channel:
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING


def test_a_missing_model_ends_the_worker_with_its_reason_in_the_termination_log(tmp_path):
    with worker_process(tmp_path, {"model": {"name": str(tmp_path / "absent")}}) as process:
        assert process.wait() == 2
    assert "absent" in process.last_words


def test_a_second_worker_on_a_busy_port_says_so(worker, info, model, tmp_path):
    with worker_process(tmp_path, {"model": {"name": str(model)}}, worker.port) as process:
        assert process.wait() == 2
    assert "the port is busy" in process.last_words
