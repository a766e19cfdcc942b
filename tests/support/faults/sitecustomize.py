"""Makes a real worker misbehave on a test's command. See tests/support/injection.py."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

if "worker" in sys.orig_argv:
    from disagg_worker.executor.cpu_runner import CPUModelRunner
    from disagg_worker.kv_transfer.transport.ucx_library import Ucx
    from disagg_worker.server.watchdog import StallDetector

    ORDERS = Path(os.environ["FAULT_ORDERS"])
    real_forward, real_poll = CPUModelRunner.forward, StallDetector.poll
    real_new_context = Ucx.new_context

    def order(name):
        for path in (ORDERS / f"{name}-{os.getpid()}", ORDERS / name):
            with contextlib.suppress(FileNotFoundError):
                return float(path.read_text())
        return None

    def hang_in_the_model():
        threading.Event().wait()

    def generated(seq):
        return max(0, seq.start - seq.context.prompt_length) if seq.context else 0

    def poll(self, progress, has_work):
        return real_poll(self, progress, has_work and order("hold") is None)

    def forward(self, mode, seqs):
        if order("hang"):
            hang_in_the_model()
        while (tokens := order("hold")) is not None and min(map(generated, seqs)) >= tokens:
            time.sleep(0.05)
        time.sleep(order("delay_s") or 0)
        if (most := order("fitting_tokens")) and sum(len(c.tokens) for c in seqs) > most:
            raise MemoryError("planted")
        if (poison := order("poison_token")) and any(
            seq.start == 0 and seq.tokens[0] == poison for seq in seqs
        ):
            raise RuntimeError("planted crash")
        return real_forward(self, mode, seqs)

    def new_context(self):
        if order("broken_ucx"):
            raise self.api.UCXAlreadyExistsError("planted")
        return real_new_context(self)

    CPUModelRunner.forward, StallDetector.poll, Ucx.new_context = forward, poll, new_context
