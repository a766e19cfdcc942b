"""What happens to messages on their way, and which rare paths they give away."""

from disagg_api.errors import Code
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.kv_layout import NO_BLOCK
from tests.simulation.events import Fault, Path

# No router mints an id this high.
UNKNOWN_ID = 1 << 60

_PATH_OF_ERROR = {
    Code.HANDOFF_FAILED.value: Path.HANDOFF_FAILED,
    Code.OVERLOADED.value: Path.WORKER_FULL,
    Code.DRAINING.value: Path.GIVEN_BACK,
}


def tamper(world, end, message):
    _observe(world, end, message)
    if end.stream.method == "prefill":
        if world.strikes(Fault.CUT_TRANSFER, end):
            end.stream.cut()
        return _on_transfer_session(world, end, message)
    is_spared = world.spared and end.stream.server.process is world.spared
    if not is_spared and world.strikes(Fault.CUT_SESSION, end):
        end.stream.cut()
    ends = [o for o in getattr(message, "outputs", ()) if o.finish or o.HasField("error")]
    if ends and not is_spared and world.strikes(Fault.LOST_END, end):
        message.outputs.remove(ends[0])
    if world.strikes(Fault.SESSION_NOISE, end):
        return [message, _noise(world, message)]
    return [message]


def _on_transfer_session(world, end, message):
    late = [] if end.held_back is None else [end.held_back]
    end.held_back = None
    if world.strikes(Fault.DROP, end):
        return late
    if world.strikes(Fault.REORDER, end):
        end.held_back = message
        return late
    if world.strikes(Fault.UNKNOWN, end):
        return [type(message)(), message, *late]
    if world.strikes(Fault.REPEAT, end):
        if world.chance(0.5):
            return [message, message, *late]
        end.held_back = message
    return [message, *late]


def _noise(world, frame):
    """Only what the protocol gives an outcome: tokens that came twice could not be told apart."""
    unknown = UNKNOWN_ID + world.random.randrange(2)
    if isinstance(frame, pb.WorkerFrame):
        last = [output for output in frame.outputs if output.finish or output.HasField("error")]
        stray = pb.Output(id=unknown, token_ids=[1], finish=world.random.randrange(3))
        return pb.WorkerFrame(load=frame.load, outputs=[*last, stray])
    tokens = [1] * world.random.randrange(3)
    stray = pb.Submit(id=unknown, token_ids=tokens, max_new_tokens=2, sampling={"top_p": 1})
    cancels = [*frame.cancels, UNKNOWN_ID]
    return pb.RouterFrame(submits=[*frame.submits, stray], cancels=cancels)


def _observe(world, end, message):
    kind = type(message)
    if kind is pb.WorkerFrame:
        for output in message.outputs:
            if output.HasField("error") and (path := _PATH_OF_ERROR.get(output.error.code)):
                world.hit(path)
    elif kind is pb.PrefillReply and message.HasField("working"):
        world.hit(Path.HEARTBEAT)
    elif kind is pb.PrefillReply and message.HasField("full"):
        world.hit(Path.PREFILL_FULL)
    elif kind is pb.PrefillReply and message.HasField("opened"):
        ours, theirs = message.opened.layout, end.peer.first_written.open.layout
        if ours.block_tokens != theirs.block_tokens:
            world.hit(Path.UNEQUAL_BLOCKS)
        if (ours.tensor, ours.pipeline) != (theirs.tensor, theirs.pipeline):
            world.hit(Path.UNEQUAL_RANKS)
    elif kind is pb.PrefillReply and message.sending.first_layer:
        world.hit(Path.LAYERS_SENT_EARLY)
    elif kind is pb.PrefillCall:
        if message.destination.start:
            world.hit(Path.PARTIAL_HANDOFF)
        if any(NO_BLOCK in table.blocks for table in message.destination.tables):
            world.hit(Path.WINDOW_HANDOFF)
