"""Most benchmarks run only by hand, so a rename could leave one broken unseen."""

import subprocess
import sys

from e2e.harness.tools import REPO


def test_every_benchmark_imports():
    files = sorted(path for path in REPO.glob("benchmarks/**/*.py") if path.stem != "__main__")
    modules = [".".join(path.relative_to(REPO).with_suffix("").parts) for path in files]
    imports = ", ".join(name.removesuffix(".__init__") for name in modules)
    subprocess.run([sys.executable, "-c", f"import {imports}"], cwd=REPO, check=True)
