"""The metrics under vLLM's names mean what they mean there, and add up over routers."""

import asyncio
import time

import aiohttp
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from disagg_api.errors import Code
from disagg_api.spec import Spec
from disagg_api.v1 import worker_pb2 as pb
from tests.router.scripted import ScriptedWorker
from tests.router.test_http import MODEL, complete
from tests.support.polling import until
from tests.support.routers import listening, running_router

ENGINE = {"model_name": MODEL, "engine": "0"}


class Scrape:
    def __init__(self, text):
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        (sample,) = (s for s in self.named(name) if s.labels == ENGINE | labels)
        return sample.value

    def named(self, name):
        return [sample for sample in self.samples if sample.name == f"vllm:{name}"]

    def by(self, label, name):
        return {sample.labels[label]: sample.value for sample in self.named(name) if sample.value}


async def scrape(router):
    return Scrape(await (await router.http.get("/metrics")).text())


async def report(router, worker, **load):
    """Has the worker report this load, and waits until the router has it."""
    load = worker.fixed_load = pb.WorkerLoad(**load)
    worker.send()
    await until(lambda: load in [each.load for each in router.dispatcher.fleet.workers])


@pytest.fixture
async def router(start_router, worker):
    return await start_router(worker, vllmMetrics=True)


async def test_they_are_off_by_default(start_router, worker):
    samples = (await scrape(await start_router(worker))).samples
    assert samples
    assert [sample.name for sample in samples if "vllm" in sample.name] == []


async def test_each_choice_counts_as_a_request(router, worker):
    worker.stats = pb.Stats(disk_tokens=1, preemptions=1, drafted=[4, 3], accepted=[2, 1])
    await complete(router, [[5, 6, 7], [5, 6, 7, 8, 9]], n=2, max_tokens=6, ignore_eos=True)
    vllm = await scrape(router)
    assert vllm.by("finished_reason", "request_success_total") == {"length": 4}
    expected = {
        "prompt_tokens_total": 16,
        "generation_tokens_total": 24,
        # The worker has two tokens of each prompt, one of them from its disk.
        "prefix_cache_queries_total": 16,
        "prefix_cache_hits_total": 4,
        "external_prefix_cache_queries_total": 12,
        "external_prefix_cache_hits_total": 4,
        "num_preemptions_total": 4,
        "spec_decode_num_drafts_total": 16,
        "spec_decode_num_draft_tokens_total": 28,
        "spec_decode_num_accepted_tokens_total": 12,
        "request_prompt_tokens_sum": 16,
        "request_generation_tokens_sum": 24,
        "request_max_num_generation_tokens_count": 2,
        "request_max_num_generation_tokens_sum": 12,
        "time_to_first_token_seconds_count": 4,
        "e2e_request_latency_seconds_count": 4,
    }
    assert {name: vllm(name) for name in expected} == expected
    assert vllm.by("position", "spec_decode_num_accepted_tokens_per_pos_total") == {"0": 8, "1": 4}


async def test_the_times_are_those_of_the_request_s_phases(router, worker):
    worker.step_s, worker.stats = 0.02, pb.Stats(queue_s=0.005, prefill_s=0.004, transfer_s=0.003)
    reply = await complete(router, max_tokens=5, ignore_eos=True, return_stats=True)
    spent = {name: phase["us"] / 1e6 for name, phase in reply.stats["phases"].items()}
    prefill_s = spent["prefill"] + spent["transfer"] + spent["network"]
    expected = {
        "request_queue_time": spent["queue"],
        "request_prefill_time": prefill_s,
        "request_decode_time": spent["decode"],
        "request_inference_time": prefill_s + spent["decode"],
        "request_time_per_output_token": spent["decode"] / 4,
        "e2e_request_latency": sum(spent.values()) - spent["reply"],
    }
    vllm = await scrape(router)
    assert min(expected.values()) > 0
    assert {name: vllm(f"{name}_seconds_sum") for name in expected} == pytest.approx(expected)
    (ours,) = (s.value for s in vllm.samples if s.name == "disagg_inter_token_latency_seconds_sum")
    assert vllm("inter_token_latency_seconds_sum") == ours > 0


async def test_the_buckets_are_vllm_s_and_those_of_tokens_end_at_the_context(router):
    vllm = await scrape(router)

    def bounds(name):
        return " ".join(sample.labels["le"] for sample in vllm.named(f"{name}_bucket"))

    assert bounds("request_prompt_tokens").endswith("100.0 200.0 500.0 1000.0 2000.0 +Inf")
    assert bounds("inter_token_latency_seconds") == bounds("request_time_per_output_token_seconds")
    assert bounds("inter_token_latency_seconds").startswith("0.01 0.025 0.05 0.075 0.1 0.15 0.2")


async def test_a_stop_string_and_an_error_are_counted_and_a_client_that_leaves_is_not(
    router, worker, tokenizer
):
    worker.script, worker.hold_after = tokenizer.backend.encode("one two three").ids, 3
    await complete(router, stop=" two")
    async with await complete(router, stream=True) as stream:
        await anext(stream)
    await until(lambda: not router.dispatcher.running)
    worker.on_submit = lambda _: pb.Error(code=Code.INVALID_REQUEST.value, message="no")
    with pytest.raises(openai.BadRequestError):
        await complete(router)
    vllm = await scrape(router)
    assert vllm.by("finished_reason", "request_success_total") == {"stop": 1, "error": 1}
    assert vllm("e2e_request_latency_seconds_count") == 1


@pytest.mark.parametrize(
    ("fields", "tokens"), [({"stop": " two"}, 2), ({"max_tokens": 0, "echo": True}, 0)]
)
async def test_tokens_that_the_router_drops_are_not_counted(
    router, worker, tokenizer, fields, tokens
):
    worker.script, worker.tokens_per_frame = tokenizer.backend.encode("one two three four").ids, 4
    assert (await complete(router, **fields)).usage.completion_tokens == tokens
    vllm = await scrape(router)
    assert vllm("generation_tokens_total") == tokens
    assert vllm("request_generation_tokens_sum") == tokens
    assert vllm("request_max_num_generation_tokens_sum") == tokens


async def test_a_router_has_its_own_queue_and_its_share_of_a_worker_s(start_router, start_worker):
    worker = await start_worker(max_batch_size=4)
    worker.hold_after = 0
    router = await start_router(worker, vllmMetrics=True)
    request = asyncio.create_task(complete(router, n=5))
    await until(lambda: len(worker.running) == 4)

    async def running_and_waiting(**load):
        await report(router, worker, **load)
        vllm = await scrape(router)
        return vllm("num_requests_running"), vllm("num_requests_waiting")

    assert await running_and_waiting(requests=4) == (4, 1)
    assert await running_and_waiting(requests=4, waiting=3) == (1, 4)
    # Another router has as many there, and counts the other half.
    assert await running_and_waiting(requests=8, waiting=6, routers=2) == (1, 4)
    # Those prompts wait on the workers that will decode them.
    assert await running_and_waiting(requests=9, waiting=5, prompts_for_others=5) == (4, 1)
    request.cancel()


async def test_the_cache_is_that_of_all_workers_and_cached_blocks_are_free(
    start_router, start_worker
):
    first, second = await start_worker(block_tokens=32), await start_worker(block_tokens=32)
    router = await start_router(first, second, vllmMetrics=True)
    await until(lambda: len(router.dispatcher.fleet.ready_workers.decodes) == 2)
    await report(router, first, kv_total=60, kv_held=30, kv_cached=30)
    await report(router, second, kv_total=40, kv_held=10)
    vllm = await scrape(router)
    assert vllm("kv_cache_usage_perc") == 0.4
    (info,) = vllm.named("cache_config_info")
    assert (info.labels["block_size"], info.labels["num_gpu_blocks"]) == ("32", "100")


async def test_a_lone_worker_s_block_size_is_given(start_router, start_worker):
    router = await start_router(await start_worker(block_tokens=64), vllmMetrics=True)
    (info,) = (await scrape(router)).named("cache_config_info")
    assert info.labels["block_size"] == "64"


async def test_routers_share_a_worker_s_steps_and_a_restart_takes_none_back(router, worker):
    async def counted(steps, tokens):
        work = {"steps": steps, "generated_tokens": tokens, "mixed": {"prompt_tokens": tokens}}
        await report(router, worker, routers=2, work=work)
        vllm = await scrape(router)
        return vllm("iteration_tokens_total_count"), vllm("iteration_tokens_total_sum")

    assert await counted(100, 1000) == (0, 0)
    assert await counted(120, 1050) == (10, 50)
    worker.update(incarnation="restarted")
    assert await counted(2, 2) == (10, 50)
    assert await counted(4, 6) == (11, 54)


async def test_the_adapters_on_workers_and_in_the_queue_are_named(tokenizer, cleanup, tmp_path):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / name).write_text("{}")
    adapters = [{"name": name, "path": str(tmp_path)} for name in ("sql", "law", "art", "unused")]
    spec = {"model": {"name": MODEL, "adapters": adapters}, "engine": {"lora": {"slots": 5}}}
    spec |= {"prefill": {"replicas": 0}, "router": {"vllmMetrics": True}}
    worker = ScriptedWorker(max_batch_size=3, knows_adapters=True)
    worker.hold_after = 0
    async with (
        listening(worker) as endpoint,
        running_router(Spec.model_validate(spec), tokenizer, [endpoint]) as router,
    ):
        router.http = await cleanup.enter_async_context(aiohttp.ClientSession(router.url))
        dispatcher, requests = router.dispatcher, []
        await until(lambda: dispatcher.health.is_serving)
        for model in ("sql", MODEL, "law", "art"):
            post = router.http.post("/v1/completions", json={"model": model, "prompt": "Hi"})
            requests.append(asyncio.ensure_future(post))
            await until(lambda: dispatcher.running + dispatcher.waiting == len(requests))
        began = time.time()
        (info,) = (await scrape(router)).named("lora_requests_info")
        for request in requests:
            request.cancel()
    assert info.labels == {
        "max_lora": "5",
        "running_lora_adapters": "law,sql",
        "waiting_lora_adapters": "art",
    }
    assert info.value >= began
