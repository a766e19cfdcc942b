"""Reads the limits that a container puts on this process."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def limits(root: Path, controller: str, v2_file: str, *v1_files: str) -> Iterator[list[int]]:
    """The numbers in those files, for each cgroup above this process that sets a limit."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        base, files = (mount / controller, v1_files) if controllers else (mount, (v2_file,))
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            words = [word for file in files for word in _read(base / folder / file).split()]
            # No limit reads as "max" or "-1".
            if words and words[0].isdigit():
                yield [int(word) for word in words]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
