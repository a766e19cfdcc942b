"""An earlier commit's source, to run beside this checkout's."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

REPO = Path(__file__).parents[2]
_BUILD_SCRIPT = "worker/disagg_worker/*/cpu/build.py"


@contextlib.contextmanager
def source_of(commit, folder):
    """It gets this checkout's build of the kernels, so that tokens and speeds can be compared."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=REPO)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        ours, theirs = (next(root.glob(_BUILD_SCRIPT)).parent for root in (REPO, folder))
        for library in ours.glob("*.so"):
            shutil.copy(library, theirs)
        yield folder
    finally:
        shutil.rmtree(folder)


def python_path(folder):
    return os.pathsep.join(str(package.parent) for package in folder.glob("*/disagg_*"))
