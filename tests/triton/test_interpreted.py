"""Runs on_device/ under Triton's interpreter.

Triton reads TRITON_INTERPRET once, as it is imported, and then can no longer compile. So only the
process started here has it.
"""

import os
import subprocess
import sys
from pathlib import Path

ON_DEVICE = Path(__file__).with_name("on_device")


def test_the_kernels_pass_under_the_interpreter():
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", ON_DEVICE],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
