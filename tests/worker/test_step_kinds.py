"""What a worker tells the autoscaler of its steps."""

from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.engine.step_kinds import count_step
from disagg_worker.scheduler.scheduler import SchedulerOutput


def test_steps_are_summed_by_what_they_held():
    def seq(tokens, **fields):
        return ScheduledSeq([7] * tokens, 0, [], **fields)

    samples = SamplingParams()
    plain, drafted = seq(1, sampling=samples), seq(4, sampling=samples, drafts=3)
    chunk, last_chunk, work = seq(1), seq(30, sampling=samples), pb.Work()
    for took_s, seqs in enumerate(([plain, drafted], [chunk, last_chunk], [plain, last_chunk]), 1):
        count_step(work, SchedulerOutput([], seqs, 0), took_s)
    assert work == pb.Work(
        busy_s=6,
        batch=6,
        answers=pb.Steps(count=1, busy_s=1, batch=2, batch_squared=4, batch_times_s=2),
        prompts=pb.Steps(count=1, busy_s=2, prompt_tokens=31),
        mixed=pb.Steps(
            count=1, busy_s=3, batch=1, batch_squared=1, batch_times_s=3, prompt_tokens=30
        ),
    )
