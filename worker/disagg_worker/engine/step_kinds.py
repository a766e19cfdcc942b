"""Sums a worker's steps by what they held, so that the autoscaler can tell prompts from answers."""

from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.scheduler.scheduler import SchedulerOutput


def count_step(work: pb.Work, step: SchedulerOutput, took_s: float) -> None:
    """The last prompt token, which decode computes after any hand-off, counts as an answer's."""
    prompts = [
        len(seq.tokens)
        for seq in step.seqs
        if seq.sampling is None or len(seq.tokens) > 1 + seq.drafts
    ]
    work.busy_s += took_s
    work.batch += len(step.seqs)
    batch = len(step.seqs) - len(prompts)
    steps = work.answers if not prompts else work.mixed if batch else work.prompts
    steps.count += 1
    steps.busy_s += took_s
    steps.batch += batch
    steps.batch_squared += batch * batch
    steps.batch_times_s += batch * took_s
    steps.prompt_tokens += sum(prompts)
