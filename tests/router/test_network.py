"""A worker's network, from its ranks through a real router to the condition and the Event."""

from disagg_api.v1 import worker_pb2 as pb
from disagg_cli.commands.status import _describe
from disagg_operator.controller.network import CONDITION, with_network
from disagg_operator.controller.reconciler import ask_router
from disagg_operator.plan.observed import Observed
from disagg_operator.plan.planner import Plan
from disagg_operator.plan.status import Condition, condition_of
from disagg_operator.resources.owner import Owner
from disagg_worker.server.network import merged
from tests.support.polling import until
from tests.support.simulated_cluster import Cluster

SLOW = pb.Network(collectives=["NET/Socket"], rdma=["mlx5_0:1"], fallback="NCCL uses NET/Socket")


async def test_a_followers_fallback_reaches_the_status_the_condition_and_one_event(router, worker):
    resource = Cluster().settle().resource
    planned = Plan(resource["status"])

    class WithRouter(Observed):
        is_waiting, router_addresses = False, [f"127.0.0.1:{router.port}"]

    async def reconcile(now, *ranks):
        if ranks:
            worker.info.network.CopyFrom(merged(ranks))
            worker.update()
            (known,) = router.dispatcher.fleet.workers
            await until(lambda: known.info.network == merged(ranks))
        _, network = await ask_router(WithRouter(Owner.of(resource)))
        result = with_network(planned, resource, network, now)
        resource["status"] = result.status
        return condition_of(result.status, CONDITION), result.event

    assert await reconcile("0") == ({}, None)
    leader = pb.Network(kv=["rc_mlx5/mlx5_0:1"], collectives=["P2P"])
    fast, event = await reconcile("1", leader)
    assert (fast["status"], event) == ("False", None)
    assert fast["message"] == "KV: rc_mlx5/mlx5_0:1; collectives: P2P"

    slow, event = await reconcile("2", leader, SLOW)
    assert Condition.model_validate(slow).status == "True"
    assert (slow["lastTransitionTime"], event["reason"]) == ("2", "SlowFallback")
    assert event["message"] == f"decode at {worker.endpoint.address}, rank 1: NCCL uses NET/Socket"
    assert await reconcile("3") == (slow, None)
    WithRouter.is_waiting = True
    assert await reconcile("4") == (slow, None)

    async with router.http.get("/status") as response:
        status = await response.json()
    assert status["workers"][0]["network"]["collectives"] == ["NET/Socket", "P2P"]
    _, table, note = _describe(status)
    assert [str(cell) for cell in table.columns[-1].cells] == ["rc_mlx5/mlx5_0:1,NET/Socket,P2P"]
    assert str(note).endswith("rank 1: NCCL uses NET/Socket")
