"""How the spec's `security` section reaches pods: as mounted Secrets, and paths to them."""

from typing import Literal

from disagg_api.kubernetes import Object
from disagg_api.spec import Spec

# Mounted whole, since the kubelet never renews a `subPath`.
_FOLDER = "/etc/disagg-security"
_VOLUMES = {
    "router": {"apiKeys": "api-keys", "tls": "tls", "mutualTls": "mutual-tls"},
    "worker": {"mutualTls": "mutual-tls"},
}
# For the pod's fsGroup.
_GROUP_MAY_READ = 0o440

Reader = Literal["router", "worker"]


def security_config(spec: Spec, reader: Reader) -> Object:
    """The reader's part of the spec, with each Secret replaced by where it is mounted."""
    section = {
        field: source | {"path": f"{_FOLDER}/{_VOLUMES[reader][field]}"}
        if "secret" in source
        else source
        for field, source in _sources(spec, reader).items()
    }
    return {"security": section} if section else {}


def mounted_secrets(spec: Spec, reader: Reader) -> Object:
    """To merge into the reader's pod spec."""
    secrets = {
        _VOLUMES[reader][field]: source["secret"]
        for field, source in _sources(spec, reader).items()
        if "secret" in source
    }
    mounts = [{"name": n, "mountPath": f"{_FOLDER}/{n}", "readOnly": True} for n in secrets]
    volumes = [
        {"name": name, "secret": {"secretName": secret, "defaultMode": _GROUP_MAY_READ}}
        for name, secret in secrets.items()
    ]
    return {"containers": [{"name": reader, "volumeMounts": mounts}], "volumes": volumes}


def _sources(spec: Spec, reader: Reader) -> dict[str, Object]:
    given = spec.security.model_dump(by_alias=True, exclude_defaults=True)
    return {field: source for field, source in given.items() if field in _VOLUMES[reader]}
