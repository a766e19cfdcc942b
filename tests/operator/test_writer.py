"""The requests that a plan turns into."""

import pytest

from disagg_api.kubernetes_client import ApiError
from disagg_operator.controller.writer import RejectedError, Writer
from disagg_operator.plan.observed import Observed
from disagg_operator.plan.planner import Plan
from disagg_operator.resources import kinds
from tests.support.simulated_cluster import OWNER

SERVICE = kinds.SERVICE.new(OWNER.metadata("chat"), spec={})
SECRET = kinds.SECRET.new(OWNER.metadata("chat-worker-token"))
OLD_SET = kinds.LEADER_WORKER_SET.new(OWNER.metadata("chat-decode-old") | {"uid": "old"})
TEMPLATE = {"metadata": {"labels": OWNER.labels("decode")}, "spec": {}}
NEW_SET = kinds.LEADER_WORKER_SET.new(
    OWNER.metadata("chat-decode-new"), spec={"leaderWorkerTemplate": {"workerTemplate": TEMPLATE}}
)
RESOURCE = {"metadata": {"name": "chat", "namespace": "team", "uid": OWNER.uid}, "status": {}}
APPLY, MERGE = "application/apply-patch+yaml", "application/merge-patch+json"


class Recorder:
    """Refuses the first request with `status`, if given."""

    def __init__(self, status=None, words="over quota"):
        self.requests = []
        self.dry_runs = []
        self._status = status
        self._words = words

    async def request(self, method, path, body, query=None, headers=None):
        self.requests.append((headers or {}).get("Content-Type", method))
        if query == {"dryRun": "All"}:
            self.dry_runs.append(body)
        if self._status and len(self.requests) == 1:
            raise ApiError(self._status, self._words)
        return body


def seeing(*items):
    stored = (item | {"metadata": item["metadata"] | {"uid": "child"}} for item in items)
    return Observed(OWNER, {kinds.key_of(item): item for item in stored})


async def test_nothing_old_goes_when_its_replacement_is_rejected():
    client = Recorder(403)
    plan = Plan({}, [SERVICE], scalings=[(OLD_SET, 0)], deletions=[OLD_SET])
    with pytest.raises(RejectedError, match="Service chat: over quota"):
        await Writer(client, b"key").write_children(plan, seeing())
    assert client.requests == [APPLY]


async def test_no_set_is_made_of_a_template_that_is_no_valid_pod():
    client = Recorder(422, 'Deployment.apps "x" is invalid: spec.template.spec.volumes: wrong')
    with pytest.raises(RejectedError, match=r"chat-decode-new: spec\.template\.spec\.volumes"):
        await Writer(client, b"key").write_children(Plan({}, [NEW_SET]), seeing())
    assert client.requests == ["POST"]
    assert [each["spec"]["template"] for each in client.dry_runs] == [TEMPLATE]


@pytest.mark.parametrize("status", [None, 403, 422])
async def test_a_policy_for_deployments_does_not_hold_up_a_set(status):
    client = Recorder(status, 'deployments.apps "x" is forbidden: too few replicas')
    await Writer(client, b"key").write_children(Plan({}, [NEW_SET]), seeing())
    assert client.requests == ["POST", APPLY]


@pytest.mark.parametrize(
    ("pod", "words"),
    [
        ({"volumes": [{"name": "weights", "image": {"reference": "m"}}]}, "no image volumes"),
        ({"resourceClaims": [{"name": "gpus"}]}, "no dynamic resource allocation"),
    ],
)
async def test_no_set_is_made_of_a_template_that_the_api_server_would_strip(pod, words):
    class Stripping:
        async def request(self, *_, **__):
            return {"spec": {"template": TEMPLATE}}

    group = {"workerTemplate": TEMPLATE | {"spec": pod}}
    plan = Plan({}, [NEW_SET | {"spec": {"leaderWorkerTemplate": group}}])
    await Writer(Recorder(), b"key").write_children(plan, seeing())
    with pytest.raises(RejectedError, match=words):
        await Writer(Stripping(), b"key").write_children(plan, seeing())


async def test_a_busy_api_server_is_no_rejection():
    with pytest.raises(ApiError):
        await Writer(Recorder(429), b"key").write_children(Plan({}, [SERVICE]), seeing())


async def test_an_edit_that_clashes_with_an_apply_is_first_replaced():
    client = Recorder(422)
    await Writer(client, b"key").write_children(Plan({}, [SERVICE]), seeing(SERVICE))
    assert client.requests == [APPLY, MERGE, APPLY]


@pytest.mark.parametrize(("existing", "requests"), [((), ["POST"]), ((SECRET,), [])])
async def test_the_token_is_made_once_and_never_written_again(existing, requests):
    client = Recorder()
    await Writer(client, b"key").write_children(Plan({}, [SECRET]), seeing(*existing))
    assert client.requests == requests


async def test_an_unchanged_status_is_not_written():
    client = Recorder()
    await Writer(client, b"key").write_status(Plan({}), RESOURCE)
    assert client.requests == []


@pytest.mark.parametrize("status", [403, 409])
async def test_a_refused_event_does_not_hold_up_the_status(status):
    client = Recorder(status)
    about = RESOURCE["metadata"]
    event = kinds.EVENT.new(about, involvedObject=about, message="failed")
    await Writer(client, b"key").write_status(Plan({"revision": "a"}, event=event), RESOURCE)
    assert client.requests == ["POST", APPLY]
