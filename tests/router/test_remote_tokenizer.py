"""The calls that lm-eval's remote tokenizer makes get the answers of transformers' tokenizer.

`make test-lm-eval` runs lm-eval itself.
"""

import pytest

from disagg_api.model_files import fetch
from disagg_router.text.tokenizer import Tokenizer
from tests.support.models import OTHER_REAL_MODEL, REAL_MODEL

TEXTS = [
    "",
    " Paris",
    "Question: 7 + 5?\nAnswer:",
    "Zürich , 東京 🙂\n\n\tdo n't",
    "a<|endoftext|>b",
]


@pytest.mark.parametrize("model", [REAL_MODEL, OTHER_REAL_MODEL])
async def test_the_routes_agree_with_transformers(model, start_router, worker):
    from transformers import AutoTokenizer

    folder = fetch(model, None, weights=False)
    reference = AutoTokenizer.from_pretrained(folder)
    router = await start_router(worker, tokenizer=Tokenizer(folder))

    async def post(path, **body):
        return await (await router.http.post(path, json=body, raise_for_status=True)).json()

    info = await (await router.http.get("/tokenizer_info")).json()
    assert (info["bos_token"], info["eos_token"]) == (reference.bos_token, reference.eos_token)
    assert info["chat_template"] == reference.chat_template
    assert "Tokenizer" in info["tokenizer_class"]
    for text in (*TEXTS, info["bos_token"], info["eos_token"]):
        tokens = (await post("/tokenize", prompt=text, add_special_tokens=False))["tokens"]
        assert tokens == reference.encode(text, add_special_tokens=False)
        assert await post("/detokenize", tokens=tokens) == {"prompt": text}
