"""Routers number their requests alike, and share workers all the same."""

import asyncio
import os
import subprocess
from types import SimpleNamespace

import psutil

from disagg_api.rpc import TOKEN_VARIABLE
from disagg_api.spec_file import Manifest, parse_spec
from tests.support.deployment import DISAGG, deploy
from tests.support.traffic import all_at_once, wait_until_no_block_is_held


async def test_ids_do_not_collide_across_routers_or_when_clients_send_the_same_one(
    model, workload, expected, tmp_path
):
    requests = [r | {"extra_headers": {"X-Request-Id": "the same"}} for r in workload[:64]]
    spec_file = tmp_path / "spec.json"
    spec_file.write_text(
        Manifest("two", None, parse_spec({"model": {"name": str(model)}})).as_json()
    )
    with deploy(model) as first:
        port = first.url.rpartition(":")[2]
        second = SimpleNamespace(url=f"http://127.0.0.2:{port}")
        command = [*DISAGG, "router", f"-f{spec_file}", "--host=127.0.0.2", f"--port={port}"]
        command += [f"--worker={w['role']}={w['address']}" for w in first.workers()]
        token = psutil.Process(first.router_pid()).environ()[TOKEN_VARIABLE]
        env = os.environ | {TOKEN_VARIABLE: token}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as router:
            try:
                assert any("the deployment is ready" in line for line in router.stderr)
                answers = await asyncio.gather(
                    all_at_once(first, requests[:32]), all_at_once(second, requests[32:])
                )
            finally:
                router.kill()
        assert answers == [expected[:32], expected[32:64]]
        wait_until_no_block_is_held(first)
