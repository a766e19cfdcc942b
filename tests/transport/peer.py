"""The test's handle on one `agent.py` process."""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from disagg_worker.kv_transfer.transport.interface import LinkError

BLOCK_BYTES = 368_640
# Each transport's name and environment. Between machines with no RDMA, UCX runs over TCP.
VARIANTS = {
    "tcp": ("tcp", {}),
    "ucx": ("ucx", {}),
    "ucx-over-tcp": ("ucx", {"UCX_TLS": "tcp"}),
    # With all of a window's slots in use. Whole workers' tests run it with one.
    "nixl": ("nixl", {"AS_WITH_RDMA": "1"}),
    "nixl-over-tcp": ("nixl", {"UCX_TLS": "tcp"}),
}


class CallCancelledError(Exception):
    pass


class Peer:
    def __init__(self, name, environment, host="127.0.0.1"):
        answers, child_end = os.pipe()
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("UCX")}
        self.process = psutil.Popen(
            [sys.executable, Path(__file__).with_name("agent.py"), name, host, str(child_end)],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[child_end],
            env={**inherited, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        )
        os.close(child_end)
        self._answers = os.fdopen(answers)
        self._outcomes = {}
        self._numbers = itertools.count()

    def start(self, method, **arguments):
        call = next(self._numbers)
        self.process.stdin.write(json.dumps([call, method, arguments]).encode() + b"\n")
        self.process.stdin.flush()
        return call

    def finish(self, call):
        while call not in self._outcomes:
            line = self._answers.readline()
            assert line, f"the process died:\n{self.output()}"
            outcome = json.loads(line)
            self._outcomes[outcome["call"]] = outcome
        outcome = self._outcomes.pop(call)
        if "error" in outcome:
            known = {"LinkError": LinkError, "CancelledError": CallCancelledError}
            raise known.get(outcome["error"], AssertionError)(outcome)
        return outcome["result"]

    def do(self, method, **arguments):
        return self.finish(self.start(method, **arguments))

    def wait_until_frozen(self):
        wait_until(lambda: self.process.status() == psutil.STATUS_STOPPED)

    def freeze(self):
        self.process.suspend()
        self.wait_until_frozen()

    def thaw(self):
        self.process.resume()

    def output(self):
        self._output.seek(0)
        return self._output.read()

    def exit(self):
        self.process.stdin.close()
        return self.process.wait()

    def kill(self):
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        for file in (self.process.stdin, self._answers, self._output):
            file.close()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def open_link(sender, receiver):
    link = sender.do("new_handshake")
    receiver.do("connect", link=link)
    sender.do("accept", link=link)
    sender.do("withdraw", link=link)
    return link


def assert_carries(sender, receiver, link, sizes=(BLOCK_BYTES, 1024), seed=1):
    sending = sender.start("send", link=link, sizes=sizes, seed=seed)
    assert receiver.do("receive", link=link, sizes=sizes) == sender.finish(sending)


def storm(sender, receiver, rounds, seed):
    """Each round is ten links at once, whose ends give up at random moments. Returns how many
    transfers arrived."""
    rng = random.Random(seed)
    arrived = 0
    for _ in range(rounds):
        lives = [_start_life(sender, receiver, rng) for _ in range(10)]
        for link, patient, sending, receiving in lives:
            received = receiver.finish(receiving)
            sender.do("withdraw", link=link)
            sent = sender.finish(sending)
            assert None in (sent, received) or sent == received
            assert not patient or None not in (sent, received)
            arrived += received is not None
    return arrived


def _start_life(sender, receiver, rng):
    link = sender.do("new_handshake")
    sizes = rng.choices([1, 1024, 20_000, BLOCK_BYTES], k=rng.randint(1, 12))
    life = {"link": link, "sizes": sizes, "seed": rng.randrange(1000)}
    patience_s = [rng.choice([None, 10 ** rng.uniform(-4, -1)]) for _ in range(2)]
    sending = sender.start("whole_life", end="send", patience_s=patience_s[0], **life)
    receiving = receiver.start("whole_life", end="receive", patience_s=patience_s[1], **life)
    return link, patience_s == [None, None], sending, receiving
