"""What the simulator has found, each as a plain test that needs no seed."""

import asyncio
from types import SimpleNamespace

import pytest

from disagg_api.errors import Code
from disagg_api.streams import StreamEndedError
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.request import Peer, State
from disagg_worker.core.sequence import SeqOutput
from disagg_worker.core.topology import Topology
from disagg_worker.engine.engine import Engine
from disagg_worker.kv_transfer.agent import HostMemory, LocalAgent
from disagg_worker.kv_transfer.context import TransferContext, layout_to_wire
from disagg_worker.kv_transfer.sender import serve_session
from disagg_worker.kv_transfer.session import KVTransferSession
from disagg_worker.utils.tasks import Background
from tests.simulation.model import Architecture, Model, Weights
from tests.worker.driving import PREFILL, add, request_for, scheduler


class Caller:
    """A decode worker's stream, which says what it is told to and then hangs up."""

    def __init__(self, *calls):
        self.calls = list(calls)
        self.replies = []

    async def read(self):
        if not self.calls:
            raise StreamEndedError("no more calls")
        return self.calls.pop(0)

    async def write(self, reply):
        self.replies.append(reply)


class Sink:
    """A transport, handshake and link in one, which takes whatever is sent."""

    name = "sink"
    text = b""

    def new_handshake(self):
        return self

    async def accepted(self):
        return self

    async def send(self, messages=()):
        pass

    withdraw = close = send


async def test_a_doubled_job_ends_its_transfer_session_and_cannot_answer_the_next_request():
    async def run_step(seqs, on_layers):
        return [SeqOutput()] * len(seqs)

    engine = Engine(scheduler(4), run_step, lambda: None)
    model = Model(Weights(0, Architecture()), engine.scheduler.config, Topology())
    ports = [LocalAgent(HostMemory(pool), Sink()) for pool in model.pools]
    hello = pb.OpenTransfer(
        incarnation="life",
        fingerprint="weights",
        transport="sink",
        layout=layout_to_wire(model.layout),
        trial=b"?",
    )
    first, second = (
        pb.PrefillCall(request=pb.PrefillRequest(number=number, token_ids=[number, 2, 3]))
        for number in range(2)
    )
    where = pb.PrefillCall(destination=pb.Destination(tables=[{"blocks": [0]}]))
    caller = Caller(pb.PrefillCall(open=hello), first, where, second, where, second)
    running = asyncio.create_task(engine.run())
    await serve_session(
        TransferContext("life", "weights", model.layout, ports, "sink", engine),
        caller,
        SimpleNamespace(prefill_job=engine.submit),
    )
    running.cancel()

    kinds = [reply.WhichOneof("reply") for reply in caller.replies]
    assert kinds == ["opened", *["started", "sending", "sent"] * 2, "error"]
    assert caller.replies[-1].error.code == Code.HANDOFF_FAILED.value
    assert engine.scheduler.usage.held == 0


async def test_a_full_prefill_queue_is_backpressure_and_not_a_failed_hand_off():
    class FullOnce:
        def __init__(self):
            self.replies, self.jobs = asyncio.Queue(), 0
            self.read = self.replies.get

        async def write(self, call):
            self.jobs += 1
            self.replies.put_nowait(pb.PrefillReply(**{"started" if self.jobs > 1 else "full": {}}))

    class StartedError(Exception):
        pass

    async def reserve():
        raise StartedError

    peer, layout = FullOnce(), Architecture().layout(4, Topology())
    context = TransferContext("life", "weights", layout, None, "sink", None)
    session = KVTransferSession(context, Peer("prefill:1", "life"), 0, peer, Background(print))
    with pytest.raises(StartedError):
        await session.fetch(request_for([1, 2, 3]), reserve)
    session.listening.cancel()
    assert (peer.jobs, session.failure) == (2, None)


def test_a_hand_off_gives_way_in_the_round_that_requests_it():
    s = scheduler(4)
    own = add(s, 12, prefill=PREFILL)
    own.gives_way = own.lost_its_blocks = True
    for_another = add(s, 12, new=0)
    s.admit()
    assert (own.state, for_another.state) == (State.REQUESTED, State.RUNNING)
