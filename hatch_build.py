"""The build hook that compiles the cpu kernels into a wheel or an editable install.

DISAGG_NATIVE=auto (the default) leaves them out if there is no compiler, `require` fails instead,
and `skip` never builds them. A compile error always fails.
"""

import os
import runpy
import shutil
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        mode = os.environ.get("DISAGG_NATIVE") or "auto"
        if mode not in ("auto", "require", "skip"):
            raise ValueError(f"DISAGG_NATIVE is {mode!r}; it must be auto, require or skip")
        folder = Path(self.root, "worker/disagg_worker/ops/cpu")
        for stale in folder.glob("*.so"):
            stale.unlink()
        if mode == "skip":
            return
        script = runpy.run_path(str(folder / "build.py"))
        compiler = script["compiler"]()[0]
        if shutil.which(compiler) is None:
            problem = f"no C++ compiler ({compiler}) for the cpu kernels; install one or set CXX"
            if mode == "require":
                raise RuntimeError(problem)
            self.app.display_warning(problem)
            return
        build_data["artifacts"] += [f"/{file.relative_to(self.root)}" for file in script["build"]()]
        # The library uses no Python headers, so one wheel serves every version of Python.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
