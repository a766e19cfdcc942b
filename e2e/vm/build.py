"""`python -m e2e.vm.build`: builds the two images and the guest, and makes a disk of each."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from e2e.harness.tools import REPO, installed_tools
from e2e.vm.buildah import Buildah

CACHE = (REPO / ".cache" / "vm").resolve()
GUEST = Path(__file__).with_name("guest")
SLIM_BASE = "docker.io/library/python:3.11-slim-bookworm"
TOOLCHAIN_BASE = "docker.io/library/python:3.11-bookworm"
DNS_PACKAGES = ("coredns=1.8.4",)
_PROGRAMS = {
    "buildah": "buildah",
    "ip": "iproute2",
    "mke2fs": "e2fsprogs",
    "mmdebstrap": "mmdebstrap",
    "qemu-system-x86_64": "qemu-system-x86",
}
_SLIM_PACKAGES = "ca-certificates,netbase,python-is-python3,python3-pip,python3-venv"
# How this machine reaches Debian's archive.
_APT_SETTINGS = ("Acquire::Check-Date", "Acquire::Check-Valid-Until", "Acquire::http::Proxy")
# The files are sparse, so spare room costs nothing.
_DISK_SIZE = "20G"


def _build_look_alike_bases(buildah: Buildah) -> None:
    """Debian with Debian's Python, under the names of Docker's images."""
    if buildah.image_id(SLIM_BASE) is None:
        tree = buildah.folder / "slim.tar"
        settings = subprocess.check_output(["apt-config", "dump", *_APT_SETTINGS], text=True)
        options = [f"--aptopt={setting}" for setting in settings.splitlines()]
        options += ["--variant=apt", f"--include={_SLIM_PACKAGES}", "--dpkgopt=force-unsafe-io"]
        subprocess.run(["mmdebstrap", *options, "bookworm", tree], check=True)
        with buildah.container("scratch") as container:
            buildah("add", container, tree, "/")
            buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
            buildah("commit", container, SLIM_BASE)
        tree.unlink()
    buildah.build(TOOLCHAIN_BASE, GUEST / "toolchain.Containerfile", GUEST)


def _torch_options() -> tuple[str, ...]:
    if index := os.environ.get("TORCH_INDEX_URL"):
        return (f"--build-arg=TORCH_INDEX_URL={index}",)
    wheel = Path(os.environ.get("TORCH_WHEEL", ""))
    if not wheel.is_file():
        sys.exit("Set TORCH_INDEX_URL to an index with PyTorch's CPU wheels, or TORCH_WHEEL to one")
    page = CACHE / "torch.html"
    page.write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    return (
        f"-v={page}:/run/index/torch/index.html:ro",
        f"-v={wheel.resolve()}:/run/index/torch/{wheel.name}:ro",
        "--build-arg=TORCH_INDEX_URL=file:///run/index",
    )


def _build_disk(buildah: Buildah, name: str, file: Path, context: Path, *options: str) -> None:
    """Leaves the image's files in CACHE/name/disk, and its configuration beside them."""
    image, folder = f"localhost/{name}:latest", CACHE / name
    buildah.build(image, file, context, *options)
    complete = folder / f"{buildah.image_id(image)}.complete"
    if complete.exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(buildah.config(image)))
    with buildah.container(image) as container:
        root = Path(buildah("mount", container))
        kind = ("-q", "-t", "ext4", "-O", "^has_journal", "-L", name)
        subprocess.run(["mke2fs", *kind, "-d", root, folder / "disk", _DISK_SIZE], check=True)
        if name == "guest":
            for path in ("vmlinuz", "initrd.img", "usr/bin/catatonit"):
                shutil.copy(root / path, folder)
    complete.touch()


def main() -> None:
    if os.geteuid() != 0:
        sys.exit("Run this as root: it builds images in a chroot, and makes a network namespace")
    if missing := [package for program, package in _PROGRAMS.items() if not shutil.which(program)]:
        sys.exit(f"Install Debian's {', '.join(missing)}")
    pull = bool(os.environ.get("PULL_BASES"))
    buildah = Buildah(CACHE / ("pulled" if pull else "look-alike"))
    buildah.folder.mkdir(parents=True, exist_ok=True)
    torch = _torch_options()
    installed_tools(DNS_PACKAGES)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not pull:
            _build_look_alike_bases(buildah)
        tools = f"--build-context=tools={installed_tools().resolve()}"
        _build_disk(buildah, "guest", GUEST / "Containerfile", GUEST, tools)
        _build_disk(buildah, "control", REPO / "Dockerfile.control", REPO)
        _build_disk(buildah, "worker", REPO / "Dockerfile.worker", REPO, "--target=cpu", *torch)


if __name__ == "__main__":
    main()
