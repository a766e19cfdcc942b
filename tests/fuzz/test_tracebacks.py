import asyncio
import contextlib

import grpc
import pytest

from tests.fuzz.tracebacks import tracebacks
from tests.support.polling import until
from tests.support.ports import reserved_port


@pytest.fixture
def nothing_logs_a_traceback():
    """Replaces the folder's check, since these tests cause one."""


def test_what_grpc_ends_after_its_loop_is_not_held_against_a_later_test(caplog):
    address = f"127.0.0.1:{reserved_port()}"

    async def leave_a_watch_behind():
        channel = grpc.aio.insecure_channel(address)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(channel.wait_for_state_change(channel.get_state()), 0.05)
        return channel

    async def end_it_from_another_loop(channel):
        async with grpc.aio.insecure_channel(address):
            await channel.close()
            await until(lambda: "Event loop is closed" in caplog.text)

    asyncio.run(end_it_from_another_loop(asyncio.run(leave_a_watch_behind())))
    assert not tracebacks(caplog.records)


async def test_the_same_error_from_any_other_callback_counts(caplog):
    closed = asyncio.new_event_loop()
    closed.close()
    asyncio.get_running_loop().call_soon(closed.call_soon_threadsafe, print)
    await until(lambda: caplog.records)
    [logged] = tracebacks(caplog.records)
    assert "RuntimeError: Event loop is closed" in logged
