import asyncio
from contextlib import closing

import pytest

from disagg_api.errors import RequestError
from disagg_api.fair_threads import FairThreads


async def test_a_client_with_a_backlog_delays_another_by_one_job_and_cancels_cost_no_turn():
    done = []
    with closing(FairThreads(1, "test")) as threads:

        def start(client):
            return asyncio.ensure_future(threads.run(client, lambda: done.append(client)))

        jobs = [start(b"greedy") for _ in range(6)] + [start(b"gone"), start(b"modest")]
        await asyncio.sleep(0)
        for job in (jobs[2], jobs[6]):
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
        await start(b"later")
    assert done == [b"greedy", b"modest", *[b"greedy"] * 4, b"later"]


async def test_a_turn_that_does_not_come_in_time_is_refused_and_takes_no_thread():
    threads = FairThreads(1, "test")
    async with threads.turn(b"a"):
        with pytest.raises(RequestError, match="kept the router busy"):
            async with threads.turn(b"b", 0.01):
                pass
    assert await threads.run(b"b", lambda: 7) == 7
