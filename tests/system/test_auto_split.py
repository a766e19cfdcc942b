"""Under `router.split: auto`, real workers take each other's work, and no token changes."""

import json
import os
import signal

from tests.support.deployment import DIRECT, deploy
from tests.support.traffic import all_at_once, metric, one_by_one, total


async def test_tokens_are_the_same_on_every_path(model, workload, expected):
    settings = {"router.split": "auto", "engine.maxBatchSize": 4}
    with deploy(model, settings=settings) as fleet:
        longest = max(range(64), key=lambda index: len(workload[index]["prompt"]))
        assert await one_by_one(fleet, [workload[longest]]) == [expected[longest]]
        with DIRECT.open(f"{fleet.url}/status/requests", timeout=30) as response:
            (first,) = json.load(response)["requests"]
        assert first["path"] == [{"way": "handoff", "why": "unmeasured"}]

        assert await all_at_once(fleet, workload[:64]) == expected[:64]
        assert total(fleet, "prefill", "generated_tokens") > 0
        assert metric(fleet.url, "disagg_paths_total") >= 65

        # Frozen, so that the launcher does not bring it back at once.
        os.kill(fleet.workers("decode")[0]["pid"], signal.SIGSTOP)
        assert await all_at_once(fleet, workload[64:96]) == expected[64:]
        assert "prefill generates the answers itself" in fleet.status()["detail"]
