"""SmolLM2-135M-Instruct on the cpu kernels, against transformers in float32."""

import json
import random

import numpy as np
import pytest
from transformers import AutoTokenizer

from disagg_worker.core.sequence import ScheduledSeq
from tests.model.harness import (
    GREEDY,
    block_tables,
    logits_at,
    logits_in_random_batches,
    logits_of,
    random_tokens,
    runner_for,
    transformers_logits,
    transformers_model,
)
from tests.support.models import real_model

NEW_TOKENS = 16
CHUNK_TOKENS = 500
# Stated in docs/models.md.
FLOAT32_TOLERANCE = 0.002
BFLOAT16_TOLERANCE = 0.7
BFLOAT16_MEAN_TOLERANCE = 0.06

TEXTS = [
    "The",
    "\n",
    "NVIDIA is a great company because",
    "1, 1, 2, 3, 5, 8, 13,",
    "def quicksort(items):\n    if len(items) <= 1:\n",
    "SELECT name, COUNT(*) FROM orders JOIN",
    "La capitale de la France est",
    "Der schnelle braune Fuchs springt über",
    "今天天气很好，我们一起去",
    "Привет! Как у тебя",
    "🙂🙂🚀 emoji and\ttabs   and spaces ",
    "a " * 31,
    "Q: What is 17 times 23?\nA:",
    "It was late in the autumn when the lighthouse keeper first noticed that the tide",
]
QUESTIONS = ["Why is the sky blue?", "Write a haiku about caches.", "List three prime numbers."]


def ledger(rows):
    rng = random.Random(rows)
    towns = ["Lagos", "Oslo", "Lima", "Hanoi", "Quito", "Perth", "Cairo"]
    goods = ["copper", "tea", "wool", "glass", "rope", "salt"]
    return "".join(
        f"On day {day}, a ship from {rng.choice(towns)} brought {rng.randint(2, 999)} crates of "
        f"{rng.choice(goods)}.\n"
        for day in range(1, rows)
    )


@pytest.fixture(scope="module")
def prompts():
    tokenizer = AutoTokenizer.from_pretrained(real_model())
    chats = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
        for question in QUESTIONS
    ]
    records = json.dumps([{"id": i, "square": i * i} for i in range(30)], indent=2)
    prompts = [tokenizer.encode(text) for text in TEXTS + chats]
    prompts.append(random_tokens(64, len(tokenizer)))
    for text, length in [(records, 257), (ledger(50), 513), (ledger(150), 2000)]:
        prompts.append(tokenizer.encode(text)[:length])
    lengths = sorted(map(len, prompts))
    assert (len(prompts), lengths[0], lengths[-1]) == (21, 1, 2000)
    return prompts


def real_runner(dtype):
    runner = runner_for(real_model(), kernels="cpu", dtype=dtype, kv_max_tokens=8192)
    assert runner.model.ops.backend.name.startswith("cpu")
    return runner


def generate(runner, prompts, forced=None):
    """Chunked prefill, then batched decode: greedy, unless the tokens are `forced`."""
    tables = block_tables(runner, [len(prompt) + NEW_TOKENS for prompt in prompts])
    for prompt, table in zip(prompts, tables, strict=True):
        for start in range(0, len(prompt) - 1, CHUNK_TOKENS):
            logits_of(
                runner, [ScheduledSeq(prompt[:-1][start : start + CHUNK_TOKENS], start, table)]
            )
    sequences, steps = [list(prompt) for prompt in prompts], []
    for _ in range(NEW_TOKENS):
        pairs = zip(sequences, tables, strict=True)
        steps.append(
            logits_of(runner, [ScheduledSeq(s[-1:], len(s) - 1, t, GREEDY) for s, t in pairs])
        )
        for i, sequence in enumerate(sequences):
            sequence.append(forced[i][len(sequence)] if forced else int(steps[-1][i].argmax()))
    return sequences, np.stack(steps, axis=1)


@pytest.fixture(scope="module")
def float32_run(prompts):
    runner = real_runner("float32")
    return generate(runner, prompts)


@pytest.fixture(scope="module")
def expected(float32_run):
    """If the best token after each prefix of ours is our next, transformers generates the same."""
    model = transformers_model(real_model())
    return np.stack(
        [
            transformers_logits(model, tokens[:-1], range(len(tokens) - NEW_TOKENS, len(tokens)))
            for tokens in float32_run[0]
        ]
    )


@pytest.fixture(scope="module")
def bfloat16_runner():
    runner = real_runner("auto")
    assert runner.sizing.layout.dtype == "bfloat16"
    return runner


def test_float32_greedy_tokens_equal_those_of_transformers(float32_run, expected):
    sequences, logits = float32_run
    error = np.abs(logits - expected).max()
    print(f"float32: largest error {error:.2g}")
    assert [tokens[-NEW_TOKENS:] for tokens in sequences] == expected.argmax(-1).tolist()
    assert error < FLOAT32_TOLERANCE


def test_bfloat16_logits_stay_within_the_stated_tolerance(
    bfloat16_runner, prompts, float32_run, expected
):
    _, logits = generate(bfloat16_runner, prompts, forced=float32_run[0])
    errors = np.abs(logits - expected)
    same = logits.argmax(-1) == expected.argmax(-1)
    print(
        f"bfloat16 on {bfloat16_runner.model.ops.backend.name}: largest error {errors.max():.2g}, "
        f"mean {errors.mean():.2g}, same best token in {same.sum()} of {same.size}"
    )
    assert errors.max() < BFLOAT16_TOLERANCE
    assert errors.mean() < BFLOAT16_MEAN_TOLERANCE


def test_logits_are_bit_identical_alone_and_whole_or_batched_and_chunked(bfloat16_runner, prompts):
    short = [prompt for prompt in prompts if len(prompt) < 300]
    alone = np.concatenate([logits_at(bfloat16_runner, prompt, [len(prompt)]) for prompt in short])
    together = logits_in_random_batches(bfloat16_runner, short, seed=1, largest_chunk=100)
    np.testing.assert_array_equal(together, alone)
