"""Why a deployment is not getting ready, in the words of whatever failed."""

from dataclasses import dataclass
from enum import StrEnum

from disagg_api.kubernetes import ROLE_LABEL, Object, labels_of
from disagg_operator.children import ROUTER

MAX_MESSAGE_CHARACTERS = 1000
_CONFIG_ERROR_EXIT = 2
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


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
    UNSCHEDULABLE = "Unschedulable"


@dataclass(frozen=True)
class Problem:
    reason: Reason
    words: str
    pod: str | None = None
    # Whether only a change to the spec can be expected to help.
    is_lasting: bool = False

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


def problem_of(pod: Object) -> Problem | None:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable":
            return Problem(Reason.UNSCHEDULABLE, condition.get("message", "no node fits"), name)
    is_router = labels_of(pod).get(ROLE_LABEL) == ROUTER
    failure = Reason.ROUTER_FAILED if is_router else Reason.WORKER_FAILED
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    found = (_container_problem(each, name, failure) for each in containers if not each["ready"])
    return next(filter(None, found), None)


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
