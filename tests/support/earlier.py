"""An earlier commit's source, to run beside this checkout's."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

REPO = Path(__file__).parents[2]
_BUILD_SCRIPT = "worker/disagg_worker/*/cpu/build.py"


@contextlib.contextmanager
def source_of(commit, folder):
    """With its own kernels built."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=REPO)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        subprocess.run([sys.executable, next(folder.glob(_BUILD_SCRIPT))], check=True)
        yield folder
    finally:
        shutil.rmtree(folder)


def python_path(folder):
    return os.pathsep.join(str(package.parent) for package in folder.glob("*/disagg_*"))
