"""How much memory this process and its neighbours may use."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from disagg_worker import cuda_driver


def memory_bytes_of(device: str) -> int:
    """Raises ConfigError for a GPU that is not there."""
    return cuda_driver.total_memory_bytes() if device == "cuda" else machine_memory_bytes()


def machine_memory_bytes(root: Path = Path("/")) -> int:
    """The least of physical memory and the limit of every cgroup above this process.

    It is not the memory that is free now, which depends on which neighbour loaded first.
    """
    limits = (_read(path).strip() for path in _limit_files(root))
    return min([psutil.virtual_memory().total, *(int(text) for text in limits if text.isdigit())])


def _limit_files(root: Path) -> Iterator[Path]:
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield mount / folder / "memory.max"
            elif "memory" in controllers.split(","):  # cgroup v1
                yield mount / "memory" / folder / "memory.limit_in_bytes"


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
