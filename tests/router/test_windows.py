"""A long text gets the same ids a window at a time as it does whole."""

import random

import pytest
import tokenizers

from disagg_api.errors import RequestError
from disagg_router.text import tokenizer as tokenizer_module
from disagg_router.text.tokenizer import Tokenizer
from tests.router.test_family_prompts import write_kimi
from tests.router.test_text import write_sentencepiece

PIECES = [
    "the",
    " a",
    "he",
    " ",
    "\n",
    "7",
    "-",
    "你好",
    "👩‍👧",
    "é",
    "<|im_end|>",
    "</s>",
    "Ab",
    ".",
]


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "kimi"])
def any_tokenizer(request, tmp_path_factory, model_folder):
    write = {"sentencepiece": write_sentencepiece, "kimi": write_kimi}.get(request.param)
    return Tokenizer(write(tmp_path_factory.mktemp("files")) if write else model_folder)


@pytest.mark.parametrize("seed", range(6))
def test_mixed_text_and_long_runs(any_tokenizer, monkeypatch, seed):
    monkeypatch.setattr(tokenizer_module, "WINDOW_CHARS", 3000)
    rng = random.Random(seed)
    repeats = [1] * 20 + [2, 7, 100] * (seed % 2)
    text = "".join(rng.choice(PIECES) * rng.choice(repeats) for _ in range(6000))
    text += rng.choice(PIECES) * 9000
    whole = tokenizers.Tokenizer.from_str(any_tokenizer.backend.to_str())
    runs = list(tokenizer_module.encode_in_windows(whole, text))
    assert [each for run in runs for each in run] == whole.encode(
        text, add_special_tokens=False
    ).ids
    assert len(runs) >= len(text) // 3000


def test_truncation_keeps_the_end_of_a_text_of_any_length(tokenizer):
    text = "word " * 300_000 + "the end"
    assert tokenizer.encode_prompt(text, 99, keep_last=3) == tokenizer.encode_prompt(
        " word the end", 99
    )
    with pytest.raises(RequestError, match="maximum context length is 99 tokens"):
        tokenizer.encode_prompt(text, 99, keep_last=200)
