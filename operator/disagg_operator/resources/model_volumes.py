"""The volumes that hold a model's files, and the room that a download needs on a node."""

from pathlib import PurePosixPath

from disagg_api.errors import ConfigError
from disagg_api.kubernetes import Object
from disagg_api.spec import Model, RoleName, Spec
from disagg_operator.resources.configs import Reader

MODELS_FOLDER = "/models"
IMAGE_FOLDER = "/weights"
# The operator never sees the checkpoint. This is the most that GKE Autopilot gives a plain pod.
_CPU_DISK_GIB = 10
# Enough for an 8B model in 16 bits, and little enough for a default boot disk. It does not grow
# with the GPUs: too high a guess leaves a pod with no node, and the worker checks its real need.
_GPU_DISK_GIB = 20


def check(model: Model) -> None:
    if model.cache and model.volume:
        raise ConfigError(
            "spec.model.volume: downloads go to model.cache, so this would be unused; remove one"
        )
    if model.image and not PurePosixPath(model.name).is_relative_to(IMAGE_FOLDER):
        raise ConfigError(
            f"spec.model.name: model.image is mounted at {IMAGE_FOLDER}; name that folder, or the "
            "one below it that has config.json, and give clients' name in model.servedName"
        )


def mounted(model: Model, reader: Reader) -> Object:
    """Returns the volumes and mounts, to merge into the reader's pod spec."""
    volumes = [{"name": "models", **_download_volume(model, reader)}]
    mounts: list[Object] = [{"name": "models", "mountPath": MODELS_FOLDER}]
    if model.image:
        volumes.append({"name": "weights", "image": {"reference": model.image}})
        mounts.append({"name": "weights", "mountPath": IMAGE_FOLDER, "readOnly": True})
    return {"containers": [{"name": reader, "volumeMounts": mounts}], "volumes": volumes}


def _download_volume(model: Model, reader: Reader) -> Object:
    if model.cache:
        return {"persistentVolumeClaim": {"claimName": model.cache.claim_name}}
    # A router fetches only the tokenizer.
    if reader == "router" or not (model.volume and model.volume.storage_class_name):
        return {"emptyDir": {}}
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": model.volume.storage_class_name,
        "resources": {"requests": {"storage": model.volume.size}},
    }
    return {"ephemeral": {"volumeClaimTemplate": {"spec": claim}}}


def disk_request(spec: Spec, name: RoleName, pod: Object) -> dict[str, str]:
    """Returns the request for what a worker's finished pod spec downloads onto its node's disk."""
    models: Object = next((each for each in pod.get("volumes", ()) if each["name"] == "models"), {})
    if models.get("emptyDir") is None or models["emptyDir"].get("medium"):
        return {}
    if spec.model.volume:
        return {"ephemeral-storage": spec.model.volume.size}
    sources = filter(None, (spec.model.name, spec.engine_for(name).speculation.model))
    if all(source.startswith("/") for source in sources):
        return {}
    size_gib = _GPU_DISK_GIB if spec.device_for(name) == "cuda" else _CPU_DISK_GIB
    return {"ephemeral-storage": f"{size_gib}Gi"}
