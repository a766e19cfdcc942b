"""A DisaggDeployment on the cluster, handled with kubectl as a user would."""

import json
from dataclasses import dataclass
from typing import Any

from disagg_api.kubernetes import DEPLOYMENT_LABEL, ROLE_LABEL
from disagg_api.spec import GROUP, KIND, VERSION, merged
from e2e.harness.api import Object
from e2e.harness.cluster import SHARED_CLAIM, Cluster, CommandError
from e2e.harness.node.pod import PRETEND
from e2e.harness.waiting import TIMEOUT_S, wait_for

CHILD_KINDS = (
    "leaderworkersets,deployments,services,configmaps,secrets,poddisruptionbudgets,"
    "networkpolicies,serviceaccounts,rolebindings,disaggscalers"
)
TINY_MODEL = "tiny"
OTHER_MODEL = "other"
_SMALL = {"requests": {"cpu": "10m", "memory": "128Mi"}}


def manifest(name: str, spec: Object) -> Object:
    return {
        "apiVersion": f"{GROUP}/{VERSION}",
        "kind": KIND,
        "metadata": {"name": name},
        "spec": spec,
    }


def tiny_spec(overrides: Object | None = None, *, pretend: bool = False) -> Object:
    """With `pretend`, the test node reports the pods ready without running them."""

    def role(container: str) -> Object:
        template: Object = {"spec": {"containers": [{"name": container, "resources": _SMALL}]}}
        marks = {"metadata": {"annotations": {PRETEND: "true"}}} if pretend else {}
        return {"template": template | marks}

    spec = {
        "model": {
            "name": f"/models/{TINY_MODEL}",
            "servedName": TINY_MODEL,
            "cache": {"claimName": SHARED_CLAIM},
        },
        "engine": {"threads": 1, "kvCache": {"maxTokens": 4096}},
        "prefill": role("worker"),
        "decode": role("worker"),
        # A request that has lost the only decode worker waits for a new one to start.
        "router": role("router") | {"queueTimeout": f"{TIMEOUT_S}s", "split": "always"},
    }
    return merged(spec, overrides or {})


@dataclass(frozen=True)
class Deployment:
    cluster: Cluster
    namespace: str
    name: str

    def kubectl(self, *arguments: str) -> str:
        return self.cluster.kubectl("-n", self.namespace, *arguments)

    def apply(self, spec: Object) -> None:
        self.cluster.apply(self.namespace, manifest(self.name, spec))

    def change(self, spec: Object) -> None:
        self.kubectl("patch", "dd", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def scale(self, role: str, replicas: int) -> None:
        self.kubectl("scale", f"disaggscaler/{self.name}-{role}", f"--replicas={replicas}")

    def get(self) -> Any:
        return self.cluster.get(self.namespace, "dd", self.name)

    def wait_until_ready(self) -> None:
        """kubectl heeds a condition's observedGeneration, so this holds after a change too."""

        def ready() -> str | None:
            try:
                return self.kubectl(
                    "wait", "--for=condition=Ready", f"dd/{self.name}", "--timeout=10s"
                )
            except CommandError as error:
                if any(restarts > 1 for _, _, restarts in self.incarnations()):
                    raise RuntimeError(f"a pod of {self.name} is crashing") from error
                return None

        wait_for(f"{self.name} to be ready", ready)

    def wait_for_reason(self, reason: str) -> str:
        """The message of the Ready condition, once it has this reason."""

        def messages() -> list[str]:
            conditions = self.get().get("status", {}).get("conditions", [])
            return [
                c["message"] for c in conditions if (c["type"], c["reason"]) == ("Ready", reason)
            ]

        return wait_for(f"{self.name} to report {reason}", messages)[0]

    def owned(self, kinds: str = CHILD_KINDS, role: str | None = None) -> Any:
        selector = f"{DEPLOYMENT_LABEL}={self.name}" + (f",{ROLE_LABEL}={role}" if role else "")
        return self.cluster.list(self.namespace, kinds, selector)

    def incarnations(self, role: str | None = None) -> set[tuple[str, str, int]]:
        """Changes whenever a pod is added, removed, replaced or restarted."""
        return {
            (
                pod["metadata"]["name"],
                pod["metadata"]["uid"],
                sum(entry["restartCount"] for entry in pod["status"].get("containerStatuses", [])),
            )
            for pod in self.owned("pods", role)
        }

    def events(self, reason: str, about: str | None = None) -> list[str]:
        fields = f"--field-selector=reason={reason},involvedObject.name={about or self.name}"
        events = json.loads(self.kubectl("get", "events", fields, "-o", "json"))["items"]
        return [event["message"] for event in events]
