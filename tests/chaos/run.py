"""Real processes, UCX and a real model under seeded faults, checked against an undisturbed run."""

import asyncio
import random
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.chaos import disk, faults
from tests.support.deployment import deploy
from tests.support.http_load import RefusedError, answer, body, connect
from tests.support.traffic import metric, total, wait_until_no_block_is_held

CLIENTS = 24
# The pool is small, so that prefixes are evicted and must be handed off again.
# The drain is short, so that answers outlast it and move.
SETTINGS = {"engine.kvCache.maxTokens": 1024, "engine.drainTimeout": "100ms"}


@dataclass
class Report:
    requests: int = 0
    faults: Counter = field(default_factory=Counter)
    failed: list = field(default_factory=list)
    changed: list = field(default_factory=list)
    # Workers that ended although nothing was done to them.
    bystanders_lost: list = field(default_factory=list)
    migrations: int = 0
    retries: int = 0
    disk: dict = field(default_factory=dict)
    moves: int = 0
    # By the workers that are alive at the end.
    fetched_tokens: int = 0


def workload(model, rng, count):
    def ids(length):
        return [rng.randrange(3, 250) for _ in range(length)]

    prefixes = [ids(length) for length in (0, 16, 16, 32, 48)]
    # Some answers fill blocks of their own, for a move or a next turn to fetch.
    lengths = [*range(1, 13), 40, 40]
    return [
        body(model, rng.choice(prefixes) + ids(rng.randint(1, 8)), rng.choice(lengths), seed)
        for seed in (index if index % 2 else None for index in range(count))
    ]


def next_turns(requests, answers):
    return [
        request | {"prompt": [*request["prompt"], *tokens, 3, 4, 5], "max_tokens": 4}
        for request, tokens in zip(requests, answers, strict=True)
        if len(tokens) > 16
    ]


async def run(model, *, requests, fault_count, seed, split="always", progress=lambda report: None):
    rng = random.Random(seed)
    distinct = workload(model, rng, max(1, requests // 10))
    with deploy(model, prefill=0) as calm:
        async with connect(calm) as http:
            places = asyncio.Semaphore(CLIENTS)

            async def undisturbed(request):
                async with places:
                    return await answer(http, request)

            expected = await asyncio.gather(*map(undisturbed, distinct))
            later = next_turns(distinct, expected)
            expected += await asyncio.gather(*map(undisturbed, later))
            distinct += later
    # With threads of their own, the workers do not count as one device, and all get work.
    settings = (
        SETTINGS | {"router.split": split} | ({"engine.threads": 1} if split == "auto" else {})
    )
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        deploy(model, prefill=2, decode=3, settings=settings | disk.settings(folder)) as fleet,
    ):
        chaos = _Chaos(fleet, rng, list(zip(distinct, expected, strict=True)), progress)
        await chaos.run(requests, fault_count, Path(folder))
        # Under `auto` no request need be handed off, but `ready` means that the trials work.
        if split == "always":
            await chaos.check_hand_off()
        return chaos.report


class _Chaos:
    def __init__(self, fleet, rng, cases, progress):
        self.report = Report()
        self._fleet, self._rng, self._cases, self._progress = fleet, rng, cases, progress
        self._survivor = fleet.workers("decode")[0]["pid"]
        self._seen, self._doomed, self._troubled = set(), set(), set()
        self._over = False

    async def run(self, requests, fault_count, folder):
        fleet, report = self._fleet, self.report
        async with connect(fleet) as http, asyncio.TaskGroup() as tasks:
            for _ in range(CLIENTS):
                tasks.create_task(self._send_requests(http))
            for index in range(1, fault_count + 1):
                while report.requests < requests * index // (fault_count + 1):
                    await asyncio.sleep(0.02)
                tasks.create_task(self._inflict(*await self._choose()))
                tasks.create_task(disk.inflict(folder, self._rng, report.faults))
                self._progress(report)
            while report.requests < requests:
                await asyncio.sleep(0.02)
            self._over = True

        fleet.wait_for(lambda: fleet.status()["state"] == "ready")
        fleet.wait_for(lambda: not self._doomed & {w["pid"] for w in fleet.workers()})
        wait_until_no_block_is_held(fleet)
        alive = {worker["pid"] for worker in fleet.workers()}
        report.bystanders_lost = sorted(self._seen - self._doomed - alive)
        report.migrations = int(metric(fleet.url, "disagg_migrations_total"))
        report.retries = int(metric(fleet.url, "disagg_retries_total"))
        report.disk = disk.counters(fleet)
        report.moves = int(metric(fleet.url, "disagg_moves_total"))
        report.fetched_tokens = int(total(fleet, None, "fetched_tokens"))

    async def _send_requests(self, http):
        while not self._over:
            request, expected = self._rng.choice(self._cases)
            try:
                if await answer(http, request) != expected:
                    self.report.changed.append(request)
            except RefusedError as error:
                self.report.failed.append(str(error))
            self.report.requests += 1

    async def _choose(self):
        """One decode worker only ever has its connections cut, so it is alive throughout."""
        (fault,) = self._rng.choices(list(faults.WEIGHTS), list(faults.WEIGHTS.values()))
        spared = set() if fault is faults.cut else {self._survivor}
        while True:
            ready = [
                w for w in await asyncio.to_thread(self._fleet.workers) if w["state"] == "ready"
            ]
            self._seen |= {worker["pid"] for worker in ready}
            out_of_reach = spared | self._doomed | self._troubled
            if targets := [worker for worker in ready if worker["pid"] not in out_of_reach]:
                target = self._rng.choice([w for w in targets if w["requests"]] or targets)
                (self._doomed if fault in (faults.kill, faults.drain) else self._troubled).add(
                    target["pid"]
                )
                return fault, target
            await asyncio.sleep(0.1)

    async def _inflict(self, fault, worker):
        self.report.faults[f"{fault.__name__} {worker['role']}"] += 1
        await fault(worker["pid"], self._rng)
        self._troubled.discard(worker["pid"])

    async def check_hand_off(self):
        handoffs = total(self._fleet, "decode", "handoffs")
        request = self._cases[0][0] | {"prompt": [250, 251, 252]}
        async with connect(self._fleet) as http:
            await answer(http, request)
        assert total(self._fleet, "decode", "handoffs") == handoffs + 1, "no hand-off afterwards"
