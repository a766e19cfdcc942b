"""A container without a container runtime: bubblewrap, with this checkout as every image.

The process is PID 1 of its own namespace, so nothing that it starts survives it, and it dies with
the test node. Its root is an empty tmpfs, so mount points leave no trace on the host. It has
the pod's user and group, and the image's /etc/passwd, but owns the files that the test's user owns.
"""

import asyncio
import contextlib
import json
import os
import re
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from e2e.harness.tools import REPO
from tests.support.earlier import python_path

# What Dockerfile.control and Dockerfile.worker set; e2e/images holds them to it.
IMAGE_ENTRYPOINT = ["disagg"]
IMAGE_USER = 65532
IMAGE_ENVIRONMENT = {"HOME": "/tmp", "PYTHONUNBUFFERED": "1"}
# Images with this tag run the source in that folder, and not the checkout's.
EARLIER_TAG, EARLIER_SOURCE = "earlier", REPO / ".cache/earlier"

_IMAGE_PATHS = (
    *("/bin", "/lib", "/lib64", "/sys", "/usr"),
    *("/etc/ld.so.cache", "/etc/resolv.conf", "/etc/ssl"),
    *(sys.base_prefix, sys.prefix, str(REPO)),
)
# On a loopback address a worker leaves TCP out of UCX, but pods share no memory and so need it.
_UCX_AS_BETWEEN_PODS = {"UCX_TLS": "^posix"}
# How this machine reaches the model hub.
_TRUST_VARIABLES = ("REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE")
_HUB_VARIABLES = ("HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT")


@dataclass(frozen=True)
class Mount:
    source: Path
    target: str
    writable: bool


@dataclass(frozen=True)
class Process:
    wrapper: asyncio.subprocess.Process
    pid: int | None

    def signal(self, number: int) -> None:
        if self.pid is not None and self.wrapper.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self, *, is_pid_1: bool) -> None:
        """Here it always is. Elsewhere SIGTERM would kill one that has no handler for it."""
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{self.pid}/status").read_text()
            (caught,) = re.findall(r"SigCgt:\s*(\w+)", status)
            has_handler = int(caught, 16) >> (signal.SIGTERM - 1) & 1
            self.signal(signal.SIGTERM if is_pid_1 or has_handler else signal.SIGKILL)


@dataclass(frozen=True)
class Sandbox:
    bwrap: Path
    hostname: str
    user: int
    group: int
    read_only_root: bool
    mounts: list[Mount]
    environment: dict[str, str]
    log: Path

    async def start(self, command: list[str]) -> Process:
        info, info_writer = os.pipe()
        with self.log.open("ab") as log, os.fdopen(info) as reader:
            wrapper = await asyncio.create_subprocess_exec(
                self.bwrap,
                *("--info-fd", str(info_writer), *self._options(), "--", *command),
                env=_image_environment() | self.environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[info_writer],
            )
            os.close(info_writer)
            started = await asyncio.to_thread(reader.read)
        return Process(wrapper, json.loads(started)["child-pid"] if started else None)

    def _options(self) -> list[str]:
        options = ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        options += ["--as-pid-1", "--die-with-parent", "--cap-drop", "ALL", "--chdir", "/"]
        options += ["--uid", str(self.user), "--gid", str(self.group), "--hostname", self.hostname]
        options += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp"]
        for mount in sorted([*_image_mounts(), *self.mounts], key=lambda mount: mount.target):
            options += ["--bind" if mount.writable else "--ro-bind", str(mount.source)]
            options += [mount.target]
        return [*options, "--remount-ro", "/"] if self.read_only_root else options


def as_image(image: str, environment: dict[str, str]) -> dict[str, str]:
    # The checkout is named too, as the environment may have been installed from another.
    source = EARLIER_SOURCE if image.endswith(f":{EARLIER_TAG}") else REPO
    paths = filter(None, [python_path(source), environment.get("PYTHONPATH")])
    return environment | {"PYTHONPATH": os.pathsep.join(paths)}


def _from_host(names: tuple[str, ...]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _image_environment() -> dict[str, str]:
    path = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    hub = _from_host(_TRUST_VARIABLES + _HUB_VARIABLES)
    return IMAGE_ENVIRONMENT | _UCX_AS_BETWEEN_PODS | path | hub


def _image_mounts() -> list[Mount]:
    paths = {Path(path) for path in (*_IMAGE_PATHS, *_from_host(_TRUST_VARIABLES).values())}
    outermost = [path for path in paths if path.exists() and paths.isdisjoint(path.parents)]
    users = Mount(Path(__file__).with_name("passwd"), "/etc/passwd", writable=False)
    return [users, *(Mount(path, str(path), writable=False) for path in outermost)]
