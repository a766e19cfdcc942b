"""Start-up tuning of a worker's process: the first import of torch, and the garbage collector."""

import gc
import importlib
import os
import sys

# Objects allocated per request across two steps in flight. Reference counting frees them all.
OBJECTS_FOR_A_REQUEST = 8
# Python's own threshold, since 3.13.
LEAST_OBJECTS = 2000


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


def raise_gc_threshold(max_batch_size: int) -> None:
    """Raises the GC threshold, so that a large batch does not trigger a collection every step."""
    gc.set_threshold(max(LEAST_OBJECTS, OBJECTS_FOR_A_REQUEST * max_batch_size))
