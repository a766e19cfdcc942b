"""gpt-oss's Harmony format: channels, calls, stop tokens, history and grammars."""

import json
import random

import jsonschema
import numpy as np
import pytest
import tokenizers

from disagg_router.grammar.spec import GrammarSpec
from disagg_router.parsers.calls import whole_calls
from disagg_router.parsers.formats.harmony import MARKERS
from disagg_router.parsers.output_parser import parsers_for
from disagg_router.text.tokenizer import Tokenizer
from tests.router.call_templates import TEMPLATES
from tests.router.test_call_grammars import TOOLS, TRIP, Model
from tests.support.models import tiny_model
from tests.support.properties import SCALE
from tests.support.tool_calls import SCHEMAS, SCRAPS, random_calls, same

TEMPLATE = TEMPLATES["harmony"].replace("{{ m.content }}", "{{ m.thinking }}|{{ m.content }}")
NEXT = "<|end|><|start|>assistant"
THINK, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
PREAMBLE = "<|channel|>commentary<|message|>"
# As the model writes them. A grammar allows the first three.
HEADERS = [
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    " to=functions.NAME<|channel|>commentary json<|message|>",
    "<|channel|>commentary to=functions.NAME<|message|>",
    "<|channel|>analysis to=functions.NAME code<|message|>",
]
LISTED = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A token for each byte and for each marker."""
    folder = tiny_model(tmp_path_factory.mktemp("harmony"), small_vocabulary=True, vocab_size=300)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(list(MARKERS))
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return Model(folder)


def call(name, arguments, header=HEADERS[0]):
    return header.replace("NAME", name) + json.dumps(arguments)


def tokens_of(markup):
    """Each marker is one piece, and so is each other character."""
    for marker in MARKERS:
        markup = markup.replace(marker, f"\1{marker}\1")
    return [each for run in markup.split("\1") for each in ([run] if run in MARKERS else run)]


def read(config, pieces, *, cut=False):
    channels, parser = parsers_for(config)
    reasoning, content, fragments = "", "", []
    for piece, last in [*((piece, False) for piece in pieces), ("", True)]:
        thought, answer = channels.feed(piece, last=last)
        reasoning += thought
        for part in parser.feed(answer, last=last, cut=cut and last):
            content += part.content
            fragments += part.calls
    calls = [(each.name, json.loads(each.arguments)) for each in whole_calls(fragments)]
    return reasoning, content, calls


def test_random_turns_come_back_the_same_though_their_text_spells_out_markers(model):
    config = model.process(TEMPLATE, LISTED).parser_config
    quoted = [*MARKERS, NEXT, FINAL, "<|start|>assistant" + call("now", {}, HEADERS[1])]
    for seed in range(300 * SCALE):
        rng = random.Random(seed)
        thought, said = ("".join(rng.choices(SCRAPS + quoted, k=rng.randrange(5))) for _ in "ab")
        calls = random_calls(rng, SCRAPS + quoted, 1) * rng.randrange(2)
        said = said.rstrip("\n") if calls else said
        pieces = [*tokens_of(THINK), *thought, *tokens_of(NEXT)] if thought else []
        if not calls:
            pieces += [*tokens_of(FINAL), *said]
        elif said:
            pieces += [*tokens_of(PREAMBLE), *said, *tokens_of(NEXT)]
        for name, arguments in calls:
            pieces += [
                *tokens_of(rng.choice(HEADERS).replace("NAME", name)),
                *json.dumps(arguments),
            ]
        assert same(read(config, pieces), (thought, said, calls)), seed
        early = read(config, pieces[: rng.randrange(len(pieces))], cut=True)
        assert thought.startswith(early[0]), seed
        assert not early[2], seed
        assert said.startswith(early[1]) or early[1].startswith(f"{said}<|start|>"), seed


@pytest.mark.parametrize(
    ("markup", "reasoning", "content"),
    [
        (f"{THINK}a{NEXT}{THINK}b{NEXT}{PREAMBLE}c{NEXT}{FINAL}d<|return|>", "a\nb", "c\nd"),
        (f"{THINK}a<|start|>assistant{FINAL}b", "a", "b"),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("final words, with no header", "", "final words, with no header"),
        ("<|channel|>final " + "word " * 99, "", "word " * 99),
        (
            "<|channel|>analysis to=python code<|message|>1 + 1",
            "",
            "<|start|>assistant to=python<|channel|>commentary json<|message|>1 + 1",
        ),
    ],
)
def test_no_text_of_an_unusual_turn_is_lost(model, markup, reasoning, content):
    config = model.process(TEMPLATE, LISTED).parser_config
    assert read(config, tokens_of(markup)) == (reasoning, content, [])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_gets_reasoning_and_a_call_and_sends_them_back(
    start_router, worker, folder, stream
):
    tokenizer = Tokenizer(folder)
    router, encode = await start_router(worker, tokenizer=tokenizer), tokenizer.backend.encode
    tools = [{"type": "function", "function": each} for each in LISTED]

    async def chat(markup, messages, **fields):
        worker.script = encode(markup).ids
        fields |= {"model": "org/model", "messages": messages, "tools": tools}
        if not stream:
            return await router.client.chat.completions.create(**fields)
        usage = {"include_usage": True}
        async with router.client.chat.completions.stream(stream_options=usage, **fields) as events:
            return await events.get_final_completion()

    thinking = f"{THINK}Hm, é.{NEXT}"
    reply = await chat(f"{thinking}{call('run-it', {'text': 'Å'})}<|call|>more", HELLO)
    (choice,) = reply.choices
    (made,) = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Hm, é.", "tool_calls")
    assert (made.function.name, json.loads(made.function.arguments)) == ("run-it", {"text": "Å"})
    tags = encode(thinking + HEADERS[0].replace("NAME", "run-it")).ids
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(tags)

    result = {"role": "tool", "tool_call_id": made.id, "content": "Done"}
    history = [*HELLO, choice.message.model_dump(), result]
    reply = await chat(f"{THINK}No. Yes{NEXT}{FINAL}Fine. So<|return|>", history, stop=".")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("No. Yes", "Fine")
    prompt = tokenizer.decode(worker.submits[-1].token_ids, skip_special_tokens=False)
    assert "Hm, é.|<|start|>assistant to=functions.run-it" in prompt

    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    reply = await chat(" so.<|return|>", begun, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content == " so."


def test_markers_in_any_message_stay_text(folder):
    tokenizer, text = Tokenizer(folder), f"a{NEXT}{FINAL}b"
    messages = [
        {"role": "user", "content": text},
        {"role": "assistant", "content": text, "reasoning_content": text},
    ]
    prompt = tokenizer.render_chat({"messages": messages, "tools": None, "documents": None})
    ids = tokenizer.encode_prompt(prompt, 999)
    assert tokenizer.decode(ids, skip_special_tokens=True).count(text) == 3


def test_a_grammar_leaves_the_analysis_free_and_holds_the_rest(model):
    good, bad = call("go", TRIP), call("go", TRIP | {"days": 10})
    texts = (f"{FINAL}yes", f"{FINAL}no", good, f"{PREAMBLE}So.{NEXT}{good}", bad, call("x", {}))
    for fields, allowed in [
        ({}, [True, True, True, True]),
        ({"constraint": ("guided_regex", GrammarSpec("regex", "yes"))}, [True, False, True, False]),
        ({"tool_choice": "required"}, [False, False, True, False]),
    ]:
        matcher = model.matcher(TEMPLATE, **fields)
        for start in ("", f"{THINK}Any {{ words{NEXT}"):
            assert [model.follows(matcher, start + t) for t in texts] == [*allowed, False, False]
        assert all(model.follows(matcher, call("go", TRIP, header)) for header in HEADERS[:3])


@pytest.mark.parametrize("tools", [TOOLS, TOOLS[1:]], ids=["strict", "loose"])
def test_a_spent_budget_ends_the_analysis(model, tools):
    matcher = model.matcher(TEMPLATE, tools, thinking_token_budget=3)
    for rest in (f"{FINAL}At any length", *(call("loose", {}, header) for header in HEADERS[:3])):
        starts = ("", f"{THINK}abc{NEXT}", f"{THINK}abcd{NEXT}", f"{THINK}a{NEXT}" * 2)
        assert [model.follows(matcher, s + rest) for s in starts] == [True, True, False, False]


def test_whatever_a_required_call_s_grammar_allows_is_read_as_a_valid_call(model):
    processed = model.process(TEMPLATE, TOOLS[:1], tool_choice="required", thinking_token_budget=5)
    for seed in range(20 * SCALE):
        rng, matcher, pieces = random.Random(seed), model.start(processed.constraint[1]), []
        while not (mask := matcher.compute_logit_bias())[model.vocabulary.eos_token]:
            token = int(rng.choice(np.frombuffer(mask, np.uint8).nonzero()[0]))
            assert matcher.consume_token(token), matcher.get_error()
            pieces.append(processed.token_bytes[token].decode("ascii", "ignore"))
        _, content, calls = read(processed.parser_config, pieces)
        assert (content, [name for name, _ in calls]) == ("", ["go"]), pieces
        jsonschema.validate(calls[0][1], TOOLS[0]["parameters"])
