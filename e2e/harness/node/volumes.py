"""A pod's volumes, as folders on the host."""

from pathlib import Path

from e2e.harness.api import Api, Object, path_of
from e2e.harness.node.environment import ContainerConfigError, field_of, read_data
from e2e.harness.node.sandbox import Mount


async def mounts(api: Api, pod: Object, container: Object, folder: Path) -> list[Mount]:
    volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
    result = []
    for mount in container.get("volumeMounts", []):
        source, writable = await _prepare(api, pod, volumes[mount["name"]], folder / mount["name"])
        writable = writable and not mount.get("readOnly")
        result.append(Mount(source / mount.get("subPath", ""), mount["mountPath"], writable))
    return result


async def _prepare(api: Api, pod: Object, volume: Object, folder: Path) -> tuple[Path, bool]:
    """The volume's folder, and whether it may be written."""
    if "persistentVolumeClaim" in volume:
        volume = await _claimed(api, pod, volume["persistentVolumeClaim"]["claimName"])
    if "hostPath" in volume:
        return Path(volume["hostPath"]["path"]), True
    folder.mkdir(parents=True, exist_ok=True)
    if "emptyDir" in volume:
        return folder, True
    for source in volume["projected"]["sources"] if "projected" in volume else [volume]:
        for name, content in (await _files(api, pod, source)).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    return folder, False


async def _claimed(api: Api, pod: Object, name: str) -> Object:
    claims = f"/api/v1/namespaces/{pod['metadata']['namespace']}/persistentvolumeclaims"
    bound_to = (await api.request("GET", f"{claims}/{name}"))["spec"]["volumeName"]
    return dict((await api.request("GET", f"/api/v1/persistentvolumes/{bound_to}"))["spec"])


async def _files(api: Api, pod: Object, source: Object) -> dict[str, bytes]:
    if token := source.get("serviceAccountToken"):
        return {token["path"]: await _token(api, pod, token["expirationSeconds"])}
    if fields := source.get("downwardAPI"):
        return {
            item["path"]: field_of(pod, item["fieldRef"]["fieldPath"]).encode()
            for item in fields["items"]
        }
    for kind, plural in (("configMap", "configmaps"), ("secret", "secrets")):
        if reference := source.get(kind):
            name = reference.get("secretName") or reference["name"]
            data = await read_data(api, pod, plural, name, reference.get("optional", False))
            chosen = {item["path"]: data[item["key"]] for item in reference.get("items", [])}
            return chosen or data
    raise ContainerConfigError(f"the test node has no volume like {source}")


async def _token(api: Api, pod: Object, lifetime_s: int) -> bytes:
    meta = pod["metadata"]
    account = {"namespace": meta["namespace"], "name": pod["spec"]["serviceAccountName"]}
    path = path_of({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account})
    bound_to = {"apiVersion": "v1", "kind": "Pod", "name": meta["name"], "uid": meta["uid"]}
    request = {"spec": {"expirationSeconds": lifetime_s, "boundObjectRef": bound_to}}
    return str((await api.request("POST", f"{path}/token", request))["status"]["token"]).encode()
