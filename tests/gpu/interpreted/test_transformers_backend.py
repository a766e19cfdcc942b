"""transformers' model code in the GPU runner, on a device that runs late."""

import pytest

from disagg_worker.batch import planning
from disagg_worker.executor import startup
from disagg_worker.ops import long_prompts
from tests.gpu.harness import prompt, reference_for, run, runner_for, scheduled, tables
from tests.gpu.scenarios import generated
from tests.support.transformers_models import greedy_tokens, tiny_transformers_model

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma3")
    untied = {"tie_word_embeddings": False}  # Or it would only repeat its last token.
    model = tiny_transformers_model(folder, "gemma3_text", **SMALL | WINDOWS | untied)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "_warm_up", lambda *_: None)
        return folder, model, runner_for(folder)


def test_overlapped_steps_give_the_tokens_of_the_cpu_without_graphs(gemma3):
    folder, _, runner = gemma3
    assert generated(runner) == generated(reference_for(folder))
    assert runner.stream.replays == 0
    assert runner.model.ops.kernel_names()["attention"] == "triton"


def test_a_long_prompts_second_chunk_beside_a_short_one_gives_transformers_tokens(
    gemma3, monkeypatch
):
    for module in (planning, long_prompts):
        monkeypatch.setattr(module, "LONG_PROMPT_TOKENS", 6)
    monkeypatch.setattr(planning, "LONG_PROMPT_PAIRS", 0)
    monkeypatch.setattr(long_prompts, "_LEAST_ROWS", 16)
    monkeypatch.setattr(long_prompts, "PAGED_SLOWDOWN", float("inf"))
    (_, model, runner), long, short = gemma3, prompt(21), prompt(2)
    own, other = (tables(runner, blocks) for blocks in ([3, 1], [2]))
    run(runner, [scheduled(long[:13], 0, own, None)])
    found = run(runner, [scheduled(short, 0, other), scheduled(long[13:], 13, own)])
    assert found == [*greedy_tokens(model, short, 1), *greedy_tokens(model, long, 1)]
    assert "unpaged_attention" in runner.model.ops.kernel_names()
