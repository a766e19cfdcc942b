"""What the chaos run does to the folder that all its workers share as their disk tier."""

import asyncio
import contextlib
import fcntl
import os

from disagg_worker.kv_disk.folder import FOLDER_NAME, Folder
from tests.support.traffic import total

MAX_MIB = 64
_COUNTERS = ("disk_saved_blocks", "disk_restored_blocks", "disk_faults")


def settings(path):
    return {"engine.kvCache.disk": {"path": str(path), "maxSize": f"{MAX_MIB}Mi"}}


def _some_files(path, rng):
    return [file for file in sorted(path.glob(f"{FOLDER_NAME}/*/*.kv")) if rng.random() < 0.3]


async def corrupt(path, rng):
    for file in _some_files(path, rng):
        with contextlib.suppress(FileNotFoundError), file.open("r+b") as opened:
            opened.seek(rng.randint(0, max(0, os.fstat(opened.fileno()).st_size - 64)))
            opened.write(rng.randbytes(64))


async def truncate(path, rng):
    for file in _some_files(path, rng):
        with contextlib.suppress(FileNotFoundError):
            os.truncate(file, rng.randint(0, file.stat().st_size))


async def delete(path, rng):
    for file in [*_some_files(path, rng), path / FOLDER_NAME / "usage"]:
        file.unlink(missing_ok=True)


async def fill(path, rng):
    """As another model's worker would, with enough to push out every block."""
    folder, block = Folder(path, MAX_MIB << 20), memoryview(bytes(1 << 20))
    for _ in range(MAX_MIB // 4):
        with contextlib.suppress(OSError):
            await asyncio.to_thread(folder.write, {rng.randbytes(16): block for _ in range(4)})


async def hang(path, rng):
    """Holds the lock that every write needs."""
    with contextlib.suppress(OSError), (path / FOLDER_NAME / "usage").open() as usage:
        fcntl.flock(usage, fcntl.LOCK_EX | fcntl.LOCK_NB)
        await asyncio.sleep(rng.uniform(0.5, 3))


WEIGHTS = {corrupt: 4, truncate: 2, delete: 2, fill: 1, hang: 1}


async def inflict(path, rng, counts):
    (fault,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
    counts[f"{fault.__name__} disk"] += 1
    await fault(path, rng)


def counters(fleet):
    """Of the workers that are alive."""
    return {name: total(fleet, None, name) for name in _COUNTERS}
