"""One rank of a real group dies, hangs, freezes or fails, and the whole group goes with it.

The sum of two ranks has other bits than one rank's, so the oracle is this fleet while undisturbed.
"""

import asyncio
import os
import re
import signal

import psutil
import pytest

from tests.support.deployment import deploy, wait_until_gone
from tests.support.models import tiny_model
from tests.support.traffic import all_at_once, arguments, metric
from tests.support.trouble import busy, check_recovery, is_gone, stream_through, until

SETTINGS = {
    "engine.device": "cpu",
    "engine.stallTimeout": "3s",
    "engine.kvCache.prefixReuse": False,
    "prefill.parallel.tensor": 2,
    "decode.parallel.tensor": 2,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), small_vocabulary=True)


@pytest.fixture(scope="module")
def shared_fleet(model, faults):
    with deploy(model, decode=2, settings=SETTINGS, env=faults.env) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def requests(model):
    return [arguments(model, f"Request {n}", max_tokens=40, seed=n or None) for n in range(4)]


@pytest.fixture(scope="module")
def undisturbed(shared_fleet, requests):
    return asyncio.run(all_at_once(shared_fleet, requests))


class Scene:
    def __init__(self, fleet):
        self.fleet = fleet
        self.workers = fleet.workers()
        self._log_start = len(fleet.log)
        self._migrations = metric(fleet.url, "disagg_migrations_total")

    def choose(self, victim):
        self.victim = victim
        self.ranks = [psutil.Process(pid) for pid in victim["rank_pids"]]
        return victim["rank_pids"]

    async def victim_gone(self):
        await until(self.fleet, lambda: is_gone(self.fleet, self.victim))

    @property
    def log(self):
        return self.fleet.log[self._log_start :]

    @property
    def migrations(self):
        return metric(self.fleet.url, "disagg_migrations_total") - self._migrations


@pytest.fixture
async def scene(shared_fleet, requests, undisturbed):
    """Afterwards the victim has left no process, all others are as they were, and all is well."""
    fleet = shared_fleet
    yield (scene := Scene(fleet))
    wait_until_gone(scene.ranks)
    await check_recovery(fleet, requests[0], undisturbed[0])
    replaced = {w["id"] for w in scene.workers} - {w["id"] for w in fleet.workers()}
    assert replaced == {scene.victim["id"]}


async def test_a_killed_follower_fails_its_group_and_its_requests_move(
    scene, faults, requests, undisturbed
):
    async def trouble():
        os.kill(scene.choose(busy(scene.fleet, "decode"))[1], signal.SIGKILL)
        await scene.victim_gone()

    assert await stream_through(scene.fleet, requests, faults, trouble) == undisturbed
    assert scene.migrations
    cause = re.compile("ERROR rank 1 (was ended by signal 9|is gone)")
    scene.fleet.wait_for(lambda: cause.search(scene.log))
    assert "stalled" not in scene.log


async def test_a_hung_follower_is_named_with_its_stack_and_its_requests_move(
    scene, faults, requests, undisturbed
):
    async def trouble():
        with faults.order("hang", pid=scene.choose(busy(scene.fleet, "decode"))[1]):
            await scene.victim_gone()

    assert await stream_through(scene.fleet, requests, faults, trouble) == undisturbed
    assert scene.migrations
    scene.fleet.wait_for(lambda: "hang_in_the_model" in scene.log)
    assert re.search("rank 1: the worker stalled: a pass has not|held up by rank 1\n", scene.log)


async def test_a_frozen_follower_fails_an_idle_group(scene):
    os.kill(scene.choose(scene.fleet.workers("decode")[0])[1], signal.SIGSTOP)
    await scene.victim_gone()
    scene.fleet.wait_for(lambda: re.search("rank 1 (was silent for 3 s|is gone)", scene.log))


async def test_a_prefill_follower_that_runs_out_of_memory_fails_only_its_own_group(
    scene, faults, requests, undisturbed
):
    with faults.order("fitting_tokens", 2, pid=scene.choose(scene.fleet.workers("prefill")[0])[1]):
        assert await all_at_once(scene.fleet, requests) == undisturbed
    scene.fleet.wait_for(lambda: "rank 1: a pass ran out of memory (planted)" in scene.log)


async def test_followers_stay_while_their_group_drains(scene, faults, requests, undisturbed):
    async def trouble():
        for pid in reversed(scene.choose(busy(scene.fleet, "decode"))):
            os.kill(pid, signal.SIGTERM)
        await scene.victim_gone()

    assert await stream_through(scene.fleet, requests, faults, trouble) == undisturbed
    assert not scene.migrations
    scene.fleet.wait_for(lambda: "exited with code 0" in scene.log)


@pytest.mark.parametrize("rank", [0, 1])
async def test_a_rank_whose_ucx_can_make_no_more_links_ends_its_group(
    scene, faults, requests, undisturbed, rank
):
    pids = scene.choose(*scene.fleet.workers("prefill"))
    with faults.order("broken_ucx", pid=pids[rank]):
        # More hand-offs at once than there are idle sessions, so that one needs a new link.
        with faults.order("hold", 0, pid=pids[0]), faults.order("hold", 0, pid=pids[1]):
            answers = asyncio.create_task(all_at_once(scene.fleet, requests * 4))
            await until(scene.fleet, lambda: "once ran out of open files" in scene.log)
        await scene.victim_gone()
    assert await answers == undisturbed * 4
    scene.fleet.wait_for(lambda: "it could set up no KV link for 3 s" in scene.log)
