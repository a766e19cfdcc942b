"""Requests to a deployment's Service, one at a time or as a steady load."""

import contextlib
import itertools
import json
import threading
import urllib.request
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from e2e.harness.deployment import TINY_MODEL, Deployment
from e2e.harness.waiting import TIMEOUT_S, wait_for

PROMPTS = [[3 + (start * 37 + n * n) % 250 for n in range(70)] for start in range(4)]
ANSWER_TOKENS = 24
LOAD_PAUSE_S = 0.05


class Client:
    def __init__(self, deployment: Deployment) -> None:
        self._url = deployment.cluster.service_url(deployment.namespace, deployment.name)
        # No retry may hide a lost request, and no kept connection may bypass the Service.
        self.openai = self.connect(keep_alive=False)
        wait_for("the Service to have an endpoint", self._is_reachable)

    def connect(self, *, keep_alive: bool) -> openai.OpenAI:
        return openai.OpenAI(
            base_url=f"{self._url}/v1",
            api_key="unused",
            max_retries=0,
            timeout=TIMEOUT_S,
            default_headers={} if keep_alive else {"Connection": "close"},
        )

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

    def fingerprints(self) -> set[str]:
        return {worker["fingerprint"] for worker in self._status()["workers"]}

    def tokens(self, prompt: list[int]) -> list[int]:
        """The tiny model's greedy answer."""
        return list(_answer(self.openai, prompt, stream=False))

    def stream(self, prompt: list[int]) -> Iterator[int]:
        return _answer(self.openai, prompt, stream=True)


def _answer(api: openai.OpenAI, prompt: list[int], *, stream: bool, **extra: str) -> Iterator[int]:
    reply = api.completions.create(
        model=TINY_MODEL,
        prompt=prompt,
        max_tokens=ANSWER_TOKENS,
        temperature=0,
        stream=stream,
        extra_body={"return_token_ids": True, "ignore_eos": True, **extra},
    )
    finish_reason = None
    for part in reply if isinstance(reply, openai.Stream) else [reply]:
        for choice in part.choices:
            finish_reason = choice.finish_reason
            yield from choice.model_dump()["token_ids"]
    assert finish_reason == "length"


class Load:
    """Asks again and again: streamed and whole, on kept connections and on new ones.

    Each answer must equal the undisturbed one, from before or, if the model changes, from after.
    """

    def __init__(self, client: Client, *, model_changes: bool = False) -> None:
        self._client = client
        self._model_changes = model_changes
        self._answers: list[tuple[int, tuple[int, ...]]] = []
        self._stopping = threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator["Load"]:
        before = self._undisturbed()
        ways = list(itertools.product((False, True), repeat=2))
        with ThreadPoolExecutor(len(ways)) as pool:
            self._threads = [pool.submit(self._ask, *way) for way in ways]
            try:
                self.wait_for_answers(len(ways))
                yield self
                self.wait_for_answers(len(ways))
            finally:
                self._stopping.set()
        self._raise_failure()
        answers = set(self._answers)
        if self._model_changes:
            after = self._undisturbed()
            assert before.isdisjoint(after)
            assert answers & before
            assert answers & after
            answers -= after
        assert answers <= before

    @property
    def count(self) -> int:
        return len(self._answers)

    def wait_for_answers(self, count: int) -> None:
        goal = len(self._answers) + count

        def reached() -> bool:
            self._raise_failure()
            return len(self._answers) >= goal

        wait_for(f"{count} more answers", reached, poll_s=0.1)

    def _undisturbed(self) -> set[tuple[int, tuple[int, ...]]]:
        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            return set(enumerate(map(tuple, pool.map(self._client.tokens, PROMPTS))))

    def _raise_failure(self) -> None:
        for thread in self._threads:
            if thread.done():
                thread.result()

    def _ask(self, stream: bool, keep_alive: bool) -> None:
        with self._client.connect(keep_alive=keep_alive) as api:
            for number, prompt in itertools.cycle(enumerate(PROMPTS)):
                if self._stopping.wait(LOAD_PAUSE_S):
                    return
                # A new salt, so that no cache spares it the hand-off.
                tokens = _answer(api, prompt, stream=stream, cache_salt=uuid.uuid4().hex)
                self._answers.append((number, tuple(tokens)))
