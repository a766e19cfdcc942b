"""on_device/ runs kernels: on a GPU in this process, or else in test_interpreted.py's."""

import os

import torch

if not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1"):
    collect_ignore = ["on_device"]
