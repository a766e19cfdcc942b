"""Requests to a real deployment through the `openai` client, and what its workers say of them."""

import asyncio

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.deployment import DIRECT


def client(deployment):
    # By default it gets 5 s to connect, which a burst of requests can spend in its own event loop.
    options = {"api_key": "none", "max_retries": 0, "timeout": 600}
    return openai.AsyncOpenAI(base_url=f"{deployment.url}/v1", **options)


def arguments(model, prompt, max_tokens=12, seed=None, top_k=0, **more):
    """Greedy, unless there is a seed. The answer has exactly `max_tokens` ids."""
    return {
        "model": str(model),
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0 if seed is None else 0.9,
        "seed": seed,
        "extra_body": {"return_token_ids": True, "ignore_eos": True, "top_k": top_k},
        **more,
    }


async def tokens(api, request):
    return (await api.completions.create(**request)).choices[0].token_ids


async def one_by_one(deployment, requests):
    async with client(deployment) as api:
        return [await tokens(api, request) for request in requests]


async def all_at_once(deployment, requests):
    async with client(deployment) as api:
        return await asyncio.gather(*(tokens(api, request) for request in requests))


def metric(address, name):
    with DIRECT.open(f"http://{address.removeprefix('http://')}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    values = [s.value for family in families for s in family.samples if s.name == name]
    assert values, f"{address} has no metric {name}"
    return sum(values)


def total(deployment, role, counter):
    name = f"disagg_worker_{counter}_total"
    return sum(metric(worker["probes"], name) for worker in deployment.workers(role))


def wait_until_no_block_is_held(deployment):
    def idle():
        workers = deployment.workers()
        return all(w["state"] == "ready" and w["kv"]["held"] == w["requests"] == 0 for w in workers)

    deployment.wait_for(idle, timeout_s=60)
