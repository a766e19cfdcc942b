"""Triton's mode is fixed at import, so the two folders run in processes of their own."""

import os

collect_ignore = [] if os.environ.get("DISAGG_GPU_TESTS") else ["on_device", "interpreted"]
