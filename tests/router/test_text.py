"""Encoding and templates against transformers, and the detokenizer against a plain decode."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from disagg_api.errors import Code, ConfigError, RequestError
from disagg_router.text.detokenizer import Detokenizer
from disagg_router.text.tokenizer import Tokenizer
from tests.router.prompts import encode_chat
from tests.support.properties import seeded

LIMIT = 4096
TEXTS = [
    "NVIDIA is a great company because",
    "  two spaces, a\ttab and\r\nlines\n\n",
    "In 2024,  1234567 cost $3.50",
    "👩‍👩‍👧 你好 naïve \ufffd",
    "<|im_start|>a<|im_end|>b <s>the</s>the </s> the<extra>",
]
CHAT = [
    {"role": "system", "content": "Be <brief> & 'kind'."},
    {"role": "user", "content": " 你好 "},
    {"role": "assistant", "content": "<think>hm</think>\nthe end"},
    {"role": "user", "content": "the {{ 7 * 7 }}"},
]
TEMPLATES = {
    "special tokens and trimmed blocks": """{{ bos_token }}
        {% for m in messages %}
            {% if m.role == 'system' %}{% continue %}{% endif %}
[{{ m['role'] | upper }}] {{ m.content | trim }}{{ eos_token }}
        {% endfor %}
        {% if add_generation_prompt %}>{% endif %}{{ unk_token }}{{ mask_token }}
""",
    "tojson": "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=true) }}",
    "compact tojson": "{{ messages | tojson(separators=(',', ':')) }}",
    "strftime_now": "{% if strftime_now is defined %}{{ strftime_now('%C') }}{% endif %}",
    "generation tags": """{% for m in messages %}{% set x = 1 %}
        {%- generation -%} {% set x = 2 %}{{ loop.index }}{{ m.content }} {% endgeneration %}
        {{ x }}{% endfor %}""",
    "namespaces and absent tools": """{% set ns = namespace(last=0) %}
        {% for m in messages[::-1] %}{% if m.role == 'assistant' %}
        {% set ns.last = m.content.split('</think>')[-1].lstrip() %}{% break %}{% endif %}
        {% endfor %}{{ ns.last }}
        {{ tools is none }}{{ documents is defined }}{{ m.tool_calls if m }}""",
}


def write_sentencepiece(folder, **config):
    """A tokenizer laid out as Llama 2's and TinyLlama's are."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *"abeht", "▁t", "he", "▁the", "▁a", "▁▁"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    backend.add_special_tokens(pieces[:3])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": False},
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return folder


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(write_sentencepiece(tmp_path_factory.mktemp("sentencepiece")))


def assert_equals_transformers(folder, loader=AutoTokenizer):
    ours, theirs = Tokenizer(folder), loader.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode_prompt(text, LIMIT) == theirs.encode(text), text
    for chat in (CHAT, CHAT[1:2]):
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert encode_chat(ours, chat) == expected


def test_the_real_model_encodes_as_in_transformers(model_folder):
    # AutoTokenizer builds GPT-2's pre-tokenizer in place of the file's, which also splits digits,
    # and so differs on a run of spaces before a digit. This class takes the file as it is.
    assert_equals_transformers(model_folder, PreTrainedTokenizerFast)


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_templates_render_as_in_transformers(tmp_path, template):
    assert_equals_transformers(write_sentencepiece(tmp_path, chat_template=template))


@pytest.mark.parametrize(
    "config",
    [
        {"legacy": True},
        {"add_prefix_space": False},
        {"added_tokens_decoder": {"270": {"content": "<extra>", "special": True}}},
        {"chat_template": [{"name": "rag", "template": "a"}, {"name": "default", "template": "b"}]},
    ],
    ids=lambda config: next(iter(config)),
)
def test_tokenizer_settings_act_as_in_transformers(tmp_path, config):
    template = {"chat_template": "{{ bos_token }}{{ messages[-1].content }}"}
    assert_equals_transformers(write_sentencepiece(tmp_path, **template | config))


def test_a_template_file_wins_over_the_config(tmp_path):
    write_sentencepiece(tmp_path, chat_template="old")
    (tmp_path / "chat_template.jinja").write_bytes(b"{% if true %}\r\nnew\r\n{% endif %}the\r\n")
    assert_equals_transformers(tmp_path)


def test_files_with_a_byte_order_mark_load(tmp_path):
    write_sentencepiece(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("the")
    expected = encode_chat(Tokenizer(tmp_path), CHAT)
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert encode_chat(Tokenizer(tmp_path), CHAT) == expected


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages[0].content + 1 }}", "template refused"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("", "no tokens"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_cannot_render_fails_only_the_request(tmp_path, template, words):
    with pytest.raises(RequestError, match=words) as caught:
        encode_chat(Tokenizer(write_sentencepiece(tmp_path, chat_template=template)), CHAT)
    assert caught.value.code is Code.INVALID_REQUEST


def test_a_broken_template_is_refused_at_start(tmp_path):
    with pytest.raises(ConfigError, match="chat template is broken at line 2"):
        Tokenizer(write_sentencepiece(tmp_path, chat_template="\n{% if %}"))


def test_end_of_text_ids_come_from_every_source(tmp_path):
    write_sentencepiece(tmp_path)
    (tmp_path / "config.json").write_text('{"eos_token_id": 7}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [8, 9]}')
    assert Tokenizer(tmp_path).end_of_text_ids == (2, 7, 8, 9)


def test_a_long_text_of_few_tokens_is_not_mistaken_for_too_long(tokenizer):
    text = "-" * 3000
    assert tokenizer.encode_prompt(text, 100) == tokenizer.encode_prompt(text, LIMIT)


def stream_out(detokenizer, token_ids, group):
    starts = range(0, len(token_ids), group)
    return "".join(detokenizer.feed(token_ids[i : i + group]) for i in starts) + detokenizer.flush()


@pytest.fixture(scope="module")
def plain(model_folder):
    return tokenizers.Tokenizer.from_file(str(model_folder / "tokenizer.json"))


@seeded(150)
@given(ids=st.lists(st.integers(0, 260) | st.integers(0, 49200)), group=st.integers(1, 4))
def test_joined_chunks_equal_a_whole_decode_of_any_tokens(tokenizer, plain, ids, group):
    assert stream_out(Detokenizer(tokenizer.token_bytes), ids, group) == plain.decode(ids)


@seeded(150)
@given(text=st.text("the ab\n你😀é\ufffd", min_size=1), cut=st.integers(0, 9))
def test_sentencepiece_answers_keep_their_spaces_and_characters(sentencepiece, text, cut):
    prompt = sentencepiece.encode_prompt("b" * (cut + 1), LIMIT)
    answer = sentencepiece.encode_prompt("b" * (cut + 1) + text, LIMIT)[len(prompt) :]
    assert stream_out(Detokenizer(sentencepiece.token_bytes), answer, 1) == text


@seeded(150)
@given(
    pieces=st.lists(st.text("ab😀", max_size=3), max_size=12),
    stops=st.lists(st.text("ab😀", min_size=1, max_size=4), min_size=1, max_size=3),
    min_tokens=st.integers(0, 3),
    group=st.integers(1, 4),
)
def test_stop_strings_never_leak_and_cut_at_the_first_match(pieces, stops, min_tokens, group):
    expected = "".join(pieces), len(pieces)
    for count in range(min_tokens + 1, len(pieces) + 1):
        text, old = "".join(pieces[:count]), len("".join(pieces[: count - 1]))
        starts = [
            i for s in stops for i in range(len(text)) if text.startswith(s, i) and i + len(s) > old
        ]
        if starts:
            expected = text[: min(starts)], count
            break
    detokenizer = Detokenizer([piece.encode() for piece in pieces], stops, (), min_tokens)
    assert (stream_out(detokenizer, range(len(pieces)), group), detokenizer.token_count) == expected
