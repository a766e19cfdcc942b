"""With a long `peerTimeout`, a worker that pauses is waited for."""

import asyncio
import os
import signal

import pytest

from disagg_worker.kv_transfer.context import SILENCE_LIMIT_S
from tests.support.deployment import deploy
from tests.support.traffic import all_at_once, metric
from tests.support.trouble import busy, until


@pytest.mark.long
async def test_a_prefill_worker_that_pauses_in_mid_hand_off_keeps_its_requests(
    model, plain, faults, long_requests
):
    expected = await all_at_once(plain, long_requests)
    with deploy(model, settings={"peerTimeout": "2m"}, env=faults.env) as fleet:
        (prefill,) = fleet.workers("prefill")
        with faults.order("hold", 0, pid=prefill["pid"]):
            answers = asyncio.create_task(all_at_once(fleet, long_requests))
            await until(fleet, lambda: busy(fleet, "prefill"))
            os.kill(prefill["pid"], signal.SIGSTOP)
            try:
                await asyncio.sleep(SILENCE_LIMIT_S + 1)
                assert fleet.status()["state"] == "ready"
            finally:
                os.kill(prefill["pid"], signal.SIGCONT)

        assert await answers == expected
        assert metric(fleet.url, "disagg_local_prefill_fallbacks_total") == 0
        await until(fleet, lambda: fleet.workers("decode")[0]["handoffs"] == len(long_requests))
        assert "hand-off from" not in fleet.log
