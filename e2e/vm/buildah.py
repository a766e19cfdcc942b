"""Builds images with buildah, which needs no daemon, in a store of its own."""

import contextlib
import json
import os
import ssl
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from e2e.harness.api import Object


@dataclass(frozen=True)
class Buildah:
    folder: Path

    def __call__(self, *arguments: str | Path, quiet: bool = True) -> str:
        store = (f"--root={self.folder / 'store'}", f"--runroot={self.folder / 'run'}")
        command = ("buildah", *store, "--storage-driver=overlay", *arguments)
        stdout = subprocess.PIPE if quiet else None
        return (subprocess.run(command, check=True, stdout=stdout, text=True).stdout or "").strip()

    def image_id(self, name: str) -> str | None:
        for image in json.loads(self("images", "--json")) or []:
            if name in (image["names"] or ()):
                return str(image["id"])
        return None

    def config(self, name: str) -> Object:
        return dict(json.loads(self("inspect", "--type=image", name))["OCIv1"]["config"])

    def build(self, name: str, file: Path, context: Path, *options: str) -> None:
        """Steps whose inputs are unchanged come from the cache. The image that it replaces goes."""
        old = self.image_id(name)
        options += ("--layers", "--isolation=chroot", *self._installer_settings())
        self("build", f"--file={file}", f"--tag={name}", *options, context, quiet=False)
        if old not in (None, self.image_id(name)):
            self("rmi", "--force", old)

    def _installer_settings(self) -> tuple[str, ...]:
        """Has pip reach its index as it does on this machine, and leaves nothing in the image."""
        settings = self.folder / "pip.conf"
        settings.write_text("[global]\ncert = /run/ca.pem\ntimeout = 180\n")
        authorities = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
        index = ("--build-arg=PIP_INDEX_URL",) if "PIP_INDEX_URL" in os.environ else ()
        return (f"-v={settings}:/etc/pip.conf:ro", f"-v={authorities}:/run/ca.pem:ro", *index)

    @contextlib.contextmanager
    def container(self, image: str) -> Iterator[str]:
        container = self("from", image)
        try:
            yield container
        finally:
            self("rm", container)
