"""Asks a deployment for one greedy token."""

import json
import urllib.request
from pathlib import Path
from typing import Any

from tests.support.deployment import DIRECT, TIMEOUT_S, Deployment


def complete(deployment: Deployment, model: Path, prompt: list[int]) -> Any:
    body = {"model": str(model), "prompt": prompt, "max_tokens": 1, "temperature": 0}
    request = urllib.request.Request(
        f"{deployment.url}/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with DIRECT.open(request, timeout=TIMEOUT_S) as response:
        return json.load(response)
