"""Servers that are started by mpirun or srun."""

from collections.abc import Mapping
from typing import NamedTuple

from disagg_api.errors import ConfigError
from disagg_cli.importer.machine import MANY_HOSTS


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
