"""What a launch script leaves to the machine: the device, the address, and mpirun or srun."""

import ctypes
import logging
import socket
from collections.abc import Mapping
from typing import NamedTuple

from disagg_api.errors import ConfigError
from disagg_worker.server.fork import VISIBLE_GPUS
from disagg_worker.utils import cuda_driver

MANY_HOSTS = (
    "this server's ranks are on several hosts, which this command cannot do. Use `disagg import`, "
    "then Kubernetes or `disagg worker --nodes N --node I --leader HOST` on each host"
)

log = logging.getLogger(__name__)


class _Launcher(NamedTuple):
    """The environment variables of one MPI or Slurm launcher."""

    task: str
    tasks: str
    # This one equals `tasks`, or "1", if all of them are on one host.
    tasks_here: str = ""
    hosts: str = ""


_LAUNCHERS = (
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_NUM_NODES"),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", hosts="SLURM_STEP_NUM_NODES"),
)


def is_spare_task(environment: Mapping[str, str], ranks: int) -> bool:
    """Whether this mpirun or srun task is redundant, since the first one starts all the ranks."""
    for names in _LAUNCHERS:
        if ranks > 1 and environment.get(names.tasks) == str(ranks):
            here = environment.get(names.tasks_here, str(ranks))
            if here != str(ranks) or environment.get(names.hosts, "1") != "1":
                raise ConfigError(MANY_HOSTS)
            return environment.get(names.task, "0") != "0"
    return False


def choose_device(environment: Mapping[str, str]) -> str:
    """Picks cuda wherever there is a driver, so a missing GPU is an error, not a slow server."""
    visible = environment.get(VISIBLE_GPUS)
    if visible in ("", "-1"):
        log.warning("%s hides every GPU, so this server runs on the CPU", VISIBLE_GPUS)
        return "cpu"
    try:
        ctypes.CDLL(cuda_driver.LIBRARY)
    except OSError:
        unused = "" if visible is None else f", and {VISIBLE_GPUS} has no effect"
        log.warning("there is no NVIDIA driver, so this server runs on the CPU%s", unused)
        return "cpu"
    return "cuda"


def resolve(host: str) -> str:
    """Resolves a host, preferring IPv4 as TensorRT-LLM does for `localhost`."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"host {host!r}: no such address. Give one such as localhost or 0.0.0.0"
        ) from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
