"""Asks a deployment for one greedy token."""

import json
from pathlib import Path
from typing import Any

from tests.support.deployment import Deployment


def complete(deployment: Deployment, model: Path, prompt: list[int]) -> Any:
    body = {"model": str(model), "prompt": prompt, "max_tokens": 1, "temperature": 0}
    with deployment.open_completion(body) as response:
        return json.load(response)
