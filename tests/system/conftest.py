import asyncio
import contextlib
import random

import pytest

from tests.support.deployment import deploy
from tests.support.injection import Injector
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.scripts import Script
from tests.support.traffic import arguments, one_by_one


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), small_vocabulary=True, dtype="bfloat16")


@pytest.fixture(scope="session")
def workload(model):
    """500 requests that share prefixes. Every other one is seeded, and the rest are greedy."""
    rng = random.Random(1)

    def ids(count):
        return [rng.randrange(3, SMALL_VOCABULARY) for _ in range(count)]

    prefixes = [ids(length) for length in (0, 0, 15, 16, 48, 130)]
    return [
        arguments(
            model,
            rng.choice(prefixes) + ids(rng.choice([1, 1, 2, 16, 17, 40])),
            max_tokens=rng.choice([1, 5, 20, 60]),
            seed=index if index % 2 else None,
            top_k=rng.choice([0, 40]),
            top_p=rng.choice([1, 0.9]),
        )
        for index in range(500)
    ]


@pytest.fixture(scope="session")
def plain(model):
    """The oracle: no split, chunks, cache or overlap and, as tests use it, no batch."""
    settings = {"engine.kvCache.prefixReuse": False, "engine.overlap": False}
    with deploy(model, prefill=0, settings=settings) as deployment:
        yield deployment


@pytest.fixture(scope="session")
def expected(plain, workload):
    """The answers to the first 96 requests, which are all that most tests send."""
    answers = asyncio.run(one_by_one(plain, workload[:96]))
    assert len({tuple(answer) for answer in answers}) > 67, "the model must heed its context"
    return answers


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Injector(tmp_path_factory.mktemp("orders"))


@pytest.fixture
def long_requests(model, request):
    """Prompts that no other test has left in a cache."""
    return [
        arguments(model, f"{index} {request.node.name}", max_tokens=150, seed=index or None)
        for index in range(6)
    ]


@pytest.fixture
def script(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Script(tmp_path, stack)
