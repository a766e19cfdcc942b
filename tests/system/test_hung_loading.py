"""A real worker whose start-up hangs."""

import pytest

from tests.support.deployment import deploy

HANG = """
import sys, threading
if "worker" in sys.orig_argv:
    from disagg_worker.executor import startup
    from disagg_worker.server import leader
    from disagg_worker.server import watchdog

    def hang_on_a_dead_volume(settings, progress, peers):
        progress("reading")
        threading.Event().wait()

    startup.load = hang_on_a_dead_volume
    watchdog.LOADING_LIMIT_S, leader.STALLED_EXIT_DELAY_S = 3, 0
"""


@pytest.mark.timeout(240)
def test_a_hang_while_loading_ends_the_worker_with_its_last_progress_and_stacks(model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HANG)
    options = {"settings": {"engine.transport": "tcp"}, "env": {"PYTHONPATH": str(tmp_path)}}
    with deploy(model, prefill=0, wait=False, **options) as deployment:
        deployment.process.wait()
        assert "the worker stalled: 'reading' has taken 3 s at start-up" in deployment.log
        assert "hang_on_a_dead_volume" in deployment.log
        assert "exited with code 1" in deployment.log
