"""Which troubles in making and destroying links the watchdog takes for a stall.

The libraries are stand-ins, since the real ones cannot be made to hang at will.
"""

import asyncio
import threading
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from disagg_worker.kv_transfer.transport.interface import LinkError
from disagg_worker.kv_transfer.transport.nixl_library import Nixl
from disagg_worker.kv_transfer.transport.ucx_library import SetupThread, Ucx
from disagg_worker.server.watchdog import StallDetector, link_setup_check

pytestmark = pytest.mark.timeout(60)


class AlreadyExistsError(Exception):
    pass


class Hang:
    def __init__(self):
        self.reached, self.over = threading.Event(), threading.Event()

    def __call__(self, *_):
        self.reached.set()
        self.over.wait()
        return Mock()

    async def begun(self):
        assert await asyncio.to_thread(self.reached.wait, 30)


@pytest.fixture
def hang():
    hang = Hang()
    yield hang
    hang.over.set()


@pytest.fixture
def ucx(monkeypatch):
    monkeypatch.setattr("disagg_worker.kv_transfer.transport.ucx_library.Calls", Mock())
    return Ucx(Mock(UCXAlreadyExistsError=AlreadyExistsError), None, {}, cuda=False)


async def stalls(library, between_looks=None):
    check, detector = link_setup_check(library.setups), StallDetector(limit_s=4)
    for _ in range(5):
        stalled = detector.poll(check.progress(), check.has_work())
        if between_looks:
            await between_looks()
    return stalled


async def assert_stalls_until_over(library, hang, build):
    await hang.begun()
    assert await stalls(library)
    assert "has not returned" in link_setup_check(library.setups).complaint("for 4 s")
    hang.over.set()
    await build()
    assert not await stalls(library)


async def test_one_failed_build_is_no_stall_and_the_next_works(ucx):
    worker = Mock()
    ucx.api.UCXWorker.side_effect = [MemoryError, worker]
    with pytest.raises(MemoryError):
        await ucx.new_worker()
    assert not await stalls(ucx)
    assert await ucx.new_worker() is worker


async def test_a_broken_ucx_is_never_asked_again_and_stalls_however_many_links_come(ucx, caplog):
    ucx.api.UCXWorker.side_effect = [AlreadyExistsError("Element already exists"), Mock()]

    async def one_more_link():
        with pytest.raises(LinkError, match="once ran out of open files"):
            await ucx.new_worker()
        ucx.destroy_later([])

    await one_more_link()
    assert await stalls(ucx, one_more_link)
    assert ucx.api.UCXWorker.call_count == 1
    assert caplog.text.count("Element already exists") == 1


async def test_a_hang_in_making_a_ucx_worker_is_a_stall(ucx, hang):
    ucx.api.UCXWorker = hang
    building = asyncio.create_task(ucx.new_worker())
    await assert_stalls_until_over(ucx, hang, lambda: building)


async def test_a_hang_in_destroying_a_ucx_worker_is_a_stall(ucx, hang):
    last_references = [set()]
    weakref.finalize(last_references[0], hang)
    ucx.destroy_later(last_references)
    await assert_stalls_until_over(ucx, hang, ucx.new_worker)


@pytest.mark.parametrize("work", ["making", "destroying"])
async def test_a_hang_in_nixl_is_a_stall(hang, work):
    nixl = Nixl(SimpleNamespace(), cuda=False, has_transports=True)
    nixl.build_agent = hang if work == "making" else Mock()
    if work == "destroying":
        nixl.destroy_later(Mock(destroy=hang))
    building = asyncio.create_task(nixl.new_agent())
    await assert_stalls_until_over(nixl, hang, lambda: building)


async def test_what_a_cancelled_build_made_is_destroyed_off_the_event_loop(hang):
    thread, destroyers = SetupThread("setup", cuda=False), []

    def make():
        hang()
        made = set()
        weakref.finalize(made, lambda: destroyers.append(threading.current_thread().name))
        return made

    building = asyncio.create_task(thread.build(make))
    await hang.begun()
    building.cancel()
    with pytest.raises(asyncio.CancelledError):
        await building
    hang.over.set()
    await thread.build(Mock())
    assert destroyers == ["setup_0"]
    assert thread.setups.ended == 3
