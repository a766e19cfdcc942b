"""What an installation decides for all of its deployments."""

from dataclasses import dataclass

from disagg_api import __version__


@dataclass(frozen=True)
class Settings:
    control_image: str = f"disagg-control:{__version__}"
    worker_image: str = f"disagg-worker:{__version__}-cpu"
    cuda_worker_image: str = f"disagg-worker:{__version__}-cuda"
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: tuple[str, ...] = ()
    # OpenShift assigns each pod's user and groups, and refuses a pod that names its own.
    openshift: bool = False
    # An account that exists already. Without one, each router gets its own, bound to the role.
    router_service_account: str | None = None
    router_cluster_role: str = "disagg-router"
