"""Just enough of a cluster to play whole rollouts through the operator's planner.

Each tick carries out one plan, and then moves every pod one step: starting, ready, draining, gone.
With a limit on GPUs, a worker pod takes one, and pods that wait get them in any order.
"""

import copy
import math
import random
from dataclasses import dataclass

from disagg_api.kubernetes import (
    GROUP_INDEX_LABEL,
    MODEL_LABEL,
    POD,
    REVISION_LABEL,
    ROLE_LABEL,
    labels_of,
)
from disagg_api.spec import merged
from disagg_operator.plan.observed import Observed
from disagg_operator.plan.planner import plan
from disagg_operator.plan.status import condition_of
from disagg_operator.resources.kinds import DISAGG_DEPLOYMENT, SCALER, key_of
from disagg_operator.resources.owner import Owner
from disagg_operator.settings import Settings

OWNER = Owner("chat", "team", "uid-1")


@dataclass(eq=False)
class Pod:
    name: str
    labels: dict
    # Set by a test to what the kubelet would report. Such a pod is never ready.
    failure: dict | None = None
    state: str = "starting"

    @property
    def role(self):
        return self.labels[ROLE_LABEL]

    @property
    def model(self):
        return self.labels[MODEL_LABEL]

    @property
    def revision(self):
        return self.labels[REVISION_LABEL]

    def as_object(self):
        metadata = {"name": self.name, "labels": self.labels}
        if self.state == "draining":
            metadata["deletionTimestamp"] = "2030-01-01T00:00:00Z"
        ready = {"type": "Ready", "status": str(self.state == "ready")}
        status = unschedulable() if self.state == "pending" else {"conditions": [ready]}
        return POD.new(metadata, status=self.failure or status)


def exited(code, message="", reason="Error"):
    ended = {"exitCode": code, "message": message, "reason": reason}
    return container_status(
        state={"waiting": {"reason": "CrashLoopBackOff"}}, lastState={"terminated": ended}
    )


def container_status(**fields):
    return {"containerStatuses": [{"name": "worker", "ready": False, **fields}]}


def unschedulable(message="0/3 nodes are available: 3 Insufficient nvidia.com/gpu."):
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    return {"conditions": [condition | {"message": message}]}


def warning(kind, name, reason, message, count=2):
    about = {"kind": kind, "name": name}
    return {"involvedObject": about, "reason": reason, "message": message, "count": count}


class Cluster:
    def __init__(self, seed=None, gpus=math.inf, **spec):
        metadata = {"name": OWNER.name, "namespace": OWNER.namespace, "uid": OWNER.uid}
        self.resource = DISAGG_DEPLOYMENT.new(
            metadata | {"generation": 1}, spec={"model": {"name": "org/first"}} | spec
        )
        self.settings = Settings()
        self.has_crd = True
        self.gpus = gpus
        # More fields of the operator's observation.
        self.heard = {}
        self.objects = {}
        self.pods = {}
        self.events = []
        self.writes = []
        # Takes a new pod, and returns its failure or None.
        self.fault = lambda pod: None
        # Called after each tick.
        self.check = lambda: None
        self._random = None if seed is None else random.Random(seed)
        self._ticks = 0

    def edit(self, **changes):
        self.resource["spec"] = merged(self.resource["spec"], changes)
        self.resource["metadata"]["generation"] += 1

    def scale(self, role, replicas):
        key = SCALER.name, OWNER.child_name(role)
        scaler = self.objects[key]
        self.objects[key] = scaler | {"spec": scaler["spec"] | {"replicas": replicas}}

    def condition(self, name="Ready"):
        return condition_of(self.resource["status"], name)

    def find(self, role=None, state=None):
        pods = self.pods.values()
        return [pod for pod in pods if role in (None, pod.role) and state in (None, pod.state)]

    def settle(self):
        """Ticks until nothing is written and no pod can move."""
        for _ in range(300):
            written = len(self.writes)
            could_move = self.tick()
            if not could_move and written == len(self.writes):
                return self
        raise AssertionError(f"still changing: {self.writes[-10:]}")

    def tick(self):
        self._ticks += 1
        self._carry_out(self.plan())
        could_move = self._move_pods()
        self.check()
        return could_move

    def plan(self):
        pods = tuple(pod.as_object() for pod in self.pods.values())
        observed = Observed(OWNER, dict(self.objects), pods, self.has_crd, **self.heard)
        return plan(self.resource, observed, self.settings, f"tick {self._ticks}")

    def _carry_out(self, planned):
        for scaler, status in planned.scaler_statuses:
            self.objects[key_of(scaler)] = scaler | {"status": status}
        for item in planned.objects:
            if self.objects.get(key_of(item)) != item:
                self._write("apply", item)
        for item, replicas in planned.scalings:
            self._write("scale", item | {"spec": item["spec"] | {"replicas": replicas}})
        for item in planned.deletions:
            self.writes.append(("delete", *key_of(item)))
            del self.objects[key_of(item)]
        if planned.event:
            self.events.append(planned.event)
        if planned.status != self.resource.get("status"):
            self.writes.append(("status",))
            self.resource["status"] = planned.status

    def _write(self, verb, item):
        self.writes.append((verb, *key_of(item)))
        self.objects[key_of(item)] = copy.copy(item)

    def _move_pods(self):
        wanted = dict(self._wanted_workers()) | dict(self._wanted_routers())
        could_move = False
        for pod in list(self.pods.values()):
            state = self._next_state(pod, pod.name in wanted)
            could_move |= state != pod.state
            is_slow = self._random is not None and self._random.random() < 0.4
            if state == "draining" or not is_slow:
                pod.state = state
            if pod.state == "gone":
                del self.pods[pod.name]
        for name in sorted(wanted.keys() - self.pods.keys()):
            self.pods[name] = Pod(name, wanted[name], state="pending")
            self.pods[name].failure = self.fault(self.pods[name])
            could_move = True
        return self._schedule() or could_move

    def _schedule(self):
        waiting = sorted(self.find(state="pending"), key=lambda pod: pod.name)
        if self._random is not None:
            self._random.shuffle(waiting)
        used = sum(pod.role != "router" and pod.state != "pending" for pod in self.pods.values())
        for pod in waiting:
            if pod.role == "router" or used < self.gpus:
                used += pod.role != "router"
                pod.state = "starting"
        return len(waiting) > len(self.find(state="pending"))

    def _next_state(self, pod, is_wanted):
        if pod.state == "draining":
            return "gone"
        if pod.state == "pending":
            return "pending" if is_wanted else "gone"
        if not is_wanted:
            return "draining"
        works = not pod.failure and (pod.role != "router" or self._has_workers(pod))
        return "ready" if works else "starting"

    def _has_workers(self, router):
        """A router first gets ready on a hand-off, and then stays so."""
        roles = {pod.role for pod in self.find(state="ready") if pod.model == router.model}
        is_split = self.resource["spec"].get("prefill", {}).get("replicas") != 0
        return router.state == "ready" or (
            "decode" in roles and ("prefill" in roles or not is_split)
        )

    def _wanted_workers(self):
        for (kind, name), item in self.objects.items():
            if kind == "LeaderWorkerSet" and OWNER.owns(item):
                for group in range(item["spec"]["replicas"]):
                    for index in range(item["spec"]["leaderWorkerTemplate"]["size"]):
                        labels = labels_of(item) | {GROUP_INDEX_LABEL: str(group)}
                        yield f"{name}-{group}" + (f"-{index}" if index else ""), labels

    def _wanted_routers(self):
        """As a Deployment with no unavailable pods: old ones stay until the new ones are ready."""
        item = self.objects.get(("Deployment", "chat-router"))
        if item is None:
            return
        revision, replicas = labels_of(item)[REVISION_LABEL], item["spec"]["replicas"]
        for index in range(replicas):
            yield f"chat-router-{revision}-{index}", labels_of(item)
        ready = self.find("router", "ready")
        if sum(pod.revision == revision for pod in ready) < replicas:
            yield from ((pod.name, pod.labels) for pod in ready)
