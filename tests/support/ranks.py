"""Runs a function as every rank of a worker, on threads that are joined by real gloo.

logits = on_ranks(Topology(tensor=2), lambda shard, peers: run(shard, peers.collectives))[0]
"""

import threading
from concurrent.futures import FIRST_EXCEPTION, Future, wait

from disagg_worker.distributed.collectives import peers_over
from disagg_worker.distributed.interface import SingleRank, Store
from disagg_worker.distributed.mesh import Mesh

TIMEOUT_S = 240


def on_ranks(topology, function):
    """Gives each rank's `function(shard, peers)`, or raises the first exception of any."""
    if topology.ranks == 1:
        return [function(topology.shards[0], SingleRank())]
    store = Store(lambda key, value: store.receive(key, value))
    # A mesh that is freed closes its connections, which slower ranks may still be using.
    meshes, results = [], [Future() for _ in topology.shards]

    def run(shard, result):
        try:
            meshes.append(mesh := Mesh(shard, "127.0.0.1", store))
            result.set_result(function(shard, peers_over(mesh, "cpu")))
        except BaseException as error:
            result.set_exception(error)

    for arguments in zip(topology.shards, results, strict=True):
        # When one fails, the others wait for it for ever.
        threading.Thread(target=run, args=arguments, daemon=True).start()
    for result in wait(results, TIMEOUT_S, FIRST_EXCEPTION).done:
        result.result()
    return [result.result(0) for result in results]
