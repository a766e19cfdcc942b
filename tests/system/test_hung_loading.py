"""A real worker whose start-up hangs."""

import os

import pytest

from tests.support.deployment import deploy

HANG = """
import sys, threading
if "worker" in sys.orig_argv:
    from disagg_worker.executor import startup
    from disagg_worker.server import leader
    from disagg_worker.server.watchdog import StallDetector

    real_poll = StallDetector.poll

    def hasty_poll(self, progress, has_work):
        return real_poll(self, progress, has_work) or self.stuck_s >= 3

    def hang_on_a_dead_volume(settings, progress, *_):
        progress("reading")
        # Only from here on, as a busy machine may take longer than this to get here.
        StallDetector.poll = hasty_poll
        threading.Event().wait()

    startup.load = hang_on_a_dead_volume
    leader.STALLED_EXIT_DELAY_S = 0
"""


@pytest.mark.timeout(240)
def test_a_hang_while_loading_ends_the_worker_with_its_last_progress_and_stacks(model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HANG)
    settings = {"engine.transport": "tcp", "engine.loadTimeout": "200s"}
    paths = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    options = {"settings": settings, "env": {"PYTHONPATH": paths}}
    with deploy(model, prefill=0, wait=False, **options) as deployment:
        deployment.process.wait()
        assert (
            "the worker stalled: 'reading' has taken 200 s at start-up (loadTimeout)"
            in deployment.log
        )
        assert "hang_on_a_dead_volume" in deployment.log
        assert "exited with code 1" in deployment.log
