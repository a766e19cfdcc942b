"""The images as the guest's containerd imports them.

Unpacking gigabytes under emulation takes minutes. So each image keeps its own configuration, but
has one tiny layer, over which the guest mounts the disk that has the image's files.
"""

import hashlib
import io
import json
import tarfile

from e2e.harness.api import Object
from e2e.harness.chart import IMAGES
from e2e.vm.build import CACHE

DISKS = ("control", "worker")


def image_archive() -> bytes:
    """In the format of `docker save`."""
    pause = {"Entrypoint": ["/pause", "-P"], "User": "65535:65535"}
    images = {"pause:latest": (pause, {"pause": (CACHE / "guest" / "catatonit").read_bytes()})}
    for name in DISKS:
        config: Object = json.loads((CACHE / name / "config.json").read_text())
        images[IMAGES[name]] = (config, {"disk": name.encode()})

    files, manifest = {}, []
    for number, (tag, (config, content)) in enumerate(images.items()):
        layer_file, config_file = f"{number}/layer.tar", f"{number}.json"
        files[layer_file] = layer = _tar(content)
        root = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
        image = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": root}
        files[config_file] = json.dumps(image).encode()
        manifest.append({"Config": config_file, "RepoTags": [tag], "Layers": [layer_file]})
    return _tar(files | {"manifest.json": json.dumps(manifest).encode()})


def _tar(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
