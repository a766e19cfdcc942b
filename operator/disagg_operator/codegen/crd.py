"""The CustomResourceDefinitions, made from the classes of their specs and statuses."""

from typing import Any

from pydantic import BaseModel

from disagg_api import spec
from disagg_api.kubernetes import Kind, Object
from disagg_operator.plan.scalers import ScalerSpec, ScalerStatus
from disagg_operator.plan.status import UNOBSERVED, Status
from disagg_operator.resources.kinds import DISAGG_DEPLOYMENT, SCALER

_NOT_STRUCTURAL = ("title", "additionalProperties")


def definition() -> Object:
    return _definition(DISAGG_DEPLOYMENT, "dd", _root_schema(), _COLUMNS)


def scaler_definition() -> Object:
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    schema = _resource(_structural(ScalerSpec), _structural(ScalerStatus), _SCALER_RULES)
    return _definition(SCALER, "dsc", schema, _SCALER_COLUMNS, scale=scale)


def _definition(
    kind: Kind, short_name: str, schema: Object, columns: list[Object], **subresources: Object
) -> Object:
    version = {
        "name": spec.VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, **subresources},
        "additionalPrinterColumns": columns,
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{spec.GROUP}"},
        "spec": {
            "group": spec.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind.name,
                "plural": kind.plural,
                "singular": kind.name.lower(),
                "shortNames": [short_name],
            },
            "versions": [version],
        },
    }


def _column(name: str, type_: str, path: str, *, is_wide: bool = False) -> Object:
    return {"name": name, "type": type_, "jsonPath": path, "priority": int(is_wide)}


_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = [
    _column("Model", "string", ".spec.model.name"),
    _column("Ready", "string", f"{_READY}.status"),
    _column("Reason", "string", f"{_READY}.reason"),
    _column("Prefill", "integer", ".status.prefill.readyReplicas"),
    _column("Decode", "integer", ".status.decode.readyReplicas"),
    _column("URL", "string", ".status.url"),
    _column("Age", "date", ".metadata.creationTimestamp"),
    _column("Revision", "string", ".status.revision", is_wide=True),
    _column("Message", "string", f"{_READY}.message", is_wide=True),
]
_SCALER_COLUMNS = [
    _column("Wanted", "integer", ".spec.replicas"),
    _column("Current", "integer", ".status.replicas"),
    _column("Ready", "integer", ".status.readyReplicas"),
    _column("Age", "date", ".metadata.creationTimestamp"),
]
# Turning a role on or off replaces routers, and can make the spec invalid. Scaling does neither.
_SCALER_RULES: list[Object] = [
    {
        "rule": "self.spec.declaredReplicas > 0 || self.spec.replicas == 0",
        "fieldPath": ".spec.replicas",
        "message": "the role is turned off; raise its replicas in the DisaggDeployment",
    },
    {
        "rule": "self.spec.replicas > 0 || self.spec.declaredReplicas == 0 || "
        "self.spec.onDemand || !self.metadata.name.endsWith('-prefill')",
        "fieldPath": ".spec.replicas",
        "message": "routers expect a prefill worker; keep at least 1, list the role in "
        "router.onDemand, or turn the role off with prefill.replicas: 0 in the DisaggDeployment",
    },
]


def _root_schema() -> Object:
    name_fits = (
        f"size(self.metadata.name) <= {spec.MAX_NAME_LENGTH} && "
        f"self.metadata.name.matches('^{spec.NAME_PATTERN}$')"
    )
    schema = spec_schema() | {"x-kubernetes-validations": _cross_field_rules()}
    status = _structural(Status) | {"default": UNOBSERVED}
    return _resource(schema, status, [{"rule": name_fits, "message": spec.NAME_RULE}])


def _resource(wanted: Object, status: Object, rules: list[Object]) -> Object:
    return {
        "description": wanted["description"],
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": wanted,
            "status": status,
        },
        "x-kubernetes-validations": rules,
    }


def spec_schema() -> Object:
    schema = _structural(spec.Spec)
    for role in spec.ROLES:
        # Filled in by the API server, these would override everything in spec.engine.
        _drop_defaults(schema["properties"][role]["properties"]["engine"])
    return schema


def _drop_defaults(schema: Object) -> None:
    schema.pop("default", None)
    for inner in schema.get("properties", {}).values():
        _drop_defaults(inner)


def _structural(model: type[BaseModel]) -> Object:
    schema = model.model_json_schema()
    return _convert(schema, schema.pop("$defs", {}))


def _convert(source: Object, definitions: Object) -> Object:
    """Converts JSON Schema to a Kubernetes structural schema."""
    schema = dict(source)
    if options := schema.pop("anyOf", None):
        # The API server drops a null, which leaves the field unset.
        (only,) = (option for option in options if option != {"type": "null"})
        schema = only | schema
    if reference := schema.pop("$ref", None):
        schema = definitions[reference.rpartition("/")[2]] | schema
    result = {key: value for key, value in schema.items() if key not in _NOT_STRUCTURAL}
    if "description" in result:
        result["description"] = " ".join(result["description"].split())
    if "items" in result:
        result["items"] = _convert(result["items"], definitions)
    if fields := result.pop("properties", None):
        result["properties"] = {name: _convert(each, definitions) for name, each in fields.items()}
    values = schema.get("additionalProperties")
    if values is True:
        result["x-kubernetes-preserve-unknown-fields"] = True
    elif values:
        result["additionalProperties"] = _convert(values, definitions)
    _convert_default(result)
    _convert_constraints(result)
    return result


def _convert_default(schema: Object) -> None:
    default: Any = schema.pop("default", None)
    if default is None or "x-kubernetes-preserve-unknown-fields" in schema:
        return
    # A section starts empty, and then takes the default of each of its fields.
    schema["default"] = {} if isinstance(default, dict) else default


def _convert_constraints(schema: Object) -> None:
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "exclusiveMinimum" in schema:
        schema.update(minimum=schema["exclusiveMinimum"], exclusiveMinimum=True)
    if schema.get("pattern") == spec.DURATION_PATTERN:
        # As a rule, because the refusal of a pattern shows the pattern and not the fix.
        rule = f"self.matches(r'{schema.pop('pattern')}') && self.matches('[1-9]')"
        schema["x-kubernetes-validations"] = [{"rule": rule, "message": spec.DURATION_RULE}]


def _cross_field_rules() -> list[Object]:
    """Returns CEL rules that mirror `Spec._check_combinations`."""
    rules = [
        _rule(
            f"{_effective('prefill', field)} == {_effective('decode', field)}",
            f"engine.{field}",
            "the roles differ; set it once, in spec.engine",
        )
        for field in ("transport", "kvCache.dtype", "lora.maxRank")
    ]
    rules.append(
        _rule(
            "self.rollout.maxSurge > 0 || self.rollout.maxUnavailable > 0",
            "rollout",
            "maxSurge and maxUnavailable are both 0; raise one of them",
        )
    )
    for role in spec.ROLES:
        rules += _role_rules(role)
    return rules + _autoscaling_rules()


def _autoscaling_rules() -> list[Object]:
    least = " + ".join(
        f"(self.autoscaling.{role}.minReplicas > 0 ? self.autoscaling.{role}.minReplicas : 1)"
        f" * self.{role}.parallel.tensor * self.{role}.parallel.pipeline"
        for role in spec.ROLES
    )
    checks = [
        (
            "(self.prefill.replicas == 0) == (self.decode.replicas == 0)",
            "autoscaling",
            "it sizes both roles, and one has 0 replicas; give each at least 1, or both 0 to park "
            "the deployment",
        ),
        (
            f"{least} <= self.autoscaling.gpuBudget",
            "autoscaling.gpuBudget",
            "the roles' minReplicas, and at least one worker of each, take more GPUs; "
            "raise the budget or lower those",
        ),
        *(
            (
                f"self.autoscaling.{role}.minReplicas <= self.autoscaling.{role}.maxReplicas",
                f"autoscaling.{role}.minReplicas",
                "is above maxReplicas; change one of them",
            )
            for role in spec.ROLES
        ),
    ]
    return [_rule(f"!has(self.autoscaling) || {rule}", field, fix) for rule, field, fix in checks]


def _role_rules(role: str) -> list[Object]:
    parallel = f"self.{role}.parallel"
    rules = [
        _rule(
            f"({parallel}.tensor * {parallel}.pipeline) % self.{role}.nodes == 0",
            f"{role}.nodes",
            f"must divide {role}.parallel.tensor times parallel.pipeline; change one of them",
        ),
        _rule(
            f"{parallel}.tensor % {parallel}.expert == 0",
            f"{role}.parallel.expert",
            f"must divide {role}.parallel.tensor; change one of them",
        ),
    ]
    pool = _effective(role, "kvCache.maxTokens", if_unset=spec.MAX_TOKENS)
    longest = _effective(role, "maxSeqLen", if_unset=0)
    fix = f"{role}'s pool cannot hold one request of maxSeqLen; raise the first or lower the second"
    return [*rules, _rule(f"{pool} >= {longest}", "engine.kvCache.maxTokens", fix)]


def _effective(role: str, field: str, if_unset: int | None = None) -> str:
    """The role's own engine setting, or else the shared one.

    A conditional, as the API server cannot bound the cost of comparing two optionals.
    """
    optional = f"?engine.?{field.replace('.', '.?')}"
    shared = f"self.engine.{field}" if if_unset is None else f"self.{optional}.orValue({if_unset})"
    return f"(self.{role}.{optional}.hasValue() ? self.{role}.engine.{field} : {shared})"


def _rule(rule: str, field: str, message: str) -> Object:
    return {"rule": rule, "fieldPath": f".{field}", "message": message}
