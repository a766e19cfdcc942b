"""This node's RDMA devices, and the limit on locked memory that using them runs into."""

import os
import resource
from pathlib import Path

from disagg_api.sizes import format_bytes

# A container sees the node's devices here, even those that it has not been given.
DEVICES = Path("/sys/class/infiniband")
VERBS = Path("/dev/infiniband")
PROCESS_STATUS = Path("/proc/self/status")
_CAP_IPC_LOCK = 14


def ports() -> list[str]:
    return [_name_of(port) for port in sorted(DEVICES.glob("*/ports/*"))]


def active_ports() -> list[str]:
    states = sorted(DEVICES.glob("*/ports/*/state"))
    return [_name_of(state.parent) for state in states if _is_active(state)]


def _name_of(port: Path) -> str:
    return f"{port.parts[-3]}:{port.name}"


def _is_active(state: Path) -> bool:
    try:
        return "ACTIVE" in state.read_text()
    except OSError:
        return False  # The device has just gone.


def is_usable() -> bool:
    """Whether a port is up, and this process may open a device."""
    may_open = any(os.access(device, os.R_OK | os.W_OK) for device in VERBS.glob("uverbs*"))
    return may_open and bool(active_ports())


def raise_memlock_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def memlock_limit_bytes() -> int | None:
    """Returns how much RDMA may pin, or None if there is no limit or no RDMA."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY or not is_usable():
        return None
    capabilities = int(PROCESS_STATUS.read_text().partition("CapEff:")[2].split()[0], 16)
    return None if capabilities >> _CAP_IPC_LOCK & 1 else limit


def memlock_advice() -> str:
    """Returns the limit and how to lift it, or "" if it cannot be at fault."""
    if (limit := memlock_limit_bytes()) is None:
        return ""
    return (
        f"RDMA pins memory, and this process may lock only {format_bytes(limit)} (ulimit -l); set "
        "LimitMEMLOCK=infinity in the container runtime's service, or give Docker --ulimit "
        "memlock=-1. IPC_LOCK does nothing for a user other than root"
    )
