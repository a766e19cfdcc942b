"""Gathers the policy's inputs: worker counts from the last reconcile, and the routers' load."""

import asyncio
from datetime import datetime
from statistics import median

from disagg_api.kubernetes import Object
from disagg_api.load import LOAD_PATH, RouterLoad, parse_load
from disagg_api.spec import ROLES, RoleName
from disagg_operator.autoscaler.budget import RolePool
from disagg_operator.plan.observed import is_ready, router_address_of
from disagg_operator.plan.planner import AutoscalerInput
from disagg_operator.resources.children import ROUTER
from disagg_operator.router_client import read_page

UNKNOWN_START_UP_S = 300.0
# A pod that took longer was waiting for something else, such as a node.
MAX_START_UP_S = 1800.0
NEWEST_PODS = 5
TIMEOUT_S = 3.0
# Twice what 2,000 workers take.
MAX_ANSWER_BYTES = 2 << 20


def pools_of(inputs: AutoscalerInput) -> dict[RoleName, RolePool]:
    observed = inputs.observed
    return {
        role: RolePool(
            replicas=inputs.replicas[role],
            ready=observed.ready_count(role),
            present=observed.count(role),
            gpus_each=inputs.spec.role(role).parallel.ranks,
            start_up_s=start_up_s(observed.pods_of(role)),
        )
        for role in ROLES
    }


def start_up_s(pods: list[Object]) -> float:
    """Returns the median time from creation to readiness of the newest pods."""
    spans = sorted(span for pod in pods if (span := _start_up(pod)))[-NEWEST_PODS:]
    if not spans:
        return UNKNOWN_START_UP_S
    return min(median(max(ready - created, 0) for created, ready in spans), MAX_START_UP_S)


def _start_up(pod: Object) -> tuple[float, float] | None:
    status = pod.get("status", {})
    if not is_ready(pod) or any(
        each["restartCount"] for each in status.get("containerStatuses", ())
    ):
        return None
    ready = next(each for each in status["conditions"] if each["type"] == "Ready")
    if not (ready_at := ready.get("lastTransitionTime")):
        return None
    return _unix_s(pod["metadata"]["creationTimestamp"]), _unix_s(ready_at)


def _unix_s(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


async def read_routers(
    inputs: AutoscalerInput, timeout_s: float = TIMEOUT_S
) -> tuple[list[RouterLoad], list[str]]:
    """Returns the loads of the routers that answer, and an error for each ready one that fails."""
    pods = [pod for pod in inputs.observed.pods_of(ROUTER) if router_address_of(pod)]
    urls = (f"http://{router_address_of(pod)}{LOAD_PATH}" for pod in pods)
    answers = await asyncio.gather(*(read_load(url, timeout_s) for url in urls))
    silent = [
        f"router {pod['metadata']['name']} gives no figures: {answer}"
        for pod, answer in zip(pods, answers, strict=True)
        if isinstance(answer, str) and is_ready(pod)
    ]
    return [answer for answer in answers if isinstance(answer, RouterLoad)], silent


async def read_load(url: str, timeout_s: float = TIMEOUT_S) -> RouterLoad | str:
    """Returns a router's load, or an error message."""
    try:
        status, body = await read_page(url, timeout_s=timeout_s, max_bytes=MAX_ANSWER_BYTES)
        return parse_load(body) if status == 200 else f"{url} answers with status {status}"
    except ConnectionError as error:
        return str(error)
    except ValueError:
        return f"{url} does not answer as a router does"
