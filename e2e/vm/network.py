"""The network of the guest and the control plane, in a namespace that has nothing else."""

import socket
import subprocess

TAP = "guest"
HOST = "10.200.0.1"
GUEST = "10.200.0.2"
PODS = "10.200.1.0/24"
_PODS_AND_SERVICES = "10.200.0.0/16"


def create() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("the guest needs an empty network namespace: use `make e2e-vm`")
    commands = f"""
        link set lo up
        tuntap add {TAP} mode tap
        address add {HOST}/24 dev {TAP}
        link set {TAP} up
        route add {_PODS_AND_SERVICES} via {GUEST}
    """
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
