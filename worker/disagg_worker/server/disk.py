"""Checks and opens each rank's disk agent, and carries the leader's calls to its followers'."""

import asyncio
import errno
import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from disagg_api.errors import ConfigError
from disagg_api.spec import seconds
from disagg_api.spec.disk import Disk
from disagg_api.v1 import ranks_pb2 as pb
from disagg_worker.executor.startup import ModelRunner
from disagg_worker.kv_disk.agent import DiskAgent, LocalDiskAgent, Threads
from disagg_worker.kv_disk.folder import Folder
from disagg_worker.kv_disk.ranks import BATCH_BYTES, DiskSetup
from disagg_worker.kv_disk.staging import DeviceStaging, HostStaging, Staging
from disagg_worker.kv_transfer.remote_agent import RemoteAgent

log = logging.getLogger(__name__)

# Rough figures, for a worker that has timed no prompt yet.
_ASSUMED_TOKEN_S = {"cpu": 2e-3, "cuda": 2e-4}
# Longer than this, the disk is slow or hung, and the worker starts all the same.
CHECK_LIMIT_S = 5.0
_NO_FOLDER = "give the path of a folder, or one where a folder can be made"
_NO_ACCESS = (
    "give user {user} write access (fsGroup does not reach most ReadWriteMany volumes), or "
    "choose another path"
)
# The faults of a wrong path. Others, such as a full disk, may pass, and only cost recomputes.
_FIXES: dict[int | None, str] = {
    errno.EROFS: "mount a writable volume there, or choose another path",
    **dict.fromkeys((errno.EACCES, errno.EPERM), _NO_ACCESS),
    **dict.fromkeys(
        (errno.ENOTDIR, errno.EEXIST, errno.ENOENT, errno.ELOOP, errno.ENAMETOOLONG), _NO_FOLDER
    ),
}


async def check_disk_path(disk: Disk | None) -> None:
    """Raises ConfigError if the tier could never work there."""
    if disk is None:
        return
    folder = Folder(Path(disk.folder), disk.max_bytes)
    try:
        await asyncio.wait_for(asyncio.to_thread(folder.check), CHECK_LIMIT_S)
    except OSError as error:  # The timeout is one too.
        why = error.strerror or f"no answer in {CHECK_LIMIT_S:g} s"
        fault = f"engine.kvCache.disk: cannot keep blocks in {disk.folder!r} ({why})"
        if fix := _FIXES.get(error.errno):
            raise ConfigError(f"{fault}; {fix.format(user=os.getuid())}") from error
        log.warning("%s; they are computed for as long as that lasts", fault)


def open_disk(disk: Disk | None, runner: ModelRunner, rank: int) -> DiskAgent | None:
    """Touches no file, so a disk that hangs cannot keep a worker from starting."""
    if disk is None:
        return None
    size = max(BATCH_BYTES, *runner.sizing.layout.ranks[rank].block_bytes)
    folder = Folder(Path(disk.folder), disk.max_bytes)
    return LocalDiskAgent(folder, _staging(runner, size), _staging(runner, size), Threads())


def _staging(runner: ModelRunner, size_bytes: int) -> Staging:
    if isinstance(runner.pool_bytes, memoryview):
        return HostStaging(runner.pool_bytes, size_bytes)
    from disagg_worker.executor.gpu_runner import GPUModelRunner  # It loads Triton.

    assert isinstance(runner, GPUModelRunner)
    return DeviceStaging(runner.pool_bytes, size_bytes, runner.device)


def disk_setup(
    disk: Disk | None, runner: ModelRunner, own: DiskAgent | None, followers: Sequence[RemoteAgent]
) -> DiskSetup | None:
    if disk is None or own is None:
        return None
    ops = runner.model.ops
    identity = {
        "fingerprint": runner.model.identity.fingerprint,
        "device": ops.device.type,
        "kernels": ops.backend.name,
        "operations": ops.kernel_names(),
    }
    agents: list[DiskAgent] = [own, *(partial(_call, follower) for follower in followers)]
    return DiskSetup(agents, identity, seconds(disk.max_delay), _ASSUMED_TOKEN_S[ops.device.type])


async def _call(follower: RemoteAgent, call: pb.DiskCall) -> pb.DiskReply:
    reply = await follower.start(pb.AgentCall(disk=call))
    return pb.DiskReply(error=reply.link_error) if reply.HasField("link_error") else reply.disk


async def answer_disk_call(
    agent: DiskAgent, call: pb.AgentCall, post: Callable[[pb.AgentReply], None]
) -> None:
    post(pb.AgentReply(number=call.number, disk=await agent(call.disk)))
