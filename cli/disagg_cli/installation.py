"""The options that `disagg operator` and `disagg render` share: what the chart's values set."""

import re
from collections.abc import Callable
from typing import Any

import click

from disagg_operator.settings import Settings

_DEFAULTS = Settings()
_OPTIONS = (
    click.option("--control-image", default=_DEFAULTS.control_image, help="For routers."),
    click.option("--worker-image", default=_DEFAULTS.worker_image, help="For CPU workers."),
    click.option(
        "--cuda-worker-image", default=_DEFAULTS.cuda_worker_image, help="For GPU workers."
    ),
    click.option(
        "--image-pull-policy",
        type=click.Choice(["Always", "IfNotPresent", "Never"]),
        default=_DEFAULTS.image_pull_policy,
        help="For all three images.",
    ),
    click.option(
        "--image-pull-secret",
        "image_pull_secrets",
        multiple=True,
        help="A Secret in each deployment's namespace. May be repeated.",
    ),
    click.option(
        "--openshift", is_flag=True, help="Leave each pod's user and groups to the cluster."
    ),
    click.option(
        "--router-service-account",
        help="An account that may list and watch Pods. Default: make one for each deployment.",
    ),
    click.option(
        "--router-cluster-role",
        default=_DEFAULTS.router_cluster_role,
        help="The ClusterRole that the accounts so made are bound to.",
    ),
)


def options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds one option for each field of `Settings`, under that field's name."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def check_namespace(_context: object, _option: object, name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise click.BadParameter("a namespace is 1 to 63 lower-case letters, digits and hyphens")
    return name
