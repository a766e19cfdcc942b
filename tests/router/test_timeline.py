"""Whatever befalls a generation, and whatever a worker claims, its phases add up."""

import math

from hypothesis import given
from hypothesis import strategies as st

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.timeline import Phase, Timeline, microseconds
from tests.support.properties import seeded

CLAIMS = st.none() | st.floats(0, 10) | st.sampled_from([-1.0, math.nan, math.inf, 1e300])
STATS = st.builds(pb.Stats, queue_s=CLAIMS, prefill_s=CLAIMS, transfer_s=CLAIMS)
EVENTS = st.sampled_from(["placed", "full", "lost"]) | STATS


def lengths(timeline, now):
    return {phase: span.length_us / 1e6 for phase, span in timeline.until(now).items()}


def queued_at(now):
    timeline = Timeline(0)
    timeline.enter(Phase.QUEUE, now)
    return timeline


@seeded(300)
@given(st.lists(st.tuples(st.floats(0, 5), EVENTS), max_size=12))
def test_phases_add_up_and_none_is_negative(events):
    timeline, now, last_token_at = queued_at(0), 0, 0
    for wait_s, event in events:
        now += wait_s
        if isinstance(event, pb.Stats):
            timeline.got_first_token(event, now)
            last_token_at = now
        elif event == "placed":
            timeline.placed(now)
        else:
            timeline.requeued(last_token_at, for_lack_of_room=event == "full")
        parts = [span.length_us for span in timeline.until(now).values()]
        assert min(parts) >= 0
        assert sum(parts) == microseconds(now)


def test_a_worker_s_figures_divide_the_wait_for_the_first_token():
    timeline = queued_at(1)
    timeline.placed(3)
    timeline.got_first_token(pb.Stats(queue_s=1, prefill_s=4, transfer_s=0.5), 9)
    assert lengths(timeline, 20) == {
        "receive": 1,
        "queue": 3,
        "prefill": 4,
        "transfer": 0.5,
        "network": 0.5,
        "decode": 11,
    }


def test_a_migration_runs_from_the_last_token_to_the_next_and_nothing_was_transferred():
    timeline = queued_at(0)
    timeline.placed(0)
    timeline.requeued(0, for_lack_of_room=False)
    timeline.placed(2)
    timeline.got_first_token(pb.Stats(prefill_s=1), 3)
    timeline.requeued(4, for_lack_of_room=False)
    timeline.placed(8)
    timeline.got_first_token(pb.Stats(prefill_s=1, transfer_s=1), 10)
    spent = {phase: length for phase, length in lengths(timeline, 12).items() if length}
    assert spent == {"retry": 2, "prefill": 1, "decode": 3, "migration": 6}
    assert Phase.TRANSFER not in timeline.spans
