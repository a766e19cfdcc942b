"""A pod's command as PID 1, which gets no signal that it has no handler for."""

import signal
import subprocess
import sys

import pytest

# The kernel treats a signal from inside the namespace as it does the kubelet's, bar SIGKILL.
AS_PID_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
TOLD_TO_STOP_WHILE_IMPORTING = f"""
import os, sys
from disagg_cli.main import main

def on_import(event, arguments):
    if event == "import" and arguments[0] == "pydantic":
        os.kill(os.getpid(), {signal.SIGTERM.value})

sys.addaudithook(on_import)
main(["worker"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="PID namespaces are Linux's")
def test_sigterm_ends_a_pods_command_that_is_still_importing():
    if subprocess.run([*AS_PID_1, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no user namespaces")
    command = [*AS_PID_1, sys.executable, "-c", TOLD_TO_STOP_WHILE_IMPORTING]
    result = subprocess.run(command, capture_output=True, text=True)
    # Had it gone on, it would have complained of its missing options.
    assert (result.returncode, result.stderr) == (0, "")
