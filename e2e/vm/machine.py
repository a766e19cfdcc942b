"""The QEMU guest: what it reads as it boots, and the command that runs it."""

import json
import shlex
import shutil
from pathlib import Path

from e2e.harness.access import Access
from e2e.harness.daemon import Daemon
from e2e.vm import network
from e2e.vm.archive import DISKS, image_archive
from e2e.vm.build import CACHE, GUEST

# The guest's clock advances a nanosecond for each instruction, and in real time when it is idle. So
# it is the same slow node however busy the host is. On the host's clock, a kubelet's periodic work
# can leave nothing for the pods.
_CLOCK = "shift=0,sleep=on"
_MEMORY = "8G"
# Without the features that are slower emulated than absent.
_CPU = "max,la57=off,erms=off,fsrm=off"
_KERNEL_ARGUMENTS = (
    "root=/dev/vda rw init=/boot/init console=ttyS0 quiet panic=-1 "
    # These cost much under emulation, or take a slow machine for a broken one.
    "mitigations=off cryptomgr.notests init_on_alloc=0 no_timer_check nowatchdog tsc=reliable "
    "norandmaps"
)
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    # Only the test's own processes can reach it.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDomain": "cluster.local",
    "clusterDNS": [network.HOST],
    # No image could be pulled again.
    "imageGCHighThresholdPercent": 100,
}
_CNI = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "isDefaultGateway": True,
            "hairpinMode": True,
            "ipam": {"type": "host-local", "subnet": network.PODS},
        }
    ],
}


def guest(access: Access, shared: Path) -> Daemon:
    """The guest writes its logs to `node` in the cluster's folder. Its disk forgets each run."""
    folder, files = access.folder / "node", CACHE / "guest"
    _fill(folder, access, shared)
    options: list[str | Path] = ["-nodefaults", "-no-reboot", "-display", "none"]
    options += ["-accel", "tcg", "-cpu", _CPU, "-icount", _CLOCK, "-m", _MEMORY]
    options += ["-kernel", files / "vmlinuz", "-initrd", files / "initrd.img"]
    options += ["-append", _KERNEL_ARGUMENTS, "-serial", "stdio", "-device", "virtio-rng"]
    options += ["-nic", f"tap,ifname={network.TAP},script=no,downscript=no,model=virtio-net-pci"]
    options += ["-drive", f"file={files / 'disk'},format=raw,if=virtio,snapshot=on"]
    for name in DISKS:
        options += ["-drive", f"file={CACHE / name / 'disk'},format=raw,if=virtio,readonly=on"]
    for tag, path in {"node": folder, "shared": shared}.items():
        options += ["-virtfs", f"local,path={path},mount_tag={tag},security_model=none"]
    return Daemon(access.folder / "guest.log", "qemu-system-x86_64", *options)


def _fill(folder: Path, access: Access, shared: Path) -> None:
    (folder / "cni").mkdir(parents=True)
    for source in (GUEST / "boot.sh", GUEST / "containerd.toml", access.ca):
        shutil.copy(source, folder)
    settings = {
        "HOST": network.HOST,
        "ADDRESS": network.GUEST,
        "PODS": network.PODS,
        "SHARED": str(shared),
    }
    files = {
        "settings": "".join(f"{name}={shlex.quote(value)}\n" for name, value in settings.items()),
        "kubeconfig": access.kubeconfig.read_text().replace(str(access.ca), access.ca.name),
        "kubelet.json": json.dumps(_KUBELET),
        "cni/pods.conflist": json.dumps(_CNI),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "images.tar").write_bytes(image_archive())
