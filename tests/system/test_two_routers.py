"""Routers number their requests alike, and share workers all the same."""

import asyncio
import re
import subprocess
from types import SimpleNamespace

import psutil

from tests.support.deployment import deploy
from tests.support.traffic import all_at_once, wait_until_no_block_is_held


async def test_ids_do_not_collide_across_routers_or_when_clients_send_the_same_one(
    model, workload, expected
):
    requests = [r | {"extra_headers": {"X-Request-Id": "the same"}} for r in workload[:64]]
    with deploy(model) as first:
        router = psutil.Process(first.router_pid())
        command = [*router.cmdline(), "--host=127.0.0.2"]
        with subprocess.Popen(
            command, env=router.environ(), stderr=subprocess.PIPE, text=True
        ) as p:
            try:
                log = ""
                while "the deployment is ready" not in log:
                    log += next(p.stderr)
                second = SimpleNamespace(url=re.search(r"http://[\d.:]+", log)[0])
                answers = await asyncio.gather(
                    all_at_once(first, requests[:32]), all_at_once(second, requests[32:])
                )
            finally:
                p.kill()
        assert answers == [expected[:32], expected[32:64]]
        wait_until_no_block_is_held(first)
