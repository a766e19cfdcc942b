"""Logits params on toy models: against plain arithmetic, with any drafts, runner or restart."""

import asyncio
import itertools
import re
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer

from disagg_api.errors import Code, RequestError
from disagg_api.model_files.tokenizer_files import pack
from disagg_worker.core.sequence import (
    Grammar,
    LogitsParams,
    SamplingContext,
    SamplingParams,
    ScheduledSeq,
)
from disagg_worker.sampling.grammar_matcher import GrammarMatcher
from disagg_worker.sampling.grammars import Grammars
from disagg_worker.sampling.logprobs import logprobs_of
from tests.speculation.toy import GREEDY, generate, markov, step, toy_steps
from tests.support.models import SMALL_VOCABULARY, tiny_model

PADDED = SMALL_VOCABULARY + 30
PROMPT, STOPS = [70, 71, 72, 70], (0, 2)
TABLE = np.random.default_rng(0).normal(0, 2, (PADDED, PADDED))
MODEL = markov(TABLE)
LOOKUP, TWIN = {"method": "ngram", "ngram": {"minMatch": 1}}, {"method": "draft", "model": "toy"}
WARM = SamplingParams(temperature=1.2, seed=5)
PENALTIES = LogitsParams(
    presence_penalty=0.4, frequency_penalty=0.3, repetition_penalty=1.2, logit_bias={70: 4, 9: -3}
)
LIST = Grammar('start: "[" ITEM ("," ITEM){9,14} "]"\nITEM: /[ab]{1,3}|é/')
# llguidance cannot roll this one back.
WITH_A_STOP = Grammar('start: (word ";"){12}\nword[stop=";"]: /[ab]{2,4}/')


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), small_vocabulary=True)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def prepared(folder):
    grammars = Grammars(pack(folder))

    def prepare(logits_params, generated=(), stop_tokens=STOPS):
        context = SamplingContext(
            [*PROMPT, *generated], len(PROMPT), stop_tokens, logits_params=logits_params
        )
        if logits_params.grammar:
            asyncio.run(grammars.prepare(context, logits_params.grammar))
        return context

    return prepare


def answer(context, count=80, sampling=WARM, *, target=MODEL, device=False, **spec):
    """The tokens, their logprobs, and the last step's error. A draft model is the target's twin."""
    fields = ("prompt_length", "stop_tokens", "logits_params", "state")
    steps = toy_steps(target, target, device, 999, **spec)
    given = {field: getattr(context, field) for field in fields}
    tokens, outcomes = generate(steps, context.tokens, count, sampling, **given)
    if spec and count > 40:
        assert any(len(outcome.tokens) > 1 for outcome in outcomes), "no draft was accepted"
    logprobs = [entry for outcome in outcomes for entry in outcome.logprobs]
    return tokens, logprobs[:count], outcomes[-1].error


def test_bias_and_penalties_are_the_usual_arithmetic(prepared):
    tokens, _, _ = answer(prepared(PENALTIES, stop_tokens=()), 300, GREEDY)
    for index, token in enumerate(tokens):
        logits = TABLE[[*PROMPT, *tokens][len(PROMPT) + index - 1]].copy()
        logits[[70, 9]] += [4, -3]
        for seen in {*PROMPT, *tokens[:index]}:
            logits[seen] *= 1 / 1.2 if logits[seen] > 0 else 1.2
        for seen, count in Counter(tokens[:index]).items():
            logits[seen] -= 0.4 + 0.3 * count
        assert token == logits.argmax()


@pytest.mark.parametrize("spec", [{}, TWIN, LOOKUP])
@pytest.mark.parametrize("device", [False, True])
def test_bans_hold_with_any_drafts_on_any_runner_and_after_a_move(prepared, device, spec):
    allowed = (5, 9, 70, 71, 72)
    words = ((72,), (70, 5), (9, 9), (5, 71, 70), (71, 71, 71), (9, 70, 70), (70,) * 16)
    params = LogitsParams(allowed_token_ids=allowed, bad_words=words)

    def flat(history):
        # A draft model knows of no bans, so it must like the allowed tokens for itself.
        return np.cos(np.arange(PADDED) * history[-1]) / 4 + 6 * np.isin(range(PADDED), allowed)

    def run(generated, count, **how):
        return answer(prepared(params, generated, ()), count, target=flat, **how)[0]

    def holds(tokens, word):
        return any(tuple(tokens[at : at + len(word)]) == word for at in range(len(tokens)))

    tokens = run((), 300)
    assert set(tokens) == {5, 9, 70, 71}
    assert not any(holds(tokens, word) for word in words)
    assert all(holds(tokens, word[:-1]) for word in words[:-1])
    assert run((), 300, device=device, **spec) == tokens
    for cut in range(1, 20):
        assert run(tokens[:cut], 4, device=device, **spec) == tokens[cut : cut + 4]


@pytest.mark.parametrize("device", [False, True])
def test_a_bad_word_does_not_begin_in_the_prompt_and_may_leave_no_token(prepared, device):
    params = LogitsParams(allowed_token_ids=(PROMPT[-1],), bad_words=((PROMPT[-1],) * 2,))
    tokens, _, error = answer(prepared(params), device=device)
    assert (tokens, error.code, error.param) == ([70], Code.INVALID_REQUEST, "allowed_token_ids")


def test_min_p_cuts_after_temperature_and_before_top_p(prepared):
    def drawn(min_p, **sampling):
        context, model = (
            prepared(LogitsParams(min_p=min_p), stop_tokens=()),
            lambda _: [0, -1, -2, -3],
        )
        return set(answer(context, 200, replace(WARM, **sampling), target=model)[0])

    assert drawn(0.3, temperature=1) == {0, 1}
    assert drawn(0.3, temperature=2) == {0, 1, 2}
    assert drawn(1) == drawn(0.3, temperature=1, top_p=0.7) == {0}


@pytest.mark.parametrize("grammar", [None, LIST, WITH_A_STOP])
def test_drafts_a_device_and_a_move_at_any_token_change_nothing(prepared, grammar):
    logits_params = replace(PENALTIES, min_p=0.02, logprobs=3, grammar=grammar)
    tokens, logprobs, error = answer(prepared(logits_params))
    assert (error, len(logprobs)) == (None, len(tokens))
    assert len(tokens) > 20
    spec = LOOKUP if grammar else TWIN
    assert answer(prepared(logits_params), **spec) == (tokens, logprobs, None)
    on_device, its_logprobs, _ = answer(prepared(logits_params), device=True, **spec)
    assert on_device == tokens
    assert [each.top_tokens for each in its_logprobs] == [each.top_tokens for each in logprobs]
    assert [each[0] for each in its_logprobs] == pytest.approx([e[0] for e in logprobs], abs=1e-5)
    for cut in range(1, len(tokens)):
        swapped = answer(prepared(logits_params, tokens[:cut]), 3)
        assert swapped[0][: len(tokens) - cut] == tokens[cut : cut + 3]


@pytest.mark.parametrize("grammar", [None, LIST, WITH_A_STOP])
def test_a_step_that_is_thrown_away_leaves_no_trace(prepared, grammar):
    logits_params = replace(PENALTIES, presence_penalty=2, grammar=grammar)
    tokens, _, _ = answer(prepared(logits_params), 12)
    context, steps = prepared(logits_params), toy_steps(MODEL)
    seq = ScheduledSeq([*PROMPT, *tokens[:-1]], 0, [[0]], WARM, drafts=11, context=context)
    assert [step(steps, seq)[0].tokens for _ in range(2)] == [tokens] * 2


@pytest.mark.parametrize("acceptance", ["rejection", "relaxed"])
def test_no_acceptance_rule_lets_a_draft_past_the_grammar(prepared, tokenizer, acceptance):
    spec = TWIN | {"acceptance": acceptance}
    if acceptance == "relaxed":
        markers = {"beginThinkingToken": 70, "endThinkingToken": 1}
        spec["relaxed"] = {"topK": 100, "delta": 1, **markers}
    context = prepared(LogitsParams(grammar=Grammar("start: /[a-z]{30}/")))
    assert re.fullmatch("[a-z]{30}", tokenizer.decode(answer(context, 40, **spec)[0]))


def test_each_stop_token_comes_only_where_the_grammar_is_satisfied(prepared, tokenizer):
    a, b = map(tokenizer.token_to_id, "ab")
    grammar = Grammar("start: /[ab]{3,}/")
    for stop in (0, 2, b, PADDED - 1):
        # A special token and the padding are the most wanted, and never allowed.
        bias = {stop: 90, 1: 100} | dict.fromkeys(range(SMALL_VOCABULARY, PADDED - 1), 100)
        context = prepared(
            LogitsParams(grammar=grammar, logit_bias=bias), stop_tokens=(0, 2, b, stop)
        )
        assert answer(context)[0] == [a, a, a, stop]


def test_a_model_may_lack_the_tokenizer_s_last_tokens(prepared, tokenizer):
    context = prepared(LogitsParams(grammar=Grammar('start: "ab"')))
    assert tokenizer.decode(answer(context, target=markov(TABLE[:, :99]))[0]) == "ab"


def test_a_grammar_that_cannot_go_on_or_end_says_so(prepared, tokenizer):
    for stops in ((), (2, tokenizer.token_to_id("b"))):
        context = prepared(LogitsParams(grammar=Grammar('start: "ab"')), stop_tokens=stops)
        error = answer(context)[2]
        assert (error.code, error.param) == (Code.INVALID_REQUEST, "stop_token_ids")


@pytest.mark.parametrize("device", [False, True])
def test_a_grammar_that_fails_ends_its_request_alone(prepared, tokenizer, device):
    with pytest.raises(RequestError, match="cannot be held to its grammar"):
        prepared(LogitsParams(grammar=Grammar("start: missing")))
    # After one letter, it has more ways to go on than llguidance will follow.
    rules = "\n".join(f'r{n}: "b" "{n}"' for n in range(2500))
    ways = " | ".join(f"r{n}" for n in range(2500))
    failing = prepared(LogitsParams(grammar=Grammar(f'start: /[ac]/ "." ({ways})\n{rules}')))
    failing.tokens.extend(tokenizer.encode("a.").ids)
    first, second = step(
        toy_steps(MODEL, None, device),
        ScheduledSeq(failing.tokens, 0, [[0]], GREEDY, context=failing),
        ScheduledSeq(PROMPT, 0, [[1]], GREEDY, context=prepared(LogitsParams())),
    )
    assert first.error.code is Code.INVALID_REQUEST
    assert second.tokens == [TABLE[70].argmax()]


@pytest.mark.parametrize(("mask_s", "fails"), [(0.015, False), (0.1, True)])
def test_a_grammar_with_slow_masks_is_ended(prepared, monkeypatch, mask_s, fails):
    context = prepared(LogitsParams(grammar=Grammar("start: /[ab]{200}/")))
    monkeypatch.setattr(time, "thread_time", itertools.count(0, mask_s).__next__)
    tokens, _, error = answer(context)
    assert (len(tokens) < 10, "20 ms of CPU" in str(error)) == (fails, fails)


def test_each_token_is_taken_once_however_long_the_answer(prepared, monkeypatch):
    context, taken, take = prepared(LogitsParams(grammar=LIST)), [], GrammarMatcher._take
    monkeypatch.setattr(
        GrammarMatcher, "_take", lambda self, new: (taken.extend(new), take(self, new))
    )
    assert answer(context, **LOOKUP)[0][:-1] == taken


async def test_a_worker_without_the_tokenizer_fails_only_that_request(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(RequestError, match=r"has no tokenizer\.json"):
        await Grammars(pack(tmp_path)).prepare(SamplingContext(PROMPT, len(PROMPT)), LIST)


def test_logprobs_are_exact_and_lower_ids_win_ties():
    logits = np.array([1, 3, 1, 3, 1, -3e38, 2], np.float32)
    exact = logits - np.logaddexp.reduce(logits.astype(np.float64))
    for top, tokens in ((0, []), (1, [1]), (4, [1, 3, 6, 0]), (20, [1, 3, 6, 0, 2, 4, 5])):
        own, likeliest, values = logprobs_of(logits, 1, top)
        assert likeliest == tokens
        assert [own, *values] == pytest.approx(exact[[1, *tokens]])
        assert values[:1] == [own][:top]


def test_a_device_gives_each_sequence_of_a_mixed_batch_the_host_s_output(prepared):
    def outputs(device):
        wanted = [
            LogitsParams(),
            LogitsParams(prompt_logprobs=1),
            LogitsParams(logit_bias={5: 100}, logprobs=20),
            LogitsParams(grammar=LIST, logprobs=0),
            LogitsParams(min_p=0.5),
        ]
        seqs = [
            ScheduledSeq(PROMPT, 0, [[block]], WARM, scored=block == 1, context=prepared(params))
            for block, params in enumerate(wanted)
        ]
        return step(toy_steps(MODEL, None, device), *seqs)

    for actual, expected in zip(outputs(True), outputs(False), strict=True):
        assert actual.tokens == expected.tokens
        pairs = zip(*([*o.logprobs, *o.prompt_logprobs] for o in (actual, expected)), strict=True)
        for (own, top, values), wanted in pairs:
            assert top == wanted.top_tokens
            assert [own, *values] == pytest.approx([wanted[0], *wanted[2]], abs=1e-5)
