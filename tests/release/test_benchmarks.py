"""Most benchmarks run only by hand, so a rename could leave one broken unseen."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_benchmark_imports():
    files = sorted(path for path in ROOT.glob("benchmarks/**/*.py") if path.stem != "__main__")
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in files]
    imports = ", ".join(name.removesuffix(".__init__") for name in modules)
    subprocess.run([sys.executable, "-c", f"import {imports}"], cwd=ROOT, check=True)
