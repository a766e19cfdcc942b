"""The figures that the autoscaler reads."""

from dataclasses import fields

from disagg_api.load import RouterLoad, Traffic, Work, WorkerLoad
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.dispatch.worker import Worker


def router_load(router_id: str, traffic: Traffic, dispatcher: Dispatcher) -> RouterLoad:
    workers = dispatcher.fleet.workers
    placed = sum(not a.generation.tokens for worker in workers for a in worker.attempts.values())
    loaded = [_worker_load(worker) for worker in workers if worker.load.kv_total]
    return RouterLoad(router_id, dispatcher.waiting + placed, traffic, loaded)


def _worker_load(worker: Worker) -> WorkerLoad:
    load = worker.load
    return WorkerLoad(
        id=worker.info.incarnation,
        role=worker.endpoint.role,
        max_batch_size=worker.info.max_batch_size,
        running=max(0, load.requests - load.waiting),
        kv_held=load.kv_held,
        kv_total=load.kv_total,
        work=Work(*(getattr(load.work, each.name) for each in fields(Work))),
    )
