"""Each rank's agent for LoRA adapters, and the leader's calls to those of its followers."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from disagg_api.errors import Code, ConfigError, DownloadError, RequestError, adapter_error
from disagg_api.model_files.adapters import fetch_version
from disagg_api.streams import error_from_wire, error_to_wire
from disagg_api.v1 import ranks_pb2 as pb
from disagg_worker.core.adapters import Adapter
from disagg_worker.engine.adapters import AdapterAgent
from disagg_worker.executor.startup import ModelRunner
from disagg_worker.kv_transfer.context import adapter_from_wire, adapter_to_wire
from disagg_worker.kv_transfer.remote_agent import RemoteAgent

DOWNLOAD_THREADS = 8
LOAD_THREADS = 2


def local_agent(runner: ModelRunner) -> AdapterAgent | None:
    if (store := runner.model.adapters) is None:
        return None
    # Apart, so that no load waits for another adapter's download.
    downloads = ThreadPoolExecutor(DOWNLOAD_THREADS, "adapter-download")
    loads = ThreadPoolExecutor(LOAD_THREADS, "adapter-load")

    def prepare(adapter: Adapter, slot: int | None) -> None:
        folder = fetch_version(adapter.path, adapter.version)
        try:
            if slot is None:
                store.check(folder)
            else:
                store.load(slot, folder, runner.write_weights)
        finally:
            # If they changed meanwhile, neither the weights nor a refusal are this version's.
            fetch_version(adapter.path, adapter.version)

    async def agent(adapter: Adapter, slot: int | None) -> RequestError | None:
        try:
            threads = downloads if slot is None else loads
            await asyncio.wrap_future(threads.submit(prepare, adapter, slot))
        except (ConfigError, DownloadError, MemoryError) as error:
            return adapter_error(adapter.name, error)
        return None

    return agent


def remote_agent(follower: RemoteAgent) -> AdapterAgent:
    async def agent(adapter: Adapter, slot: int | None) -> RequestError | None:
        call = pb.AdapterCall(adapter=adapter_to_wire(adapter), slot=slot)
        reply = await follower.start(pb.AgentCall(adapter=call))
        if reply.HasField("link_error"):
            return RequestError(Code.WORKER_LOST, reply.link_error)
        return error_from_wire(reply.adapter_error) if reply.HasField("adapter_error") else None

    return agent


async def answer_adapter_call(
    agent: AdapterAgent, call: pb.AgentCall, post: Callable[[pb.AgentReply], None]
) -> None:
    adapter, slot = adapter_from_wire(call.adapter.adapter), call.adapter.slot
    assert adapter is not None
    error = await agent(adapter, slot if call.adapter.HasField("slot") else None)
    post(pb.AgentReply(number=call.number, adapter_error=error_to_wire(error) if error else None))
