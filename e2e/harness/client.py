"""Requests to a deployment's Service, one at a time or as a steady load."""

import contextlib
import json
import threading
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from e2e.harness.deployment import TINY_MODEL, Deployment
from e2e.harness.waiting import TIMEOUT_S, wait_for

PROMPTS = [[3 + (start * 37 + n * n) % 250 for n in range(70)] for start in range(4)]
LOAD_THREADS = 2
LOAD_PAUSE_S = 0.1


class Client:
    def __init__(self, deployment: Deployment) -> None:
        self._url = deployment.cluster.service_url(deployment.namespace, deployment.name)
        # No retry may hide a lost request, and no kept connection may bypass the Service.
        self.openai = openai.OpenAI(
            base_url=f"{self._url}/v1",
            api_key="unused",
            max_retries=0,
            timeout=TIMEOUT_S,
            default_headers={"Connection": "close"},
        )
        wait_for("the Service to have an endpoint", self._is_reachable)

    def _is_reachable(self) -> bool:
        try:
            return bool(self._status())
        except OSError:
            return False

    def _status(self) -> Any:
        with urllib.request.urlopen(f"{self._url}/status", timeout=TIMEOUT_S) as reply:
            return json.load(reply)

    def wait_until_ready(self, workers: int) -> None:
        """Until the router has this many ready workers and is not degraded: hand-offs work."""

        def ready() -> bool:
            status = self._status()
            states = [status["state"], *(worker["state"] for worker in status["workers"])]
            return states == ["ready"] * (1 + workers)

        wait_for(f"the router to be ready with {workers} workers", ready)

    def handoffs(self) -> int:
        return sum(w["handoffs"] for w in self._status()["workers"] if w["role"] == "decode")

    def tokens(self, prompt: list[int]) -> list[int]:
        """The tiny model's greedy answer."""
        completion = self.openai.completions.create(
            model=TINY_MODEL,
            prompt=prompt,
            max_tokens=24,
            temperature=0,
            extra_body={"return_token_ids": True, "ignore_eos": True},
        )
        return list(completion.choices[0].model_dump()["token_ids"])


class Load:
    """Asks again and again, and requires each answer to equal the undisturbed one."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._expected = [(prompt, client.tokens(prompt)) for prompt in PROMPTS]
        self._answered = 0
        self._stopping = threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator["Load"]:
        with ThreadPoolExecutor(LOAD_THREADS) as pool:
            self._threads = [pool.submit(self._ask) for _ in range(LOAD_THREADS)]
            try:
                self.wait_for_answers(LOAD_THREADS)
                yield self
                self.wait_for_answers(LOAD_THREADS)
            finally:
                self._stopping.set()
        self._raise_failure()

    def wait_for_answers(self, count: int) -> None:
        goal = self._answered + count

        def reached() -> bool:
            self._raise_failure()
            return self._answered >= goal

        wait_for(f"{count} more answers", reached)

    def _raise_failure(self) -> None:
        for thread in self._threads:
            if thread.done():
                thread.result()

    def _ask(self) -> None:
        while not self._stopping.wait(LOAD_PAUSE_S):
            prompt, expected = self._expected[self._answered % len(PROMPTS)]
            assert self._client.tokens(prompt) == expected
            self._answered += 1
