"""The volume of the KV cache's disk tier."""

from disagg_api.kubernetes import Object
from disagg_api.spec.disk import Disk


def disk_volume(disk: Disk | None) -> Object:
    """Returns a part of a worker's pod spec. Without a claim, the user's template mounts one."""
    if disk is None or disk.claim_name is None:
        return {}
    mount = {"name": "kv-cache", "mountPath": disk.folder}
    return {
        "containers": [{"name": "worker", "volumeMounts": [mount]}],
        "volumes": [{"name": "kv-cache", "persistentVolumeClaim": {"claimName": disk.claim_name}}],
    }
