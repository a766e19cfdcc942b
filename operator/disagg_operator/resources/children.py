"""Renders the objects that a spec asks for, in their steady state after any rollout."""

import json
from dataclasses import dataclass

from disagg_api.kubernetes import MODEL_LABEL, REVISION_LABEL, ROLE_LABEL, Object
from disagg_api.spec import GROUP, ROLES, RoleName, Spec, merged
from disagg_operator.resources import configs, kinds, model_volumes, pods
from disagg_operator.resources.owner import Owner, digest
from disagg_operator.settings import Settings

ROUTER = "router"
COMPONENTS = (*ROLES, ROUTER)
# On a router that cannot serve without a prefill worker, which therefore has to outlive it.
NEEDS_PREFILL_LABEL = f"{GROUP}/needs-prefill"


@dataclass(frozen=True)
class Children:
    revision: str
    router_revision: str
    model: str
    url: str
    # Objects that all revisions share. The Secret has no data: the token is added on creation.
    shared: list[Object]
    scalers: dict[RoleName, Object]
    worker_config: Object
    worker_sets: dict[RoleName, Object]
    router_config: Object
    router: Object
    # The roles whose workers a request starts. A parked deployment has none.
    on_demand: list[RoleName]

    def in_order(self) -> list[Object]:
        """Returns all objects in dependency order."""
        workers = [self.worker_config, *self.worker_sets.values()]
        return [*self.shared, *self.scalers.values(), *workers, self.router_config, self.router]


def render(owner: Owner, spec: Spec, settings: Settings) -> Children:
    """Raises ConfigError for a template that cannot be merged, or volumes that cannot work."""
    model_volumes.check(spec.model)
    model = configs.model_hash(spec)
    for_workers, for_router = configs.worker_config(spec), configs.router_config(spec)

    def worker_sets(revision: str) -> dict[RoleName, Object]:
        return {role: _worker_set(owner, spec, role, settings, model, revision) for role in ROLES}

    def router(revision: str) -> Object:
        return _router(owner, spec, settings, model, revision)

    # A revision is a hash of all that its pods are made from, bar the revision itself.
    groups = [each["spec"]["leaderWorkerTemplate"] for each in worker_sets("").values()]
    # A set's metadata counts too: Kueue refuses a new queue for a running set, and for a new
    # topology LeaderWorkerSet would restart the groups by itself.
    metadata = [_user_metadata(spec, role) for role in ROLES]
    revision = digest([for_workers, groups, metadata])
    router_revision = digest([for_router, router("")["spec"]["template"]])
    scheme, port = pods.api_port(spec)
    return Children(
        revision=revision,
        router_revision=router_revision,
        model=model,
        url=f"{scheme}://{owner.name}.{owner.namespace}.svc:{port}/v1",
        shared=_shared(owner, spec, settings),
        scalers={role: _scaler(owner, spec, role) for role in ROLES},
        worker_config=_config_map(owner, "workers", revision, for_workers),
        worker_sets=worker_sets(revision),
        router_config=_config_map(owner, ROUTER, router_revision, for_router),
        router=router(router_revision),
        on_demand=spec.on_demand if spec.decode.replicas else [],
    )


def _labels(owner: Owner, role: str, model: str, revision: str) -> dict[str, str]:
    return owner.labels(role) | {MODEL_LABEL: model, REVISION_LABEL: revision}


def _config_map(owner: Owner, reader: str, revision: str, config: Object) -> Object:
    manifest = kinds.DISAGG_DEPLOYMENT.new({"name": owner.name}, spec=config)
    text = json.dumps(manifest, indent=2, sort_keys=True, ensure_ascii=False)
    labels = owner.labels(ROUTER if reader == ROUTER else None) | {REVISION_LABEL: revision}
    metadata = owner.metadata(owner.child_name(reader, revision), labels)
    return kinds.CONFIG_MAP.new(metadata, immutable=True, data={pods.CONFIG_FILE: text + "\n"})


def _scaler(owner: Owner, spec: Spec, role: RoleName) -> Object:
    replicas = spec.role(role).replicas
    return kinds.SCALER.new(
        owner.metadata(owner.child_name(role), owner.labels(role)),
        spec={
            "replicas": replicas,
            "declaredReplicas": replicas,
            "onDemand": role in spec.on_demand,
        },
    )


def _user_metadata(spec: Spec, role: RoleName) -> Object:
    return spec.role(role).metadata.model_dump(exclude_defaults=True)


def _worker_set(
    owner: Owner, spec: Spec, name: RoleName, settings: Settings, model: str, revision: str
) -> Object:
    role, labels = spec.role(name), _labels(owner, name, model, revision)
    config_map = owner.child_name("workers", revision)
    group = {
        "size": role.nodes,
        # A lone pod restarts in place, which keeps its back-off, downloads and last message.
        "restartPolicy": "RecreateGroupOnPodRestart" if role.nodes > 1 else "None",
        "workerTemplate": pods.worker_template(
            owner, spec, name, settings, labels=labels, config_map=config_map
        ),
    }
    return kinds.LEADER_WORKER_SET.new(
        merged(
            _user_metadata(spec, name), owner.metadata(owner.child_name(name, revision), labels)
        ),
        spec={
            "replicas": role.replicas,
            "startupPolicy": "LeaderCreated",
            "leaderWorkerTemplate": group,
        },
    )


def _router(owner: Owner, spec: Spec, settings: Settings, model: str, revision: str) -> Object:
    labels = _labels(owner, ROUTER, model, revision)
    if configs.is_split(spec) and spec.router.fallback == "never":
        labels[NEEDS_PREFILL_LABEL] = "true"
    template = pods.router_template(
        owner,
        spec,
        settings,
        labels=labels,
        config_map=owner.child_name(ROUTER, revision),
        workers=owner.selector() | {MODEL_LABEL: model},
    )
    return kinds.DEPLOYMENT.new(
        owner.metadata(owner.child_name(ROUTER), labels),
        spec={
            "replicas": spec.router.replicas,
            "selector": {"matchLabels": owner.selector(ROUTER)},
            # Older ReplicaSets could not run again, as their config is deleted.
            "revisionHistoryLimit": 0,
            "strategy": {
                "type": "RollingUpdate",
                "rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0},
            },
            "template": template,
        },
    )


def _shared(owner: Owner, spec: Spec, settings: Settings) -> list[Object]:
    secret = kinds.SECRET.new(
        owner.metadata(pods.token_secret_name(owner)), type="Opaque", immutable=True
    )
    access = [] if settings.router_service_account else _router_access(owner, settings)
    budgets = [_disruption_budget(owner, role) for role in COMPONENTS]
    return [secret, *access, _network_policy(owner), _service(owner, spec), *budgets]


def _router_access(owner: Owner, settings: Settings) -> list[Object]:
    name = owner.child_name(ROUTER)
    account = kinds.SERVICE_ACCOUNT.new(owner.metadata(name, owner.labels(ROUTER)))
    binding = kinds.ROLE_BINDING.new(
        owner.metadata(name, owner.labels(ROUTER)),
        roleRef={
            "apiGroup": "rbac.authorization.k8s.io",
            "kind": "ClusterRole",
            "name": settings.router_cluster_role,
        },
        subjects=[{"kind": "ServiceAccount", "name": name, "namespace": owner.namespace}],
    )
    return [account, binding]


def _service(owner: Owner, spec: Spec) -> Object:
    scheme, number = pods.api_port(spec)
    port = {"name": scheme, "port": number, "targetPort": scheme, "protocol": "TCP"}
    return kinds.SERVICE.new(
        owner.metadata(owner.name, owner.labels(ROUTER)),
        spec={"selector": owner.selector(ROUTER), "ports": [port]},
    )


def _disruption_budget(owner: Owner, role: str) -> Object:
    """Allows one eviction at a time, so a single or broken replica cannot block a node drain."""
    return kinds.DISRUPTION_BUDGET.new(
        owner.metadata(owner.child_name(role), owner.labels(role)),
        spec={
            "selector": {"matchLabels": owner.selector(role)},
            "maxUnavailable": 1,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    )


def _network_policy(owner: Owner) -> Object:
    workers = {
        "matchLabels": owner.selector(),
        "matchExpressions": [{"key": ROLE_LABEL, "operator": "In", "values": list(ROLES)}],
    }
    # UCX, gloo and NCCL pick ports at run time, so the deployment's own pods may reach all of them.
    from_peers = {"from": [{"podSelector": {"matchLabels": owner.selector()}}]}
    to_metrics = {"ports": [{"port": pods.WORKER_HTTP_PORT, "protocol": "TCP"}]}
    return kinds.NETWORK_POLICY.new(
        owner.metadata(owner.child_name("workers")),
        spec={
            "podSelector": workers,
            "policyTypes": ["Ingress"],
            "ingress": [from_peers, to_metrics],
        },
    )
