"""Lets a worker's ranks share one GPU. NCCL allows that only if it takes them for separate hosts,
and then joins them over loopback."""

import os
import sys

if "worker" in sys.orig_argv:
    from disagg_worker.utils import cuda_driver

    cuda_driver.gpu_count = lambda: 8
    os.environ.update(NCCL_NET="Socket", CUDA_VISIBLE_DEVICES="0")

    def name_host():
        os.environ["NCCL_HOSTID"] = f"rank-{os.getpid()}"

    name_host()
    os.register_at_fork(after_in_child=name_host)
