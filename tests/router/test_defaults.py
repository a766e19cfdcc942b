"""The template and the sampling defaults that a router takes from the spec and the model."""

import json
import logging
import shutil

import pytest

from disagg_api.errors import ConfigError
from disagg_router.text.served import load_tokenizer
from tests.router.prompts import encode_chat
from tests.router.scripted import make_spec

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def load(model_folder, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model_folder / name, tmp_path / name)

    def load(generation_config=None, **router):
        (tmp_path / "generation_config.json").write_text(json.dumps(generation_config or {}))
        return load_tokenizer(tmp_path, make_spec(**router).router)

    return load


async def test_the_request_wins_over_the_spec_and_that_over_the_model(
    load, start_router, worker, caplog
):
    caplog.set_level(logging.INFO)
    theirs = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.25}
    router = await start_router(worker, tokenizer=load(theirs, sampling={"topK": 5, "topP": 0.5}))
    assert "temperature 0.6, top_p 0.5, top_k 5, repetition_penalty 1.25" in caplog.text
    for fields in ({"temperature": None}, {"temperature": 1, "top_p": 1, "repetition_penalty": 1}):
        await router.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1} | fields)
    assert [
        (
            s.sampling.temperature,
            s.sampling.top_p,
            s.sampling.top_k,
            s.logits_params.repetition_penalty,
        )
        for s in worker.submits
    ] == [(0.6, 0.5, 5, 1.25), (1, 1, 5, 0)]


def test_a_model_that_does_not_sample_is_greedy_unless_its_file_is_turned_off(load):
    theirs = {"do_sample": False, "temperature": 0.7, "top_k": None}
    assert load(theirs).sampling_defaults == {"temperature": 0}
    assert load(theirs, sampling={"useGenerationConfig": False}).sampling_defaults == {}


def test_a_default_that_cannot_be_used_is_refused_until_the_spec_replaces_it(load):
    with pytest.raises(ConfigError, match=r"generation_config\.json .* set router\.sampling\.topP"):
        load({"top_p": 7})
    assert load({"top_p": 7}, sampling={"topP": 1}).sampling_defaults == {"top_p": 1}


def test_a_json_file_gives_the_template_that_it_holds(load, tmp_path):
    path = tmp_path / "given.json"
    path.write_text(json.dumps({"chat_template": "Q: {{ messages[0].content }}\n"}))
    assert load(chatTemplate=str(path)).template.source == "Q: {{ messages[0].content }}\n"
    path.write_text("{}")
    with pytest.raises(ConfigError, match="has no default `chat_template`"):
        load(chatTemplate=str(path))


def test_a_path_names_the_template_s_file(load, tmp_path):
    (tmp_path / "mine.jinja").write_text("Q: {{ messages[0].content }}", encoding="utf-8-sig")
    tokenizer = load(chatTemplate=str(tmp_path / "mine.jinja"))
    assert encode_chat(tokenizer, HELLO) == tokenizer.encode_prompt("Q: Hello", 99)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("./absent.jinja", "neither a Jinja template nor a file"),
        ("{{ mesages[0].content }}", "fails on a user's message .'mesages' is undefined"),
        ("{% for m in messages %}{{ m.role + m.contnet }}{% endfor %}", "fails on a user's"),
        ("{% if %}", "broken at line 1"),
        ("{{ bos_token }}{{ messages[0].text }}", "does not show a user's message"),
    ],
)
def test_a_bad_template_is_refused_under_its_own_field(load, template, words):
    with pytest.raises(ConfigError, match=rf"^router\.chatTemplate: .*{words}"):
        load(chatTemplate=template)


def test_so_is_the_model_s_own(load, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content[0].text }}")
    with pytest.raises(ConfigError, match=r"^model\.name: the chat template does not show"):
        load()
