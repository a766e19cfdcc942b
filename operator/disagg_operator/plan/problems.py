"""Diagnoses why a deployment is not ready, from pod statuses and Events."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from disagg_api.kubernetes import POD, ROLE_LABEL, Object, has_ended, labels_of
from disagg_operator.resources.children import ROUTER
from disagg_operator.resources.kinds import Key

MAX_MESSAGE_CHARACTERS = 1000
_CONFIG_ERROR_EXIT = 2
# The kubelet's reasons for a container that waits.
_PULL_FAILURES = (
    *("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull"),
    *("InvalidImageName", "ImageInspectError"),
)
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
# The kubelet's reasons for Events.
_MOUNT_FAILURES = re.compile("FailedMount|FailedAttachVolume")
_SANDBOX_FAILURES = re.compile("FailedCreatePodSandBox|FailedPrepareDynamicResources")
_EVICTION = re.compile("Evicted")
_NODE_REFUSALS = re.compile(
    "OutOf.+|UnexpectedAdmissionError|TopologyAffinityError|SMTAlignmentError|NodeAffinity"
    "|SysctlForbidden|AppArmor"
)
_NODE_REFUSAL_PREFIX = "Pod was rejected: "
# The reason that StatefulSets and LeaderWorkerSets give when they cannot create a pod.
_CREATE_FAILURE = re.compile("FailedCreate")
_OVER_QUOTA = "exceeded quota"
_KUEUE_GATE = "kueue.x-k8s.io/admission"
_KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


class Reason(StrEnum):
    """Failure reasons in reporting priority: a cause comes before its likely effects."""

    INVALID_SPEC = "InvalidSpec"
    LEADER_WORKER_SET_MISSING = "LeaderWorkerSetMissing"
    NAME_CONFLICT = "NameConflict"
    REJECTED = "Rejected"
    WORKER_FAILED = "WorkerFailed"
    ROUTER_FAILED = "RouterFailed"
    IMAGE_PULL_FAILED = "ImagePullFailed"
    CONTAINER_NOT_STARTED = "ContainerNotStarted"
    MOUNT_FAILED = "MountFailed"
    REJECTED_BY_NODE = "RejectedByNode"
    EVICTED = "Evicted"
    UNSCHEDULABLE = "Unschedulable"
    SCHEDULING_GATED = "SchedulingGated"
    HANDOFF_FAILED = "HandoffFailed"


@dataclass(frozen=True)
class Problem:
    reason: Reason
    words: str
    pod: str | None = None
    # Whether only a change to the spec can be expected to help.
    is_lasting: bool = False
    # Whether it is a lack of capacity, which another worker's leaving would cure.
    is_for_room: bool = False

    @property
    def message(self) -> str:
        text = f"pod {self.pod}: {self.words}" if self.pod else self.words
        if len(text) <= MAX_MESSAGE_CHARACTERS:
            return text
        # The start says what failed, and the end of a log says why.
        half = MAX_MESSAGE_CHARACTERS // 2 - 3
        return f"{text[:half]} ... {text[-half:]}"

    @property
    def is_stalled(self) -> bool:
        """Whether it takes a person to get past it."""
        if self.reason == Reason.REJECTED:
            return _OVER_QUOTA not in self.words
        blockers = (Reason.INVALID_SPEC, Reason.LEADER_WORKER_SET_MISSING, Reason.NAME_CONFLICT)
        return self.is_lasting or self.reason in blockers

    @property
    def rank(self) -> tuple[int, str]:
        return list(Reason).index(self.reason), self.pod or ""


LEADER_WORKER_SET_MISSING = Problem(
    Reason.LEADER_WORKER_SET_MISSING,
    "this cluster has no LeaderWorkerSet CRD. Install LeaderWorkerSet with `kubectl apply "
    "--server-side -f https://github.com/kubernetes-sigs/lws/releases/download/v0.10.0/"
    "manifests.yaml`; the operator then goes on by itself",
)


def problem_of(pod: Object, warnings: Sequence[Object] = ()) -> Problem | None:
    """Diagnoses a pod. `warnings` are the warning Events of its namespace."""
    name, status = pod["metadata"]["name"], pod.get("status", {})
    if has_ended(pod):
        return _end_of(pod)
    if gates := [each["name"] for each in pod.get("spec", {}).get("schedulingGates", ())]:
        return Problem(Reason.SCHEDULING_GATED, _awaited(pod, gates), name, is_for_room=True)
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable":
            words = condition.get("message", "no node fits")
            return Problem(Reason.UNSCHEDULABLE, words, name, is_for_room=True)
    found = (_container_problem(pod, each) for each in _containers(pod) if not each["ready"])
    return next(filter(None, found), None) or _warned_of(pod, warnings)


def cause_of_restart(pod: Object) -> Problem | None:
    """Returns the last container failure of a pod that is deleted because its group restarts."""
    ends = ((each["name"], each.get("lastState", {})) for each in _containers(pod))
    found = (_exit_problem(pod, name, state.get("terminated")) for name, state in ends)
    return next(filter(None, found), None)


def refusal_of(makers: Collection[Key], warnings: Sequence[Object]) -> Problem | None:
    """Finds in Events a quota or policy that keeps these controllers from creating pods."""
    words = _latest(_about(makers, warnings, _CREATE_FAILURE))
    if words is None:
        return None
    return Problem(Reason.REJECTED, words, is_for_room=_OVER_QUOTA in words)


def _awaited(pod: Object, gates: Sequence[str]) -> str:
    queue = labels_of(pod).get(_KUEUE_QUEUE_LABEL)
    if queue and _KUEUE_GATE in gates:
        return (
            f"waits for Kueue to admit it from the queue {queue}; `kubectl describe workloads` "
            "says what is lacking"
        )
    return f"waits until its scheduling gates are removed: {', '.join(gates)}"


def _end_of(pod: Object) -> Problem | None:
    name, status = pod["metadata"]["name"], pod["status"]
    words = status.get("message", "")
    if status.get("reason") == "Evicted":
        return Problem(Reason.EVICTED, words or "evicted", name)
    if words.startswith(_NODE_REFUSAL_PREFIX):
        return Problem(Reason.REJECTED_BY_NODE, words.removeprefix(_NODE_REFUSAL_PREFIX), name)
    return None


def _warned_of(pod: Object, warnings: Sequence[Object]) -> Problem | None:
    name, uid = pod["metadata"]["name"], pod["metadata"].get("uid")

    def events(reasons: re.Pattern[str]) -> list[Object]:
        return _about([(POD.name, name)], warnings, reasons)

    def repeated(reasons: re.Pattern[str]) -> str | None:
        """Returns a failure's message only once it has recurred, as a first one often passes."""
        own = [each for each in events(reasons) if each["involvedObject"].get("uid") == uid]
        return _latest(own) if sum(each.get("count", 1) for each in own) > 1 else None

    if _lacks_sandbox(pod):
        # The sandbox comes after the mounts, so if it fails, they have succeeded.
        if words := repeated(_SANDBOX_FAILURES):
            return Problem(Reason.CONTAINER_NOT_STARTED, words, name)
        if words := repeated(_MOUNT_FAILURES):
            return Problem(Reason.MOUNT_FAILED, words, name)
    # A worker that is refused or evicted is replaced at once, by a pod of the same name.
    if not _containers(pod) and (words := _latest(events(_NODE_REFUSALS))):
        return Problem(Reason.REJECTED_BY_NODE, words, name)
    if words := _latest(events(_EVICTION)):
        return Problem(Reason.EVICTED, words, name)
    return None


def _lacks_sandbox(pod: Object) -> bool:
    """Whether the pod has no sandbox yet. The kubelet makes one once all volumes are mounted."""
    status = pod.get("status", {})
    holding = {each["type"] for each in status.get("conditions", ()) if each["status"] == "True"}
    return status.get("phase") == "Pending" and "PodReadyToStartContainers" not in holding


def _about(
    subjects: Collection[Key], events: Iterable[Object], reasons: re.Pattern[str]
) -> list[Object]:
    return [
        each
        for each in events
        if (each["involvedObject"].get("kind"), each["involvedObject"].get("name")) in subjects
        and reasons.fullmatch(each.get("reason", ""))
        and each.get("message")
    ]


def _latest(events: Iterable[Object]) -> str | None:
    # LeaderWorkerSet writes the newer kind of Event, which has only `eventTime`.
    latest = max(
        events,
        key=lambda each: each.get("lastTimestamp") or each.get("eventTime") or "",
        default=None,
    )
    return str(latest["message"]).strip() if latest else None


def _containers(pod: Object) -> list[Object]:
    """Returns container statuses, of which there are none until a node has accepted the pod."""
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def _container_problem(pod: Object, container: Object) -> Problem | None:
    name, state = pod["metadata"]["name"], container.get("state", {})
    waiting = state.get("waiting", {})
    words = waiting.get("message") or waiting.get("reason", "")
    if waiting.get("reason") in _PULL_FAILURES:
        return Problem(Reason.IMAGE_PULL_FAILED, words, name, is_lasting=True)
    if waiting.get("reason") in _START_FAILURES:
        return Problem(Reason.CONTAINER_NOT_STARTED, words, name, is_lasting=True)
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    return _exit_problem(pod, container["name"], ended)


def _exit_problem(pod: Object, container: str, ended: Object | None) -> Problem | None:
    if not ended or ended["exitCode"] == 0:
        return None
    code, cause = ended["exitCode"], ended.get("reason", "Error")
    summary = f"container {container} exited with code {code} ({cause})"
    # An OOM-killed process wrote no termination message, so this is just the end of its log.
    words = ended.get("message", "").strip() if cause != "OOMKilled" else ""
    is_router = labels_of(pod).get(ROLE_LABEL) == ROUTER
    return Problem(
        Reason.ROUTER_FAILED if is_router else Reason.WORKER_FAILED,
        words or summary,
        pod["metadata"]["name"],
        is_lasting=code == _CONFIG_ERROR_EXIT,
    )
