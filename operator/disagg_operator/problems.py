"""Why a deployment is not getting ready, in the words of whatever failed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from disagg_api.kubernetes import ROLE_LABEL, Object, has_ended, labels_of
from disagg_operator.children import ROUTER

MAX_MESSAGE_CHARACTERS = 1000
_CONFIG_ERROR_EXIT = 2
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_MOUNT_FAILURES = ("FailedMount", "FailedAttachVolume")


class Reason(StrEnum):
    """In the order in which they are reported: a cause comes before its likely effects."""

    INVALID_SPEC = "InvalidSpec"
    LEADER_WORKER_SET_MISSING = "LeaderWorkerSetMissing"
    NAME_CONFLICT = "NameConflict"
    REJECTED = "Rejected"
    WORKER_FAILED = "WorkerFailed"
    ROUTER_FAILED = "RouterFailed"
    IMAGE_PULL_FAILED = "ImagePullFailed"
    CONTAINER_NOT_STARTED = "ContainerNotStarted"
    MOUNT_FAILED = "MountFailed"
    EVICTED = "Evicted"
    UNSCHEDULABLE = "Unschedulable"
    HANDOFF_FAILED = "HandoffFailed"


@dataclass(frozen=True)
class Problem:
    reason: Reason
    words: str
    pod: str | None = None
    # Whether only a change to the spec can be expected to help.
    is_lasting: bool = False
    # Whether it would help if another worker left.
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
    def rank(self) -> tuple[int, str]:
        return list(Reason).index(self.reason), self.pod or ""


LEADER_WORKER_SET_MISSING = Problem(
    Reason.LEADER_WORKER_SET_MISSING,
    "this cluster has no LeaderWorkerSet CRD. Install LeaderWorkerSet with `kubectl apply "
    "--server-side -f https://github.com/kubernetes-sigs/lws/releases/download/v0.10.0/"
    "manifests.yaml`; the operator then goes on by itself",
)


def problem_of(pod: Object, warnings: Sequence[Object] = ()) -> Problem | None:
    """`warnings` are Events of the pod's namespace."""
    name, status = pod["metadata"]["name"], pod.get("status", {})
    if has_ended(pod):
        is_evicted = status.get("reason") == "Evicted"
        return (
            Problem(Reason.EVICTED, status.get("message", "evicted"), name) if is_evicted else None
        )
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable":
            words = condition.get("message", "no node fits")
            return Problem(Reason.UNSCHEDULABLE, words, name, is_for_room=True)
    is_router = labels_of(pod).get(ROLE_LABEL) == ROUTER
    failure = Reason.ROUTER_FAILED if is_router else Reason.WORKER_FAILED
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    found = (_container_problem(each, name, failure) for each in containers if not each["ready"])
    return next(filter(None, found), None) or _warned_of(pod, warnings)


def refusal_of(worker_set: str, warnings: Sequence[Object]) -> Problem | None:
    """A quota or a policy that keeps a set's pods from being made. Only Events tell of it."""
    words = _latest(_about("StatefulSet", worker_set, warnings), "FailedCreate")
    if words is None:
        return None
    return Problem(Reason.REJECTED, words, is_for_room="exceeded quota" in words)


def _warned_of(pod: Object, warnings: Sequence[Object]) -> Problem | None:
    name = pod["metadata"]["name"]
    events = _about("Pod", name, warnings)
    # A first failure to mount is common, and passes by itself.
    repeated = (
        each
        for each in events
        if each["involvedObject"].get("uid") == pod["metadata"].get("uid")
        and each.get("count", 1) > 1
    )
    if _lacks_sandbox(pod) and (words := _latest(repeated, *_MOUNT_FAILURES)):
        return Problem(Reason.MOUNT_FAILED, words, name)
    # An evicted worker is replaced at once, by a pod of the same name.
    if words := _latest(events, "Evicted"):
        return Problem(Reason.EVICTED, words, name)
    return None


def _lacks_sandbox(pod: Object) -> bool:
    """The kubelet makes one once all volumes are mounted."""
    status = pod.get("status", {})
    holding = {each["type"] for each in status.get("conditions", ()) if each["status"] == "True"}
    return status.get("phase") == "Pending" and "PodReadyToStartContainers" not in holding


def _about(kind: str, name: str, events: Iterable[Object]) -> list[Object]:
    return [
        each
        for each in events
        if (each["involvedObject"].get("kind"), each["involvedObject"].get("name")) == (kind, name)
    ]


def _latest(events: Iterable[Object], *reasons: str) -> str | None:
    matching = [each for each in events if each.get("reason") in reasons and each.get("message")]
    latest = max(matching, key=lambda each: each.get("lastTimestamp") or "", default=None)
    return str(latest["message"]).strip() if latest else None


def _container_problem(container: Object, pod: str, failure: Reason) -> Problem | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    words = waiting.get("message") or waiting.get("reason", "")
    if waiting.get("reason") in _PULL_FAILURES:
        return Problem(Reason.IMAGE_PULL_FAILED, words, pod, is_lasting=True)
    if waiting.get("reason") in _START_FAILURES:
        return Problem(Reason.CONTAINER_NOT_STARTED, words, pod, is_lasting=True)
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended or ended["exitCode"] == 0:
        return None
    code, cause = ended["exitCode"], ended.get("reason", "Error")
    summary = f"container {container['name']} exited with code {code} ({cause})"
    # A process that the kernel killed had no last words: its message is just the end of its log.
    words = ended.get("message", "").strip() if cause != "OOMKilled" else ""
    return Problem(failure, words or summary, pod, is_lasting=code == _CONFIG_ERROR_EXIT)
