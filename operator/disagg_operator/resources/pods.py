"""The pod templates of workers and routers.

Nothing that a user wrote goes into an argument or a label: it reaches the process in the mounted
spec, where the kubelet expands no `$(VARIABLE)`.
"""

import math

from disagg_api.errors import ConfigError
from disagg_api.kubernetes import (
    DISK_LIMIT_VARIABLE,
    ROUTER_PAUSE_S,
    ROUTER_READY_PATH,
    WORKER_GRPC_PORT,
    Object,
)
from disagg_api.rpc import TOKEN_VARIABLE
from disagg_api.spec import GROUP, Model, RoleName, Spec, seconds
from disagg_operator.resources import model_volumes
from disagg_operator.resources.configs import Reader, mounted_secrets
from disagg_operator.resources.disk import disk_volume
from disagg_operator.resources.owner import Owner
from disagg_operator.resources.template import merge
from disagg_operator.settings import Settings

# Always plain HTTP. With TLS it keeps the probes and metrics, and the API moves to the other.
ROUTER_PORT = 8000
ROUTER_TLS_PORT = 8443
WORKER_HTTP_PORT = 9001
CONFIG_FILE = "spec.json"
TOKEN_KEY = "token"

_CONFIG_FOLDER = "/etc/disagg"
_COMMON_ARGS = (
    "-f",
    f"{_CONFIG_FOLDER}/{CONFIG_FILE}",
    "--termination-log",
    "/dev/termination-log",
)
_FIXED_USER = dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), 65532)
# For a process to hand back what is left after its drain, and to exit.
_EXIT_S = 10
# A GPU's rank launches kernels, polls UCX and runs NCCL's proxy, and a late one holds up the rest.
_RANK_MILLICORES = {"cpu": 500, "cuda": 3000}
# Enough for torch and, on the CPU, a small model with its pool. CUDA's libraries take more.
_RANK_MEMORY_GIB = {"cpu": 2, "cuda": 8}
# `make bench ARGS=isolation` checks that the router fits, at the default router.maxBodyBytes.
ROUTER_MEMORY_MIB = 512
_ROUTER_REQUESTS = {"cpu": "100m", "memory": f"{ROUTER_MEMORY_MIB}Mi"}
# Workers are dialled by pod address, on ports that they pick, which a mesh's strict mTLS refuses.
# A proxy would also slow every hand-off, and its restart would restart a whole group.
_NO_MESH_LABELS = {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"}
_NO_MESH_ANNOTATIONS = {"linkerd.io/inject": "disabled"}
# Routers stay in a mesh for their clients, and go round it to the workers.
_ROUTER_ANNOTATIONS = {"traffic.sidecar.istio.io/excludeOutboundPorts": str(WORKER_GRPC_PORT)}


def token_secret_name(owner: Owner) -> str:
    return owner.child_name("worker-token")


def api_port(spec: Spec) -> tuple[str, int]:
    """Returns the API port's name, which is also its URL scheme, and its number."""
    return ("https", ROUTER_TLS_PORT) if spec.security.tls else ("http", ROUTER_PORT)


def worker_template(
    owner: Owner,
    spec: Spec,
    name: RoleName,
    settings: Settings,
    *,
    labels: dict[str, str],
    config_map: str,
) -> Object:
    """Builds the template of every pod in a group. LeaderWorkerSet's variables give the rank."""
    role, device = spec.role(name), spec.device_for(name)
    on_gpu, ranks = device == "cuda", role.ranks_per_pod
    container: Object = {
        "name": "worker",
        "image": settings.cuda_worker_image if on_gpu else settings.worker_image,
        "args": [
            *("worker", "--role", name, *_COMMON_ARGS, "--host", "$(POD_IP)"),
            *("--port", str(WORKER_GRPC_PORT), "--http-port", str(WORKER_HTTP_PORT)),
        ],
        "ports": [_port("grpc", WORKER_GRPC_PORT), _port("http", WORKER_HTTP_PORT)],
        "readinessProbe": _probe("/readyz", period_s=2, failures=3),
        # A worker that fails this has nothing to drain, and may be too stuck to hear SIGTERM.
        "livenessProbe": {"terminationGracePeriodSeconds": _EXIT_S},
        # UCX and NCCL pass data within a pod through it, and the default has only 64 MiB.
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    if on_gpu and not role.asks_for_gpu:
        container["resources"] = {"limits": {"nvidia.com/gpu": str(ranks)}}
    engine = spec.engine_for(name)
    pod = {
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": _grace_s(engine.drain_timeout, engine.max_drain_timeout),
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    pod = merge(pod, disk_volume(engine.kv_cache.disk), "")
    common = _common_pod(owner, spec, settings, "worker", config_map)
    metadata = {"labels": labels | _NO_MESH_LABELS, "annotations": dict(_NO_MESH_ANNOTATIONS)}
    ours = {"metadata": metadata, "spec": merge(common, pod, "")}
    template, worker = _customized(ours, role.template, f"spec.{name}.template")
    disk = model_volumes.disk_request(spec, name, template["spec"])
    _add_requests(worker, _rank_requests(spec, name) | disk)
    if disk:
        # The limit may be added at admission, as on Autopilot. With none, this is the node's disk.
        limit = {"resourceFieldRef": {"resource": "limits.ephemeral-storage", "divisor": "1"}}
        if all(each["name"] != DISK_LIMIT_VARIABLE for each in worker.setdefault("env", [])):
            worker["env"].append({"name": DISK_LIMIT_VARIABLE, "valueFrom": limit})
    if role.nodes > 1 and not template["spec"].get("hostPID"):
        # A group is deleted just as its containers restart. PID 1 would ignore a SIGTERM that comes
        # before Python has started, and hold the group's place for the whole grace period.
        template["spec"].setdefault("shareProcessNamespace", True)
    return template


def _rank_requests(spec: Spec, name: RoleName) -> dict[str, str]:
    ranks, device = spec.role(name).ranks_per_pod, spec.device_for(name)
    # CPU threads wait for each other at every kernel, so each needs a core of its own.
    threads = (spec.engine_for(name).threads or 0) if device == "cpu" else 0
    return {
        "cpu": f"{max(ranks * _RANK_MILLICORES[device], threads * 1000)}m",
        "memory": f"{ranks * _RANK_MEMORY_GIB[device]}Gi",
    }


def router_template(
    owner: Owner,
    spec: Spec,
    settings: Settings,
    *,
    labels: dict[str, str],
    config_map: str,
    workers: dict[str, str],
) -> Object:
    """Builds the router's pod template. `workers` is the label selector for its worker pods."""
    selector = ",".join(f"{label}={value}" for label, value in workers.items())
    scheme, port = api_port(spec)
    ports = {"http": ROUTER_PORT, scheme: port}
    container = {
        "name": "router",
        "image": settings.control_image,
        "args": [
            # Not just the pod's address: `kubectl port-forward` dials localhost.
            *("router", *_COMMON_ARGS, "--host", "0.0.0.0", "--port", str(port)),
            *(("--http-port", str(ROUTER_PORT)) if spec.security.tls else ()),
            *("--pods", selector, "--namespace", owner.namespace),
        ],
        "ports": [_port(*each) for each in ports.items()],
        "readinessProbe": _probe(ROUTER_READY_PATH, period_s=2, failures=3),
    }
    grace_s = _grace_s(spec.router.drain_timeout, spec.router.max_drain_timeout)
    pod = {
        "serviceAccountName": settings.router_service_account or owner.child_name("router"),
        "automountServiceAccountToken": True,
        "terminationGracePeriodSeconds": ROUTER_PAUSE_S + grace_s,
        "containers": [container],
    }
    common = _common_pod(owner, spec, settings, "router", config_map)
    metadata = {"labels": labels, "annotations": dict(_ROUTER_ANNOTATIONS)}
    ours = {"metadata": metadata, "spec": merge(common, pod, "")}
    template, router = _customized(ours, spec.router.template, "spec.router.template")
    _add_requests(router, _ROUTER_REQUESTS)
    return template


def _common_pod(
    owner: Owner, spec: Spec, settings: Settings, container_name: Reader, config_map: str
) -> Object:
    container = {
        "name": container_name,
        "imagePullPolicy": settings.image_pull_policy,
        "command": ["disagg"],
        "env": _environment(owner, spec.model),
        # /livez answers while the model loads, so only Python's imports have to fit in here.
        "startupProbe": _probe("/livez", period_s=2, failures=300),
        "livenessProbe": _probe("/livez", period_s=5, failures=3),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [
            {"name": "config", "mountPath": _CONFIG_FOLDER, "readOnly": True},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    }
    pod: Object = {
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            **({} if settings.openshift else _FIXED_USER),
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [
            {"name": "config", "configMap": {"name": config_map}},
            {"name": "tmp", "emptyDir": {}},
        ],
    }
    if settings.image_pull_secrets:
        pod["imagePullSecrets"] = [{"name": name} for name in settings.image_pull_secrets]
    pod = merge(pod, model_volumes.mounted(spec.model, container_name), "")
    return merge(pod, mounted_secrets(spec, container_name), "")


def _environment(owner: Owner, model: Model) -> list[Object]:
    variables: list[Object] = [
        {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "HOME", "value": "/tmp"},
        {"name": "HF_HOME", "value": f"{model_volumes.MODELS_FOLDER}/huggingface"},
        _from_secret(TOKEN_VARIABLE, token_secret_name(owner), TOKEN_KEY),
    ]
    if secret := model.token_secret:
        variables.append(_from_secret("HF_TOKEN", secret.name, secret.key))
    return variables


def _from_secret(variable: str, secret: str, key: str) -> Object:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def _port(name: str, number: int) -> Object:
    return {"name": name, "containerPort": number, "protocol": "TCP"}


def _probe(path: str, *, period_s: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period_s,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _grace_s(*drain_limits: str) -> int:
    return math.ceil(max(map(seconds, drain_limits))) + _EXIT_S


def _customized(ours: Object, template: Object, path: str) -> tuple[Object, Object]:
    """Returns the merged template, and our container in it."""
    if stray := sorted(map(str, template.keys() - {"metadata", "spec"})):
        raise ConfigError(f"{path}.{stray[0]}: put it under `spec` or `metadata`, as in a Pod")
    main = ours["spec"]["containers"][0]
    result = merge(ours, template, path)
    _check_labels(ours, result, path)
    return result, _main_container(result, main["name"], path)


def _check_labels(ours: Object, result: Object, path: str) -> None:
    labels = result.get("metadata", {}).get("labels", {})
    for label, value in ours["metadata"]["labels"].items():
        if label.startswith(GROUP) and labels.get(label) != value:
            raise ConfigError(f"{path}.metadata.labels: the operator sets {label}; leave it out")


def _main_container(template: Object, name: str, path: str) -> Object:
    containers: dict[str, Object] = {
        container["name"]: container for container in template.get("spec", {}).get("containers", ())
    }
    if name not in containers:
        raise ConfigError(f"{path}.spec.containers: the container `{name}` must stay")
    for other, container in containers.items():
        if "image" not in container:
            raise ConfigError(
                f"{path}.spec.containers: `{other}` has no image. To change the operator's "
                f"container, name it `{name}`; to add a container, give its image"
            )
    return containers[name]


def _add_requests(container: Object, defaults: dict[str, str]) -> None:
    """Adds default requests, except where the user set a limit, which a default could exceed."""
    resources = container.get("resources", {})
    limits, requests = resources.get("limits") or {}, resources.get("requests") or {}
    requests = {name: amount for name, amount in defaults.items() if name not in limits} | requests
    chosen = resources | {"requests": requests, "limits": limits}
    container["resources"] = {field: value for field, value in chosen.items() if value}
