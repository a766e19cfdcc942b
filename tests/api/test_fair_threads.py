import asyncio
from contextlib import closing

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
