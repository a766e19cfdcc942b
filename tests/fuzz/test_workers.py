"""Changed gRPC frames, to real workers that must go on giving a bystander its tokens."""

import asyncio
import contextlib
import itertools
from collections import Counter

import grpc
import pytest

from disagg_api import rpc
from disagg_api.streams import StreamEndedError
from disagg_api.v1 import worker_pb2 as pb
from tests.fuzz.mutations import cases, mutate_message
from tests.support.frames import outputs_of
from tests.support.routers import listening
from tests.support.workers import TOKEN

PROMPT = list(range(40, 190))
HANG_S = 120
# A lost message is noticed only after a silence, and these overlap.
AT_ONCE = 50
# A truncated field, and a nested message that is one.
NOT_PROTOBUF = [b"\xff", b"\x0a\x05\x00", b"\x0a\x01\xff"]
LAST_ID = 424242

_salts = itertools.count()


def session(worker):
    return contextlib.closing(rpc.GrpcDialer(TOKEN).session(worker.address))


def submit(prefill, **fields):
    """Its salt is new, so that no cache spares it the hand-off."""
    usual = {"id": LAST_ID, "token_ids": PROMPT, "max_new_tokens": 6, "prefill": prefill}
    usual |= {"sampling": pb.Sampling(top_p=1), "cache_salt": b"%d" % next(_salts)}
    return pb.Submit(**usual | fields)


async def answer(call, request):
    """Its tokens, or its error."""
    await call.write(pb.RouterFrame(submits=[request]))
    tokens = []
    async with asyncio.timeout(HANG_S):
        while True:
            for output in outputs_of(await call.read()):
                assert output.error.code != "internal_error", output.error.message
                if output.id == request.id:
                    tokens += output.token_ids
                    if output.finish or output.HasField("error"):
                        return output.error.message or tokens


@pytest.fixture
async def prefill(workers):
    with session(workers.prefill) as call:
        incarnation = (await call.read()).info.incarnation
    return pb.Peer(address=workers.prefill.address, incarnation=incarnation)


@contextlib.asynccontextmanager
async def bystander(workers, prefill):
    """Asks again and again meanwhile, and gives what it expects. Afterwards no block is held."""
    over = False

    async def keep_asking(call):
        while not over:
            assert await answer(call, submit(prefill)) == expected
        assert await answer(call, submit(prefill)) == expected

    with session(workers.decode) as call:
        expected = await answer(call, submit(None))
        assert len(expected) == 6
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(keep_asking(call))
            yield expected
            over = True
    for worker in (workers.prefill, workers.decode):
        with session(worker) as call:
            async with asyncio.timeout(HANG_S):
                while (load := (await call.read()).load).kv_held or load.requests:
                    pass
        assert load.kv_free + load.kv_cached == load.kv_total


async def test_router_frames(workers, prefill):
    logits_params = pb.LogitsParams(
        min_p=0.1, logit_bias={70: 1}, logprobs=2, repetition_penalty=1.1
    )
    sampling = pb.Sampling(temperature=1, top_p=0.9, top_k=5)
    async with bystander(workers, prefill) as expected:
        for rng in cases(25):
            with session(rng.choice([workers.decode] * 9 + [workers.prefill])) as call:
                for number in range(8):
                    request = submit(rng.choice([prefill, None]), id=number, sampling=sampling)
                    del request.token_ids[rng.choice([1, 17, 40]) :]
                    if rng.random() < 0.5:
                        request.logits_params.CopyFrom(logits_params)
                    frame = pb.RouterFrame(submits=[request], prefill_peers={"peers": [prefill]})
                    for _ in range(rng.randint(1, 3)):
                        mutate_message(rng, frame)
                    await call.write(frame)
                # Those have had their steps by the time that this one ends.
                last = await answer(call, submit(None))
                assert last in (expected, "this is not a decode worker")


class Meddler:
    """Poses as a prefill worker by relaying to a real one, and changes one Prefill message."""

    def __init__(self, address, kind, generators):
        self._address, self._kind, self._generators = address, kind, iter(generators)

    async def session(self, stream):
        raise AssertionError("a decode worker opens no session")

    async def prefill(self, stream):
        with contextlib.closing(rpc.GrpcDialer(TOKEN).prefill(self._address)) as call:
            rng = next(self._generators)
            up = asyncio.create_task(self._relay(stream, call, rng))
            try:
                await self._relay(call, stream, rng)
            finally:
                up.cancel()

    async def _relay(self, source, sink, rng):
        victim = rng.randrange(2 if self._kind is pb.PrefillCall else 4)
        with contextlib.suppress(StreamEndedError):
            for number in itertools.count():
                message = await source.read()
                if number == victim and isinstance(message, self._kind):
                    if rng.random() < 0.1:
                        await sink.write(message)
                    else:
                        mutate_message(rng, message)
                await sink.write(message)


@pytest.mark.parametrize("kind", [pb.PrefillCall, pb.PrefillReply], ids=lambda kind: kind.__name__)
async def test_transfer_session_messages(workers, prefill, kind):
    generators, outcomes = cases(50), Counter()

    async def client(peer, expected):
        with session(workers.decode) as call:
            for _ in range(len(generators) // AT_ONCE):
                outcome = await answer(call, submit(peer))
                outcomes[type(outcome)] += 1
                # A changed job may be a valid one for another prompt. A reply has no such excuse.
                assert isinstance(outcome, str) or outcome == expected or kind is pb.PrefillCall

    meddler = Meddler(prefill.address, kind, generators)
    async with listening(meddler) as fake, bystander(workers, prefill) as expected:
        peer = pb.Peer(address=fake.address, incarnation=prefill.incarnation)
        await asyncio.gather(*(client(peer, expected) for _ in range(AT_ONCE)))
    assert outcomes[str]
    assert outcomes[list]


async def test_bytes_that_are_no_message_end_only_their_own_stream(workers, prefill):
    methods = [
        f"/{rpc.SERVICE}/Session",
        f"/{rpc.SERVICE}/Prefill",
        f"/{rpc.LEADER_SERVICE}/Follow",
    ]
    async with bystander(workers, prefill):
        for worker, method, data in itertools.product(workers.endpoints, methods, NOT_PROTOBUF):
            options = [("grpc.enable_http_proxy", 0)]
            async with grpc.aio.insecure_channel(worker.address, options) as channel:
                metadata = [("authorization", f"Bearer {TOKEN}")]
                call = channel.stream_stream(method)(metadata=metadata, timeout=HANG_S)
                await call.write(data)
                while await call.read() is not grpc.aio.EOF:
                    pass
