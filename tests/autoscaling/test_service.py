"""What surrounds the policy: the spec, the pods' start-up times, and reading a router."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from disagg_api.spec import Spec
from disagg_operator.autoscaler.inputs import (
    MAX_ANSWER_BYTES,
    UNKNOWN_START_UP_S,
    read_load,
    start_up_s,
)
from disagg_operator.resources import children
from disagg_operator.resources.owner import Owner
from disagg_operator.settings import Settings
from tests.autoscaling.fleet import Fleet

TARGETS = {"timeToFirstToken": "2s", "timeBetweenTokens": "40ms", "gpuBudget": 4}
FIGURES = Fleet({"prefill": 1, "decode": 1}).figures()[0]


def spec(**fields):
    return Spec.model_validate({"model": {"name": "org/model"}, "autoscaling": TARGETS} | fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"autoscaling": {}}, r"autoscaling\.timeToFirstToken"),
        ({"prefill": {"replicas": 0}}, "autoscaling: .* one has 0 replicas"),
        ({"decode": {"parallel": {"tensor": 4}}}, r"autoscaling\.gpuBudget: .* take 5 GPUs"),
        (
            {"autoscaling": TARGETS | {"decode": {"minReplicas": 2, "maxReplicas": 1}}},
            r"autoscaling\.decode\.minReplicas: 2 is above maxReplicas, 1",
        ),
    ],
)
def test_a_bad_combination_is_refused_by_name(fields, words):
    with pytest.raises(ValueError, match=words):
        spec(**fields)


def test_autoscaling_is_in_nothing_that_pods_are_made_from():
    with_it, without = (
        children.render(Owner("chat", "team"), each, Settings())
        for each in (spec(), spec(autoscaling=None))
    )
    assert with_it == without


def pod(created, ready, *, restarts=0, is_ready=True):
    condition = {
        "type": "Ready",
        "status": str(is_ready),
        "lastTransitionTime": f"2026-01-01T{ready}Z",
    }
    return {
        "metadata": {"creationTimestamp": f"2026-01-01T{created}Z"},
        "status": {"conditions": [condition], "containerStatuses": [{"restartCount": restarts}]},
    }


def test_start_up_is_the_median_of_new_pods_that_started_cleanly():
    clean = [pod("10:00:00", "10:01:00"), pod("10:00:00", "10:02:00"), pod("10:00:00", "10:20:00")]
    others = [pod("11:00:00", "11:29:00", restarts=1), pod("11:00:00", "11:00:01", is_ready=False)]
    assert start_up_s(clean + others) == 120
    assert start_up_s(others) == UNKNOWN_START_UP_S


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ({"status": 401}, "status 401"),
        ({"status": 302, "headers": {"Location": "/"}}, "status 302"),
        ({"body": b"<html>"}, "as a router does"),
        ({"body": FIGURES.replace(b'"waiting":0', b'"waiting":NaN')}, "as a router does"),
        ({"body": FIGURES.replace(b'"waiting":0', b'"waiting":-1')}, "as a router does"),
        ({"body": FIGURES + b" " * MAX_ANSWER_BYTES}, "bytes"),
    ],
)
async def test_an_answer_that_is_not_figures_is_a_silent_router(answer, words):
    answers = [{"body": FIGURES}, answer]

    async def handle(_):
        return web.Response(**answers.pop(0))

    app = web.Application()
    app.router.add_get("/", handle)
    async with Server(app) as server:
        url = str(server.make_url("/"))
        assert len((await read_load(url)).workers) == 2
        assert words in await read_load(url)
