"""In a real worker, prints each region that it hands off, and breaks its device on command."""

import os
import runpy
import sys
from pathlib import Path

if "worker" in sys.orig_argv:
    import torch

    from disagg_worker.executor import startup
    from disagg_worker.executor.device import InterpreterStream
    from disagg_worker.kv_cache.copy_plan import CopyPlanner

    real_plan, real_prepare = CopyPlanner.plan, startup._prepare_triton

    def prepare(**mode):
        """The kernels' checks would take most of the time. `gpu-check --toy` runs them."""
        real_prepare(**mode)
        from disagg_worker.ops import table

        runpy.run_path(Path(__file__).parents[2] / "triton/interpreter.py")["hasten"]()
        table.passes = lambda *_: True

    def plan(self, region, *blocks):
        print(region, flush=True)
        return real_plan(self, region, *blocks)

    def wait():
        if Path(os.environ["FAULT_ORDERS"], f"cuda_error-{os.getpid()}").exists():
            raise torch.AcceleratorError("CUDA error: uncorrectable ECC error\nFor debugging...")

    startup._prepare_triton = prepare
    CopyPlanner.plan = plan
    InterpreterStream.record = lambda self: wait
