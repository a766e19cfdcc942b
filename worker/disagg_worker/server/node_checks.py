"""Checks the node before a pod joins its group or downloads anything.

Only what is sure to fail is refused. What may fail is a warning.
"""

import errno
import importlib.util
import logging
import os
import runpy
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from disagg_api.errors import ConfigError
from disagg_api.model_files import CONFIG, cache_folder
from disagg_api.model_files.folder import is_folder
from disagg_api.sizes import format_bytes
from disagg_worker.server.pod import Pod
from disagg_worker.utils import cuda_driver, rdma

log = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
# With these, NVLink joins the nodes, and NCCL needs no network.
IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")
# The pool of NCCL's proxy thread, in each rank that has a peer on another node.
NCCL_PROXY_BYTES = 32 << 20
# NCCL cannot register its buffers within Linux's default, which this is.
DEFAULT_MEMLOCK_BYTES = 8 << 20
_FIRST_DRIVER_OF_CUDA = {12: 525, 13: 580}


def check_node(pod: Pod) -> None:
    """Raises ConfigError with every fault. It starts no thread and no CUDA, so a fork is safe."""
    rdma.raise_memlock_limit()
    checks = (_driver, _model_cache, _scratch_space, _locked_memory, _shared_memory)
    if faults := [fault for check in checks for fault in check(pod)]:
        raise ConfigError("\n".join(faults))


def _driver(pod: Pod) -> Iterator[str]:
    if pod.device != "cuda":
        return
    major, minor = cuda_driver.supported_cuda()
    if (needed := torch_cuda_major()) is None:
        yield "engine.device: this torch has no CUDA; use the CUDA image, or set it to cpu"
    elif major < needed:  # Any driver of a major version runs all its minor ones.
        first = _FIRST_DRIVER_OF_CUDA.get(needed)
        driver = f"driver {first} or later" if first else "a newer driver"
        yield (
            f"engine.device: this node's NVIDIA driver runs CUDA up to {major}.{minor}, and torch "
            f"is built for CUDA {needed}; install {driver} (on GKE, gpu-driver-version=latest), "
            "or put NVIDIA's forward compatibility libraries first in LD_LIBRARY_PATH"
        )


def torch_cuda_major() -> int | None:
    """Reads torch's version file alone, since importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    assert spec is not None
    version = runpy.run_path(str(Path(str(spec.origin)).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else None


def _model_cache(pod: Pod) -> Iterator[str]:
    names = {
        "model.name": pod.spec.model.name,
        "engine.speculation.model": pod.engine.speculation.model,
    }
    for field, name in names.items():
        if not name or is_folder(name):
            continue
        try:
            folder = cache_folder(name)
        except ConfigError:  # The download says what is wrong with the name.
            continue
        # A cached model needs no write. Whether it is whole is for the download to say.
        if not any(folder.glob(f"snapshots/*/{CONFIG}")) and (why := _unwritable(folder)):
            yield f"{field}: {name!r} must be downloaded, and {why}, or point HF_HOME elsewhere"


def _scratch_space(pod: Pod) -> Iterator[str]:
    if pod.device != "cuda" or pod.engine.kernels not in ("auto", "triton"):
        return
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")  # noqa: PTH111
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or f"{home}/.triton/cache")
    if not any(folder.glob("*")) and (why := _unwritable(folder)):
        yield f"Triton must store its kernels, and {why}, or point TRITON_CACHE_DIR elsewhere"


def _unwritable(folder: Path) -> str | None:
    """Really writes, since modes do not show a read-only mount, a quota or a full disk."""
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(bytes(4096))
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "free some space or enlarge the volume"
        elif error.errno == errno.EROFS:
            fix = "mount a writable volume there"
        else:
            fix = (
                f"give user {os.getuid()} or group {os.getgid()} write access (fsGroup does not "
                "reach most ReadWriteMany volumes)"
            )
        return f"{existing} cannot be written ({error.strerror}); {fix}"
    return None


def _locked_memory(pod: Pod) -> Iterator[str]:
    if (limit := rdma.memlock_limit_bytes()) is None:
        return
    avoids_rdma = (
        os.environ.get("NCCL_IB_DISABLE", "0") != "0"
        or os.environ.get("NCCL_NET", "").lower() == "socket"
    )
    if limit <= DEFAULT_MEMLOCK_BYTES and _nccl_needs_the_network(pod) and not avoids_rdma:
        yield f"{pod.role}.nodes: {rdma.memlock_advice()}. NCCL_IB_DISABLE=1 uses TCP instead"
    else:
        # The transport finds out for itself, as it opens.
        log.warning("%s", rdma.memlock_advice())


def _shared_memory(pod: Pod) -> Iterator[str]:
    if pod.device != "cuda" or pod.all_ranks == 1:
        return
    is_writable = os.access(SHARED_MEMORY, os.W_OK)
    free = shutil.disk_usage(SHARED_MEMORY).free if is_writable else 0
    advice = (
        f"NCCL needs about {format_bytes(NCCL_PROXY_BYTES)} of {SHARED_MEMORY} for each rank, and "
        f"can use {format_bytes(free)}; mount an emptyDir with `medium: Memory` there, or give "
        "Docker --shm-size=1g"
    )
    if free < NCCL_PROXY_BYTES and _nccl_needs_the_network(pod):
        yield f"{pod.role}.nodes: {advice}"
    elif free < 2 * NCCL_PROXY_BYTES * len(pod.ranks):
        log.warning("%s", advice)


def _nccl_needs_the_network(pod: Pod) -> bool:
    return pod.device == "cuda" and pod.nodes > 1 and not any(IMEX_CHANNELS.glob("*"))
