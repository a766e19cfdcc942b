"""The published configs of the families with an indexer, and other copies of listed models."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from disagg_api.spec.router import Router
from disagg_api.spec.speculation import Speculation
from disagg_router.text.chat_template import load_template
from disagg_worker.core.topology import Shard
from disagg_worker.loader.model_config import ModelConfig
from tests.public_data.test_published_models import build_on_meta, check  # noqa: F401
from tests.public_data.test_published_templates import HELLO, render
from tests.support.tool_calls import SCHEMAS, check_round_trips

V32, GLM = "deepseek-ai--DeepSeek-V3.2", "zai-org--GLM-5.2-FP8"
FLASH, SCOUT = "sgl-project--DeepSeek-V4-Flash-FP8", "meta-llama--Llama-4-Scout-17B-16E-Instruct"


@pytest.fixture
def wanted(published):
    return published.parent / "models-wanted"


@pytest.mark.parametrize(
    ("name", "parameters", "token_bytes", "windows"),
    [
        # R1's 671.0B, and 61 indexers.
        (V32, "671.9B", 2 * 61 * (576 + 128), ""),
        # 21 of its 78 layers have an indexer.
        (GLM, "743.4B", 2 * (78 * 576 + 21 * 128), ""),
        # A request holds two blocks of every layer's window and of the float32 tails.
        (
            FLASH,
            "284.3B",
            2 * (21 * (512 + 128) / 4 + 20 * 512 / 128),
            f"{256 * (43 * 512 * 2 + (21 * 4 * 640 + 20 * 2 * 512) * 4) / 2**20:.3g} MiB",
        ),
        # 109B with its vision tower. A rank has one KV head, and 36 of 48 layers keep a chunk.
        (SCOUT, "107.8B", 2 * 12 * 2 * 128, f"{8192 * 36 * 2 * 128 * 2 / 2**20:.3g} MiB"),
    ],
)
def test_check_gives_its_parameters_and_bytes(check, name, parameters, token_bytes, windows):  # noqa: F811
    role = {"parallel": {"tensor": 8}}
    result = check(f"../models-wanted/{name}", prefill=role, decode=role)
    assert result.exit_code == 0, result.stderr
    assert "not known" not in result.stdout
    assert result.stdout.count(f"{parameters} parameters") == 2
    rest = f", plus up to {windows} a request in windows" if windows else ""
    assert f" {token_bytes / 1024:.3g} KiB of KV a token (bfloat16){rest}\n" in result.stdout


@pytest.mark.parametrize("name", [V32, GLM])
def test_it_builds_with_the_parameters_of_transformers(wanted, name):
    model_config = ModelConfig.read(Speculation(), wanted / name)
    tally = model_config.count_weights(Shard(), "bfloat16")
    assert build_on_meta(model_config, Shard()) == (tally.parameters, tally.weight_bytes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(wanted / name))
    assert tally.parameters == sum(each.numel() for each in model.state_dict().values())


def test_glm_has_its_published_753_billion_with_the_mtp_layer(wanted):
    drafting = ModelConfig.read(Speculation(method="mtp"), wanted / GLM)
    assert round(drafting.count_weights(Shard(), "bfloat16").parameters / 1e9) == 753


@pytest.mark.parametrize(("name", "tag"), [(V32, "function_calls"), (FLASH, "tool_calls")])
def test_a_checkpoint_with_no_template_gets_ours(wanted, name, tag):
    source = load_template(wanted / name, Router.model_validate({})).source
    assert f"<｜DSML｜{tag}>" in source
    check_round_trips(source, is_bare=True, most_calls=3, examples=100)


def test_our_v32_template_writes_what_the_public_one_does(wanted):
    """Without thinking that one ends in `<think></think>`, and DeepSeek's encoder in `</think>`."""
    ours = load_template(wanted / V32, Router.model_validate({})).source
    theirs = (wanted.parent / "templates/deepseek-ai-DeepSeek-V3.2.jinja").read_text()
    arguments = {"text": "Å\n<b>", "n": [1, {"é": None}]}
    calls = [{"id": n, "function": {"name": "run-it", "arguments": arguments}} for n in "ab"]
    turn = [
        HELLO,
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": calls},
        *({"role": "tool", "content": f"GOT {n}", "tool_call_id": n} for n in "ab"),
    ]
    reply = {"role": "assistant", "content": "Done.", "reasoning_content": "Ah."}
    chat = [{"role": "system", "content": "Be brief."}, *turn, reply, *turn]
    tools = [
        {"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()
    ]
    for end in (2, 5, 7, 10):
        for thinking in (True, False):
            found, expected = (
                render(t, chat[:end], tools, thinking=thinking) for t in (ours, theirs)
            )
            expected = expected.replace("<s>", "<｜begin▁of▁sentence｜>", 1)
            assert found == expected.replace("<think></think>", "</think>")
