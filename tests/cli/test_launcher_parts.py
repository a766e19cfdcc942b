import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial

from disagg_cli.launcher import child
from disagg_cli.launcher.child import Backoff, Liveness
from disagg_cli.launcher.ports import Ports


def test_restarts_wait_only_while_a_process_keeps_dying_young():
    backoff = Backoff()
    assert [backoff.delay_after(0) for _ in range(10)] == [0, 0, 0, 1, 2, 4, 8, 16, 30, 30]
    assert backoff.delay_after(child.SHORT_LIFE_S) == 0
    assert backoff.delay_after(0) == 0


def test_only_unbroken_silence_counts_as_a_hang():
    record = partial(Liveness().record, started=True)
    assert not any(map(record, [None] * 9 + [200] + [None] * 9))
    assert record(None) == "has not answered /livez for 20 s"


def test_a_slow_start_is_not_taken_for_a_hang():
    liveness = Liveness()
    assert not any(liveness.record(None, started=False) for _ in range(59))
    assert replace(liveness).record(None, started=False) == "has not answered /livez for 120 s"
    assert liveness.record(None, started=True) is None


def test_a_reserved_port_can_be_listened_on_again_and_again():
    with Ports() as ports:
        reserved = [ports.reserve("127.0.0.1") for _ in range(100)]
        assert len(set(reserved)) == len(reserved)
        for _ in range(2):
            with socket.create_server(("127.0.0.1", reserved[0])) as server:
                socket.create_connection(server.getsockname()).close()
                server.accept()[0].close()


def test_a_log_that_no_one_reads_does_not_block_the_launcher():
    script = """
import logging
from disagg_cli.launcher.output import Output
logging.basicConfig()
output = Output(name_width=6)
with output.running():
    for _ in range(50_000):
        output.show("router", "x" * 100)
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        assert process.wait(timeout=60) == 0
        assert process.stderr.readline() == b"router | " + b"x" * 100 + b"\n"
