"""Times the one-shot all-reduce against NCCL's by size, in CUDA graphs, on all of a host's GPUs."""

import argparse
import multiprocessing
import os
import statistics
import sys
import threading
import time
from contextlib import nullcontext
from functools import partial
from multiprocessing.connection import wait

import torch

from disagg_worker.core.topology import Topology
from disagg_worker.distributed.collectives import DeviceCollectives
from disagg_worker.distributed.interface import Store
from disagg_worker.distributed.mesh import Mesh
from disagg_worker.distributed.one_shot import MAX_READ_BYTES, choose_one_shot
from disagg_worker.executor.device import open_device
from disagg_worker.server.fork import die_with
from disagg_worker.utils import cuda_driver
from tests.gpu.symmetric_memory import SymmetricMemory

# DeepSeek-V3's.
HIDDEN_SIZE = 7168
TOKENS = (1, 4, 8, 16, 32, 64, 128, 256)
CALLS_PER_GRAPH = 100
REPLAYS = 9


def store_over(inboxes, rank):
    def publish(*entry):
        for inbox in inboxes:
            inbox.put(entry)

    def deliver():
        while True:
            store.receive(*inboxes[rank].get())

    store = Store(publish)
    threading.Thread(target=deliver, daemon=True).start()
    return store


def microseconds(mesh, device, all_reduce, tokens, calls):
    """One call's time on the slowest rank. The replayed graph's sum is checked too."""
    stream, ranks = device.stream(), mesh.shard.topology.ranks
    x = torch.zeros(tokens, HIDDEN_SIZE, dtype=torch.bfloat16, device=device.where)
    out = torch.empty_like(x)
    device.settle()

    def work():
        for _ in range(calls):
            all_reduce(x, out)

    replay, times_s = stream.graph_pool()(work), []
    for turn in range(REPLAYS):
        with stream.current():
            x.fill_(mesh.shard.rank + turn)
            # The first replay lines the ranks up.
            replay()
            stream.record()()
            start_s = time.perf_counter()
            replay()
            stream.record()()
            times_s.append(time.perf_counter() - start_s)
        if not bool((out == sum(range(ranks)) + ranks * turn).all()):
            sys.exit(f"rank {mesh.shard.rank} got a wrong sum of {tokens} tokens")
    return max(mesh.gather_json(statistics.median(times_s))) / calls * 1e6


def run_rank(shard, inboxes, toy):
    die_with(multiprocessing.parent_process().pid)
    cuda_driver.select_gpu(shard.rank)
    device, ranks = open_device("cpu" if toy else "cuda"), shard.topology.ranks
    mesh = Mesh(shard, "127.0.0.1", store_over(inboxes, shard.rank))
    say = partial(print, flush=True) if shard.rank == 0 else lambda line: None
    sizes, calls = (TOKENS[:2], 1) if toy else (TOKENS, CALLS_PER_GRAPH)
    token_bytes = HIDDEN_SIZE * torch.bfloat16.itemsize
    nccl = DeviceCollectives(shard, mesh.gloo_group if toy else mesh.nccl_group, device.where)
    with SymmetricMemory().installed() if toy else nullcontext():
        one_shot = choose_one_shot(
            mesh, nccl.tp_group, device.where, ranks, sizes[-1] * token_bytes
        )
        ways = [nccl.all_reduce] + ([one_shot.all_reduce] if one_shot else [])
        say("tokens    KiB  NCCL us" + ("  one-shot us  a worker uses" if one_shot else ""))
        for tokens in sizes:
            nccl_us, *others = (microseconds(mesh, device, way, tokens, calls) for way in ways)
            line = f"{tokens:6}  {tokens * token_bytes >> 10:5}  {nccl_us:7.1f}"
            for one_shot_us in others:
                is_used = tokens * token_bytes * ranks <= MAX_READ_BYTES
                verdict = "" if toy or is_used == (one_shot_us < nccl_us) else ", the SLOWER"
                line += f"  {one_shot_us:11.1f}  {'one-shot' if is_used else 'NCCL'}{verdict}"
            say(line)
    mesh.gather([])
    os._exit(0)  # NCCL's destructor may wait for ranks that have left.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="only try it, on the CPU over gloo")
    toy = parser.parse_args().toy
    ranks = 2 if toy else torch.cuda.device_count()
    if ranks < 2:
        print(f"Nothing was timed: an all-reduce needs two GPUs, and this host has {ranks}")
        return
    print("The CPU: these figures mean nothing" if toy else f"{ranks} GPUs, bfloat16", flush=True)
    # Counting the GPUs may have started CUDA, which does not survive a fork.
    context = multiprocessing.get_context("fork" if toy else "spawn")
    inboxes = [context.SimpleQueue() for _ in range(ranks)]
    running = [
        context.Process(target=run_rank, args=(shard, inboxes, toy), daemon=True)
        for shard in Topology(tensor=ranks).shards
    ]
    for process in running:
        process.start()
    while running:
        wait([process.sentinel for process in running])
        if any(process.exitcode for process in running):
            sys.exit("a rank failed")  # This ends the others, which are daemons.
        running = [process for process in running if process.exitcode != 0]


if __name__ == "__main__":
    main()
