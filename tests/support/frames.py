"""A worker's frame, read without regard to which outputs it has in short."""

from disagg_api.v1 import worker_pb2 as pb


def outputs_of(frame):
    short = zip(frame.next_ids, frame.next_token_ids, strict=True)
    return [*(pb.Output(id=id_, token_ids=[token]) for id_, token in short), *frame.outputs]
