"""Experts, latent attention, drafts and ranks, on a device that runs late and replays graphs."""

import functools
from dataclasses import replace

import pytest

from disagg_worker.core.topology import Topology
from disagg_worker.executor import startup
from tests.gpu.harness import reference_for, runner_for
from tests.gpu.scenarios import (
    MODELS,
    STEPS,
    decoded,
    drafted,
    drafting,
    small_model,
    small_v4,
    with_eagle3,
)
from tests.gpu.strict_device import LateCollectives
from tests.support.ranks import on_ranks


@pytest.fixture(autouse=True)
def _cold(monkeypatch):
    """Warming up would add a third to the interpreter's work."""
    monkeypatch.setattr(startup, "_warm_up", lambda *_: None)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: small_model(tmp_path_factory.mktemp(family), family))


def replays_in(runner, scenario, *arguments):
    before = runner.model.stream.replays
    return scenario(runner, *arguments), runner.model.stream.replays - before


@pytest.mark.parametrize("family", MODELS)
def test_graphs_and_overlap_give_the_tokens_of_the_reference(folder_of, family):
    expected = decoded(reference_for(folder_of(family)))
    assert replays_in(runner_for(folder_of(family)), decoded) == (expected, STEPS - 1)


def test_so_they_do_for_deepseek_v4(tmp_path):
    expected = decoded(reference_for(small_v4(tmp_path)))
    assert replays_in(runner_for(tmp_path), decoded) == (expected, STEPS - 1)


@pytest.mark.parametrize(
    ("family", "topology", "dp_ranks"),
    [
        ("deepseek_v3", Topology(2, expert=2, attention_data=True), (0, 1, 1)),
        ("qwen3_moe", Topology(2, expert=2), (0, 0, 0)),
        ("llama4_maverick", Topology(pipeline=2), (0, 0, 0)),
    ],
    ids=["a rank that falls idle", "tensor and expert", "pipeline"],
)
def test_two_ranks_give_them_too(folder_of, family, topology, dp_ranks):
    """Each rank has every token without asking, and in a stage both call the same collectives."""
    model = folder_of(family)

    def as_rank(shard, peers):
        late = replace(peers, collectives=LateCollectives(peers.collectives))
        runner = runner_for(model, late, shard=shard)
        result = replays_in(runner, decoded, dp_ranks)
        return result, [call for call in runner.model.stream.trace if "collective" in call[0]]

    results, calls = zip(*on_ranks(topology, as_rank), strict=True)
    assert results == ((decoded(reference_for(model)), STEPS - 1),) * 2
    assert calls[0]
    assert topology.pipeline > 1 or calls[0] == calls[1]


def drafts_like_the_reference(model, speculation):
    settings = {"speculation": speculation}
    actual, replays = replays_in(runner_for(model, **settings), drafted, speculation)
    assert actual == drafted(reference_for(model, **settings), speculation)
    # A step has a pass of the target and two of the drafter. Only two have the prompts.
    assert replays == 3 * STEPS - 2
    return actual


def test_an_mtp_layer_drafts_in_graphs(folder_of):
    drafts_like_the_reference(folder_of("deepseek_v3"), drafting("mtp"))


def test_an_eagle3_head_with_a_reduced_vocabulary_drafts_in_graphs(tmp_path):
    steps = drafts_like_the_reference(*with_eagle3(tmp_path))
    assert {draft % 2 for step in steps for _, drafts in step for draft in drafts} == {0}


def test_a_model_that_drafts_for_itself_has_every_draft_accepted_in_graphs(model):
    steps = drafts_like_the_reference(model, drafting("draft", model))
    assert {len(tokens) for step in steps[1:] for tokens, _ in step} == {3}
