"""Kimi's ranks against the tiktoken library, and the prompt formats of DeepSeek-V3.2 and V4."""

import base64
import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import tiktoken
from hypothesis import example, given
from hypothesis import strategies as st

from disagg_api.errors import ConfigError, RequestError
from disagg_api.spec.router import Router
from disagg_api.tokens.kimi import WORD_PATTERN
from disagg_router.text import chat_template
from disagg_router.text.detokenizer import Detokenizer
from disagg_router.text.tokenizer import Tokenizer
from tests.router.prompts import encode_chat
from tests.support.deepseek_v4 import tiny_v4
from tests.support.properties import seeded

LIMIT = 4096
PIECES = [*"the THE aA 12345 \t\r\n'.你好éか\u0301😀", "'s", "'LL", "  ", "hello", "camelCase"]
CORPUS = "the THEthe's hello你好 你好a 1234567 aaaa  \n\n\r\n I'LL camelCase é😀かな...\n".encode()


def learn_ranks():
    """Its merges cross words, so that text cut at the wrong places gets other tokens."""
    tokens, parts = [bytes([byte]) for byte in range(256)], [bytes([byte]) for byte in CORPUS]
    while len(parts) > 12:
        pair = min(Counter(pairwise(parts)).items(), key=lambda e: (-e[1], len(b"".join(e[0]))))[0]
        at = list(pairwise(parts)).index(pair)
        parts[at : at + 2] = [b"".join(pair)]
        tokens.append(parts[at])
    # No merge leads to this one, which is found only as a whole word.
    return {token: rank for rank, token in enumerate(dict.fromkeys([*tokens, b"ATE"]))}


RANKS = learn_ranks()
NAMED = {len(RANKS): "[BOS]", len(RANKS) + 2: "<|im_end|>", len(RANKS) + 22: "<think>"}


def write_kimi(folder, lines=None, **config):
    lines = lines or [f"{base64.b64encode(token).decode()} {rank}" for token, rank in RANKS.items()]
    (folder / "tiktoken.model").write_bytes("\r\n".join([*lines, ""]).encode("utf-8-sig"))
    added = {i: {"content": text, "special": text != "<think>"} for i, text in NAMED.items()}
    defaults = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return folder


def v4_template():
    source = Path(chat_template.__file__).with_name("deepseek_v4.jinja").read_text()
    return chat_template.ChatTemplate(source, {}, "model.name")


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    return Tokenizer(write_kimi(tmp_path_factory.mktemp("kimi")))


@pytest.fixture(scope="module")
def library():
    ids = range(len(RANKS), len(RANKS) + 256)
    special = {NAMED.get(i, f"<|reserved_token_{i}|>"): i for i in ids}
    return tiktoken.Encoding(
        "", pat_str=WORD_PATTERN, mergeable_ranks=RANKS, special_tokens=special
    )


@seeded(300)
@given(st.lists(st.sampled_from([*PIECES, *NAMED.values()]), min_size=1).map("".join))
@example(CORPUS.decode())
@example(f"ATE<|reserved_token_{len(RANKS) + 255}|>")
def test_kimi_encodes_as_tiktoken_does(kimi, library, text):
    assert kimi.encode_prompt(text, LIMIT) == library.encode(text, allowed_special="all")


def test_kimi_answers_show_thinking_tags_and_no_special_token(kimi):
    ids = kimi.encode_prompt("[BOS]<think> 你好😀<|im_end|>", LIMIT)
    detokenizer = Detokenizer(kimi.token_bytes)
    assert "".join(detokenizer.feed([i]) for i in ids) == "<think> 你好😀"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lines": ["version https://git-lfs.github.com/spec/v1"]}, "rank on line 1"),
        ({"lines": ["YQ== 0", "Yg== 2"]}, "without a gap"),
        ({"lines": ["YQ== 0"]}, "lacks a token for some byte"),
        ({"added_tokens_decoder": {"9000": {"content": "[BOS]"}}}, "the id 9000"),
        ({"tokenizer_class": "OtherTokenizer"}, "has no tokenizer.json"),
    ],
)
def test_ranks_that_would_give_other_tokens_are_refused(tmp_path, changes, words):
    with pytest.raises(ConfigError, match=words):
        Tokenizer(write_kimi(tmp_path, **changes))


def test_a_wrapper_s_limits_are_its_language_model_s(tmp_path):
    text = {"vocab_size": 999, "max_position_embeddings": 77, "eos_token_id": 5}
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 6, "text_config": text}))
    tokenizer = Tokenizer(write_kimi(tmp_path))
    assert (tokenizer.vocab_size, tokenizer.max_positions) == (999, 77)
    assert tokenizer.end_of_text_ids == (5, 6)


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("user", "<｜User｜>0<｜Assistant｜></think>"),
        ("system user user", "0<｜User｜>1\n\n2<｜Assistant｜></think>"),
        (
            "user assistant user system user",
            "<｜User｜>0<｜Assistant｜></think>1<｜end▁of▁sentence｜>"
            "<｜User｜>23<｜User｜>4<｜Assistant｜></think>",
        ),
    ],
)
def test_deepseek_v4_prompts(roles, expected):
    messages = [{"role": role, "content": str(i)} for i, role in enumerate(roles.split())]
    prompt = v4_template().render({"messages": messages})
    assert prompt == f"<｜begin▁of▁sentence｜>{expected}"


def test_deepseek_v4_keeps_earlier_reasoning_only_with_tools():
    now = {"name": "now", "arguments": {"in": "Å", "at": [1]}}
    calls = [{"id": name, "function": now} for name in "ab"]
    messages = [
        {"role": "user", "content": "0"},
        {"role": "assistant", "content": "1", "reasoning_content": "Hm.", "tool_calls": calls},
        *({"role": "tool", "content": name, "tool_call_id": name} for name in "ba"),
    ]
    call = (
        '<｜DSML｜invoke name="now">\n'
        '<｜DSML｜parameter name="in" string="true">Å</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="at" string="false">[1]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    )
    ending = (
        f"</think>1\n\n<｜DSML｜tool_calls>\n{call * 2}</｜DSML｜tool_calls><｜end▁of▁sentence｜>"
        "<｜User｜><tool_result>a</tool_result>\n\n<tool_result>b</tool_result><｜Assistant｜><think>"
    )
    render = v4_template().render
    plain = render({"messages": messages, "thinking": True})
    assert plain == f"<｜begin▁of▁sentence｜><｜User｜>0<｜Assistant｜>{ending}"
    tools = [{"function": {"name": "now"}}]
    full = render({"messages": messages, "tools": tools, "reasoning_effort": "max"})
    assert full.startswith("<｜begin▁of▁sentence｜>Reasoning Effort: ")
    assert '\n\n{"name": "now"}\n\n' in full
    assert full.endswith(f"calls.\n<｜User｜>0<｜Assistant｜><think>Hm.{ending}")
    with pytest.raises(RequestError, match="none, high or max"):
        render({"messages": messages, "reasoning_effort": "low"})


def test_deepseek_v4_gets_our_template_unless_it_brings_one(tmp_path):
    chat = [{"role": "user", "content": "a"}]
    assert len(encode_chat(Tokenizer(tiny_v4(tmp_path)), chat)) == 5
    (tmp_path / "chat_template.jinja").write_text("ab")
    assert len(encode_chat(Tokenizer(tmp_path), chat)) == 2


def test_deepseek_v32_keeps_reasoning_only_since_the_last_question(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["DeepseekV32ForCausalLM"]}')
    render = chat_template.load_template(tmp_path, Router.model_validate({})).render
    calls = [{"id": name, "function": {"name": name, "arguments": {"at": 1}}} for name in "ab"]
    messages = [
        {"role": "user", "content": "0"},
        {"role": "assistant", "content": "1", "reasoning_content": "Hm.", "tool_calls": calls},
        *({"role": "tool", "content": name, "tool_call_id": name} for name in "ba"),
    ]
    written = "".join(
        f'<｜DSML｜invoke name="{name}">\n'
        '<｜DSML｜parameter name="at" string="false">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        for name in "ab"
    )
    start = "<｜begin▁of▁sentence｜><｜User｜>0<｜Assistant｜>"
    turn = (
        f"</think>1\n\n<｜DSML｜function_calls>\n{written}</｜DSML｜function_calls>"
        "<｜end▁of▁sentence｜>\n\n<function_results>\n<result>a</result>\n<result>b</result>"
        "\n</function_results>\n\n"
    )
    assert render({"messages": messages}) == f"{start}{turn}</think>"
    assert render({"messages": messages, "thinking": True}) == f"{start}<think>Hm.{turn}<think>"
    later = [*messages, {"role": "assistant", "content": "2"}, {"role": "user", "content": "3"}]
    ending = "</think>2<｜end▁of▁sentence｜><｜User｜>3<｜Assistant｜><think>"
    assert render({"messages": later, "thinking": True}) == f"{start}{turn}{ending}"
