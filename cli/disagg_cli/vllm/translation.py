"""From vLLM's arguments to a spec: one to keep, or one to serve on this machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Self

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div
from disagg_api.spec import ROLES, RoleName, Spec
from disagg_cli.importer.derivation import Role
from disagg_cli.importer.entries import Entry
from disagg_cli.importer.machine import MANY_HOSTS
from disagg_cli.importer.report import KeyResult, Report
from disagg_cli.importer.rules import Fields, NoEffect, Table
from disagg_cli.importer.translation import settle, spec_of
from disagg_cli.options import LOOPBACK, ROUTER_PORT
from disagg_cli.vllm.arguments import Arguments
from disagg_cli.vllm.derivation import FindConfig, derive
from disagg_cli.vllm.flags import FLAGS, VARIABLES

GPUS_PER_NODE = 8
# An import is given only the variables that the command sets.
_ANY_VARIABLE = VARIABLES | {
    "*": NoEffect("a spec has no environment; if workers need it, put it in their `template`")
}
# vLLM's clients wait their turn, however many there are, and its dashboards read its metrics.
_LIKE_THEIRS: Fields = {
    "router.maxQueue": 1 << 16,
    "router.queueTimeout": "1h",
    "router.vllmMetrics": True,
}


@dataclass(frozen=True)
class Local:
    """What the arguments say of this machine, and the secrets, which no spec holds."""

    host: str = LOOPBACK
    port: int = ROUTER_PORT
    download_dir: str | None = None
    certificate: str | None = None
    private_key: str | None = None
    api_keys: Sequence[str] = field(default=(), repr=False)
    hub_token: str | None = field(default=None, repr=False)

    @classmethod
    def taken_from(cls, role: Role) -> Self:
        if "private_key" in role.fields and "certificate" not in role.fields:
            role.refuse("private_key", "it needs --ssl-certfile")
        names = [each.name for each in fields(cls) if each.name in role.fields]
        return cls(**{name: role.fields.pop(name) for name in names})


def settle_server(arguments: Arguments, report: Report) -> tuple[Role, Local]:
    """Applies the rules for a server on this machine. Raises ConfigError with what was refused."""
    entries = _entries(arguments, VARIABLES, report)
    if not any(entry.key == "model" and entry.rule for entry in entries):
        raise ConfigError("give a model: disagg vllm serve HUB_ID_OR_FOLDER")
    role = settle("decode", entries, report)
    if role.fields.pop("split", False):
        role.refuse(
            "split",
            "no proxy can pair these servers. Remove it and add --set spec.prefill.replicas=1, or "
            "give both servers' commands to `disagg import --prefill FILE --decode FILE`",
        )
    if "host" not in role.fields:
        words = f"{LOOPBACK}; add --host 0.0.0.0 to listen on every address, as vLLM does"
        report.add(KeyResult.DERIVED, "host", words)
    local = Local.taken_from(role)
    report.check()
    return role, local


def spec_to_serve(
    role: Role, device: str, find_config: FindConfig, overrides: Sequence[str] = ()
) -> Spec:
    derive(role, device, find_config)
    if role.fields.pop("one_of_many", False):
        role.report.add(KeyResult.REFUSED, "vllm serve", MANY_HOSTS)
    return _spec([role], role.report, device, overrides)


def import_arguments(
    common: Arguments,
    servers: Mapping[RoleName, Arguments],
    report: Report,
    *,
    model: str | None,
    device: str,
    find_config: FindConfig,
) -> Spec:
    """A role's own arguments win over the common ones."""
    shared = _entries(common, _ANY_VARIABLE, report)
    named = [Entry("model", FLAGS.table["model"], model, "--model")] if model else []

    def role_of(name: RoleName) -> Role:
        own = _entries(servers.get(name, Arguments()), _ANY_VARIABLE, report, f"({name}) ")
        role = settle(name, [*shared, *own, *named], report)
        derive(role, device, find_config)
        return role

    roles = [role_of("decode")]
    if servers or "split" in roles[0].fields:
        roles.insert(0, role_of("prefill"))
    else:
        report.add(
            KeyResult.DERIVED, "prefill", "replicas = 0, as for one server; raise it to split"
        )
    for role in roles:
        _for_a_cluster(role, device)
    return _spec(roles, report, device)


def _entries(
    arguments: Arguments, variables: Table, report: Report, prefix: str = ""
) -> list[Entry]:
    entries = arguments.entries(variables, report, prefix)
    drafting = [
        each for each in entries if each.key.startswith("speculative_config.") and each.rule
    ]
    if drafting and not any(each.key == "speculative_config.method" for each in drafting):
        fix = "add `method`: mtp, eagle3, draft_model or ngram"
        report.add(
            KeyResult.REFUSED, drafting[0].label, f"the kind of drafter is not guessed; {fix}"
        )
    return entries


def _for_a_cluster(role: Role, device: str) -> None:
    """Names a Secret for each secret, and spreads a large worker over nodes."""
    for name in ("split", "one_of_many"):
        role.fields.pop(name, None)
    local = Local.taken_from(role)
    for given, path, secret, holding in (
        (local.api_keys, "security.apiKeys.secret", "api-keys", "a key on each line"),
        (local.certificate, "security.tls.secret", "router-tls", "tls.crt and tls.key"),
        (local.hub_token, "model.tokenSecret.name", "hub-token", "the token as `token`"),
    ):
        if given:
            role.set(path, secret, f"make that Secret, with {holding}")
    if device == "cuda" and "nodes" not in role.fields and role.ranks > GPUS_PER_NODE:
        why = f"{role.ranks} ranks, if a node has {GPUS_PER_NODE} GPUs"
        role.set("nodes", ceil_div(role.ranks, GPUS_PER_NODE), why)


def _spec(
    roles: Sequence[Role], report: Report, device: str, overrides: Sequence[str] = ()
) -> Spec:
    defaults = _LIKE_THEIRS | {"engine.device": device}
    if not any("router.reasoning" in role.fields for role in roles):
        roles[-1].set("router.reasoning", "none", "with no parser, it stays in the content")
    if len(roles) < len(ROLES):
        # Prefill gets the same layout, so that its count alone turns the split on.
        layout = (each for each in roles[0].fields if each.startswith(("parallel.", "nodes")))
        defaults |= {f"prefill.{each}": roles[0].fields[each] for each in layout}
    return spec_of(roles, report, defaults, overrides)
