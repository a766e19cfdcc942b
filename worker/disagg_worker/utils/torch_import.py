"""The first import of torch, which a worker puts off until it answers its probes."""

import gc
import importlib
import os
import sys


def import_torch() -> None:
    # OpenMP reads this as torch is imported. By default its idle threads spin, on cores that
    # neighbouring workers need.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if "torch" in sys.modules:
        return
    # Collections would take a third of the import's time. Later ones pass over what is frozen, so
    # they are shorter, and write to no page that forked ranks share.
    gc.disable()
    try:
        importlib.import_module("torch")
    finally:
        gc.freeze()
        gc.enable()
