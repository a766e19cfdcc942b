"""The programs and the LeaderWorkerSet release that the suite needs, pinned and cached."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import urllib.request
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
CACHE = REPO / ".cache" / "e2e"
PACKAGES = (
    "bubblewrap=0.11.1",
    "etcd=3.4.16",
    "kubernetes-client=1.34.3",
    "kubernetes-helm=4.2.0",
    "kubernetes-server=1.34.3",
    "prometheus=2.34.0",
    "seaweedfs=4.18",
)
LWS_VERSION = "v0.10.0"
LWS_RELEASE = (
    f"https://github.com/kubernetes-sigs/lws/releases/download/{LWS_VERSION}/manifests.yaml"
)


def installed_tools(packages: tuple[str, ...] = PACKAGES) -> Path:
    """The folder of the programs in `packages`, which the first call installs."""
    prefix = CACHE / f"tools-{hashlib.sha256(' '.join(packages).encode()).hexdigest()[:8]}"
    complete = prefix / ".complete"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            _install(prefix, packages)
            complete.touch()
    return prefix / "bin"


def _install(prefix: Path, packages: tuple[str, ...]) -> None:
    if shutil.which("micromamba") is None:
        raise RuntimeError(
            "micromamba is not on PATH. Install it: the suite uses it to put "
            f"{', '.join(packages)} from conda-forge into {CACHE}"
        )
    shutil.rmtree(prefix, ignore_errors=True)
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(prefix)]
    subprocess.run([*create, "--override-channels", "-c", "conda-forge", *packages], check=True)


def lws_release() -> Path:
    """The upstream manifests: CRD, controller and webhooks."""
    path = CACHE / f"lws-{LWS_VERSION}.yaml"
    if not path.exists():
        try:
            with urllib.request.urlopen(LWS_RELEASE, timeout=60) as response:
                manifests = response.read()
        except OSError as error:
            raise RuntimeError(
                f"cannot download {LWS_RELEASE}: {error}. "
                "For `make e2e`, set LWS_CRD to a file with the LeaderWorkerSet CRD"
            ) from error
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_bytes(manifests)
    return path


def lws_crd_file() -> Path:
    """A file that has the LeaderWorkerSet CRD among its documents."""
    given = os.environ.get("LWS_CRD")
    if not given:
        return lws_release()
    if not Path(given).is_file():
        raise RuntimeError(f"LWS_CRD: {given} is not a file; give the LeaderWorkerSet CRD's path")
    return Path(given)
