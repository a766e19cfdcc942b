"""What every part of one run shares: the clock, the dice, the trace and the verdict."""

import random
import traceback
from collections import Counter
from enum import Enum
from typing import NamedTuple

from tests.simulation.events import Fault
from tests.simulation.loop import VirtualLoop, current_process


class Check(Enum):
    RIGHT_OR_REFUSED = "right or refused"
    ENDS_ONCE = "ends once"
    NO_BLOCK_LOST = "no block lost"
    BYSTANDERS_UNHARMED = "bystanders unharmed"
    RECOVERS = "recovers"
    FAIR = "fair"
    NONE_STARVES = "none starves"


class Violation(NamedTuple):
    check: Check
    detail: str

    def __str__(self):
        return f"{self.check.value}: {self.detail}"


class World:
    def __init__(self, seed, trace=None):
        self.loop = VirtualLoop()
        self.random = random.Random(seed)
        self.trace = trace
        self.hits = Counter()
        self.faults = 0
        self.violation = None
        # The process of a decode worker that comes to no harm.
        self.spared = None
        # For each fault that strikes single messages or steps, how likely it is just now.
        self.rates = {}
        self._judging = True

    def note(self, text):
        if self.trace and self._judging:
            process = current_process()
            self.trace(f"{self.loop.now:9.4f} {process.name if process else '-':12} {text}")

    def hit(self, what, where=""):
        """Counts a fault or a rare path."""
        self.hits[what] += 1
        self.faults += type(what) is Fault
        if self.trace:
            self.note(f"** {what} {where}")

    def strikes(self, fault, where=""):
        if fault in self.rates and self.random.random() < self.rates[fault]:
            self.hit(fault, where)
            return True
        return False

    def chance(self, probability):
        return self.random.random() < probability

    def span_s(self, shortest_s, longest_s):
        """Each order of magnitude is as likely as the next."""
        return shortest_s * (longest_s / shortest_s) ** self.random.random()

    def violate(self, check, detail, error=None):
        """Ends the run. It raises nothing, since the code under test could catch that."""
        if self._judging:
            if error is not None:
                self.note("".join(traceback.format_exception(error)))
                detail += f": {error!r}"
            self.violation = Violation(check, detail)
            self.note(f"VIOLATION {self.violation}")
            self.finish()

    def finish(self):
        if self._judging:
            self._judging = False
            self.hits, self.final_hits = Counter(), self.hits
            self.loop.stop()
