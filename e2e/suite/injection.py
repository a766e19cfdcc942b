"""Mounts faults.py into a deployment's workers, and gives it orders."""

import contextlib
from pathlib import Path


def with_faults(deployment, spec, **container):
    source = Path(__file__).with_name("faults.py")
    deployment.kubectl("create", "configmap", "faults", f"--from-file=sitecustomize.py={source}")
    for role in ("prefill", "decode"):
        pod = spec[role]["template"]["spec"]
        pod["volumes"] = [{"name": "faults", "configMap": {"name": "faults"}}]
        pod["containers"][0] |= container | {
            "env": [{"name": "PYTHONPATH", "value": "/faults"}],
            "volumeMounts": [{"name": "faults", "mountPath": "/faults"}],
        }
    return spec


@contextlib.contextmanager
def ordered(cluster, fault, value=""):
    order = cluster.shared / "faults" / fault
    order.parent.mkdir(exist_ok=True)
    order.parent.chmod(0o777)
    draft = order.with_name("draft")  # No worker may read half an order.
    draft.write_text(str(value))
    draft.rename(order)
    try:
        yield
    finally:
        order.unlink(missing_ok=True)
