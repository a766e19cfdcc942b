"""API keys and certificates: where they are, and never what they hold."""

from typing import Self

from pydantic import model_validator

from disagg_api.spec.base import Name, ObjectName, Section


class Source(Section):
    secret: ObjectName | None = None
    """On a cluster, the Secret that has the files. It is mounted, and used in place of `path`."""
    path: Name | None = None
    """Where the files are outside a cluster, or in the pod if there is no `secret`."""

    @model_validator(mode="after")
    def _check_given(self) -> Self:
        if self.secret is None and self.path is None:
            raise ValueError("give `secret` for a cluster, `path` for this machine, or both")
        return self


class ApiKeys(Source):
    """The keys that the router accepts, one on each line of a file or of a folder's files."""


class RouterTls(Source):
    """HTTPS at the router, from a folder with tls.crt and tls.key."""


class MutualTls(Source):
    """TLS among routers and workers, from a folder with tls.crt, tls.key and ca.crt."""

    peer_name: ObjectName = "disagg"
    """The DNS name that a worker's certificate must have, whatever its address."""


class Security(Section):
    """Each part is off unless it is given. Its files may change while the deployment runs."""

    api_keys: ApiKeys | None = None
    tls: RouterTls | None = None
    mutual_tls: MutualTls | None = None
