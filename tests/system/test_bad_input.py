"""Each mistake gets an error that names its cause, and the server goes on."""

import json
import urllib.error
import urllib.request

import pytest

from tests.support.deployment import DIRECT
from tests.support.traffic import one_by_one

MISTAKES = {
    "a prompt that is too long": ({"prompt": [5] * 5000}, 400, "4096"),
    "an answer that is too long": ({"max_tokens": 5000}, 400, "max_tokens"),
    "a bad parameter": ({"temperature": -1}, 400, "temperature"),
    "a token outside the vocabulary": ({"prompt": [70000]}, 400, "70000"),
    "a missing model": ({"model": "nobody/nothing"}, 404, "nobody/nothing"),
    "a misspelt field": ({"max_tokns": 3}, 400, "max_tokens"),
    "an oversized body": ({"prompt": "x" * (9 << 20)}, 413, "maxBodyBytes"),
    "broken JSON": (b'{"prompt": ', 400, "JSON"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
async def test_a_mistake_is_named_and_the_server_goes_on(mistake, plain, model, workload, expected):
    body, status, cause = MISTAKES[mistake]
    if isinstance(body, dict):
        body = json.dumps({"model": str(model), "prompt": "hi"} | body).encode()
    request = urllib.request.Request(
        f"{plain.url}/v1/completions", body, {"Content-Type": "application/json"}
    )
    with pytest.raises(urllib.error.HTTPError) as refusal:
        DIRECT.open(request, timeout=60)
    assert refusal.value.code == status
    assert cause in json.load(refusal.value)["error"]["message"]
    assert await one_by_one(plain, workload[:1]) == expected[:1]
