"""The parts of a spec that pods get to see.

Each holds only what its reader needs, so that a change to the rest restarts nothing. Defaults are
left out, so a release that adds a field changes no hash.
"""

from typing import Literal

from disagg_api.kubernetes import Object
from disagg_api.spec import ROLES, Model, Section, Spec
from disagg_operator.resources.owner import digest

# Secrets are mounted whole, since the kubelet never renews a `subPath`.
_FOLDER = "/etc/disagg-security"
_VOLUMES = {
    "router": {"apiKeys": "api-keys", "tls": "tls", "mutualTls": "mutual-tls"},
    "worker": {"mutualTls": "mutual-tls"},
}
# For the pod's fsGroup.
_GROUP_MAY_READ = 0o440

Reader = Literal["router", "worker"]
# Listed by exclusion, so that a new field of the model is included by default.
_FOR_ROUTERS = {"served_name", "adapters"}
_MODEL_FILES = Model.model_fields.keys() - {*_FOR_ROUTERS, "token_secret", "cache", "volume"}
_FOR_ALL = {"tracing", "peer_timeout"}
_DRAFTER = {"method", "model", "revision"}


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
    """Returns the security Secrets' volumes and mounts, to merge into the reader's pod spec."""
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


def worker_config(spec: Spec) -> Object:
    config = {"model": _changed(spec.model, only=_MODEL_FILES)}
    if spec.model.adapters is not None:
        # Workers only keep room for adapters. A router names one with each request.
        config["model"]["adapters"] = []
    for name in ROLES:
        engine = _changed(spec.engine_for(name))
        # The template, from which `auto` is decided, is not passed on.
        if spec.device_for(name) == "cuda":
            engine["device"] = "cuda"
        config[name] = _changed(spec.role(name), only={"parallel", "nodes"}) | {"engine": engine}
    if spec.prefill.replicas == 0 and not _is_valid(config):
        # Only then, so that turning prefill off does not otherwise replace the decode workers.
        config["prefill"]["replicas"] = 0
    return config | _changed(spec, only=_FOR_ALL) | security_config(spec, "worker")


def _is_valid(config: Object) -> bool:
    try:
        Spec.model_validate(config)
    except ValueError:
        return False
    return True


def router_config(spec: Spec) -> Object:
    config: Object = {
        "model": _changed(spec.model, only=_MODEL_FILES | _FOR_ROUTERS),
        "prefill": {"replicas": int(is_split(spec))},
        "router": _changed(spec.router, without={"replicas", "template"}),
        **security_config(spec, "router"),
    } | _changed(spec, only=_FOR_ALL)
    if spec.on_demand:
        config["router"]["onDemand"] = spec.on_demand
        # With no worker to tell it the limit.
        config["engine"] = _changed(spec.engine_for("decode"), only={"max_seq_len"})
    return config


def is_split(spec: Spec) -> bool:
    """Whether routers expect prefill workers. Parking both roles at 0 does not change that."""
    return spec.prefill.replicas > 0 or spec.decode.replicas == 0


def model_hash(spec: Spec) -> str:
    """Hashes what must be equal for workers to share a router's tokenizer and exchange KV."""
    engine = spec.engine_for("decode")
    model = _changed(spec.model, only={*_MODEL_FILES, "cache"})
    # A drafter's KV travels with the model's, and so is in the workers' fingerprint.
    drafter = engine.speculation.has_caches and _changed(engine.speculation, only=_DRAFTER)
    # Pods with different mutual TLS settings cannot connect.
    trust = security_config(spec, "worker")
    return digest([model, engine.transport, engine.kv_cache.dtype, drafter, trust])


def _changed(
    section: Section, *, only: set[str] | None = None, without: set[str] | None = None
) -> Object:
    fields = section.model_dump(
        mode="json", by_alias=True, exclude_defaults=True, include=only, exclude=without
    )
    # A section is "changed" when it merely spells out its defaults, as the API server does.
    return {field: value for field, value in fields.items() if value != {}}
