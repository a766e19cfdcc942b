"""Keeps Python's garbage collector out of the steps."""

import gc

# Chunks, outcomes and their lists, in two steps. None is in a cycle, so each goes with its step.
OBJECTS_FOR_A_REQUEST = 8
# Python's own threshold, since 3.13.
LEAST_OBJECTS = 2000


def fit_collector_to(max_batch_size: int) -> None:
    """Or a large batch would start collections in every step, which find nothing."""
    gc.set_threshold(max(LEAST_OBJECTS, OBJECTS_FOR_A_REQUEST * max_batch_size))
