"""Heads in each published form against the reference, and heads that do not fit their target."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg_api.errors import ConfigError
from disagg_worker.core.sequence import ForwardMode
from disagg_worker.core.topology import Topology
from disagg_worker.executor.executor import CPUSteps
from tests.model.harness import edit_config, random_tokens
from tests.speculation.reference import Eagle3Head, Target
from tests.speculation.toy import generate
from tests.speculation.workers import Ranks
from tests.speculation.zoo import (
    COMMON_IDS,
    DEEPSEEK,
    HEAD,
    LATENT,
    SIZES,
    TAPS,
    add_mtp,
    created,
    mtp_head,
    save_eagle3,
)
from tests.support.models import SMALL_VOCABULARY, tiny_model

PROMPT = random_tokens(21, SMALL_VOCABULARY)
DRAFTS = 5
REDUCED = {"ids": COMMON_IDS, "own": ["lm_head"]}
LLAMA_STYLE = {"architectures": ["LlamaForCausalLMEagle3"]}


def speculators(sizes=HEAD, **fields):
    return {"architectures": ["Eagle3Speculator"], "transformer_layer_config": sizes, **fields}


# The head's sizes, its config.json, and what that must mean. The target has 8 layers.
FORMS = {
    "original": (
        HEAD,
        HEAD | {"architectures": ["LlamaForCausalLM"]},
        {"taps": (1, 3, 4), "name": "midlayer", **REDUCED},
    ),
    "specforge with an embedding and biases": (
        biased := HEAD | {"attention_bias": True},
        biased | LLAMA_STYLE | {"eagle_config": {TAPS: [0, 2, 7]}, "fc_norm": True},
        {"taps": (0, 2, 7), "name": "midlayer", "own": ["embed_tokens"], "options": ["fc_norm"]},
    ),
    "modelopt, latent": (
        HEAD | LATENT,
        HEAD
        | LATENT
        | {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "model_type": "kimi_k2"}
        | {"eagle_config": {TAPS: [1, 5, 6], "return_hidden_post_norm": True}},
        {"taps": (1, 5, 6), "name": "layers.0", "own": ["lm_head"], "options": ["norm_output"]},
    ),
    "modelopt, two layers on the final state": (
        deep := HEAD | {"num_hidden_layers": 2},
        deep | LLAMA_STYLE | {"eagle_config": {"use_aux_hidden_state": False, TAPS: []}},
        {"taps": (), "name": "layers.0"},
    ),
    "speculators": (
        HEAD,
        speculators(**{TAPS: [2, 4, 8]}, norm_before_residual=True, norm_before_fc=True),
        {
            "taps": (1, 3, 7),
            "name": "layers.0",
            "options": ["norm_before_residual", "norm_before_fc"],
            **REDUCED,
        },
    ),
    "speculators, narrower than its target": (
        narrow := HEAD | {"hidden_size": 32},
        speculators(narrow, target_hidden_size=64, norm_output=True),
        {
            "taps": (1, 3, 4),
            "name": "layers.0",
            "own": ["embed_tokens", "lm_head"],
            "options": ["norm_output"],
        },
    ),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_model(folder, small_vocabulary=True, **SIZES | {"num_hidden_layers": 8})
    return folder, Target(folder)


def eagle3(folder, target, form="original"):
    sizes, config, meaning = FORMS[form]
    head = created(Eagle3Head(target, sizes, **meaning))
    return head, {"method": "eagle3", "model": str(save_eagle3(folder / "head", head, config))}


def assert_drafts_match(ranks, head):
    """Each draft's logits, after the prompt and after steps that rejected their drafts."""
    rows = []

    def recording(mode, seqs):
        logits = ranks.leader.forward(mode, seqs)
        if mode is not ForwardMode.TARGET:
            rows.extend(logits.copy())
        return logits

    runner = SimpleNamespace(sizing=ranks.leader.sizing, forward=recording)
    cpu_steps = CPUSteps(runner, ranks.settings, ranks)
    _, steps = generate(cpu_steps, PROMPT, 3, propose=DRAFTS, table=(5, 2, 7))
    assert len(steps) > 1
    tokens, expected = list(PROMPT), []
    for step in steps:
        tokens += step.tokens
        expected += head.drafts_logits(tokens, step.drafts)
    found = np.stack(rows)
    assert found.shape == (DRAFTS * len(steps), SMALL_VOCABULARY)
    np.testing.assert_allclose(found[:, head.ids], torch.stack(expected), atol=1e-3)
    found[:, head.ids] = -np.inf
    assert found.max() < -1e20


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_eagle3_matches_the_reference(form, kernels, llama, tmp_path):
    head, speculation = eagle3(tmp_path, llama[1], form)
    assert_drafts_match(Ranks(llama[0], speculation, kernels=kernels), head)


@pytest.mark.parametrize(
    ("form", "topology"),
    [
        ("original", Topology(tensor=4)),
        ("specforge with an embedding and biases", Topology(tensor=2, pipeline=2)),
        ("specforge with an embedding and biases", Topology(tensor=2, sharded_embedding=False)),
        ("modelopt, latent", Topology(tensor=2, attention_data=True)),
        ("speculators", Topology(pipeline=3)),
    ],
)
def test_eagle3_matches_the_reference_on_several_ranks(form, topology, llama, tmp_path):
    head, speculation = eagle3(tmp_path, llama[1], form)
    assert_drafts_match(Ranks(llama[0], speculation, topology), head)


@pytest.mark.parametrize(
    ("layers", "topology"),
    [
        (1, Topology()),
        (1, Topology(tensor=4, expert=2)),
        (2, Topology(pipeline=2)),
        (4, Topology()),
    ],
)
def test_mtp_matches_the_reference(layers, topology, tmp_path):
    config = DEEPSEEK | {"num_hidden_layers": 2, "num_nextn_predict_layers": layers}
    folder = tiny_model(tmp_path, "deepseek_v3", small_vocabulary=True, **config)
    head = mtp_head(folder, folder)
    add_mtp(folder, head)
    assert_drafts_match(Ranks(folder, {"method": "mtp"}, topology), head)


def test_so_does_glm_s(tmp_path):
    config = {"num_nextn_predict_layers": 1, "rope_theta": 1e4}
    config |= {"n_group": 1, "topk_group": 1}
    folder = tiny_model(tmp_path, "glm4_moe", small_vocabulary=True, **config)
    head = mtp_head(folder, folder)
    add_mtp(folder, head)
    assert_drafts_match(Ranks(folder, {"method": "mtp"}, Topology(2)), head)


def test_an_mtp_layer_has_an_indexer_of_its_own(tmp_path):
    sparse = {"indexer_types": ["full", "shared"], "index_topk": 6}
    config = DEEPSEEK | sparse | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    folder = tiny_model(tmp_path, "glm_moe_dsa", small_vocabulary=True, **config)
    head = mtp_head(folder, folder)
    add_mtp(folder, head)
    assert_drafts_match(Ranks(folder, {"method": "mtp"}, Topology(tensor=2)), head)


# ---- Incident C: a head that does not fit is refused at load, by name ----


def change_tensor(name, change):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        tensors[name] = change(tensors.get(name))
        kept = {key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}
        save_file(kept, folder / "changed")
        (folder / "changed").replace(folder / "model.safetensors")

    return edit


def change_config(**fields):
    return lambda folder: edit_config(folder, **fields)


MISMATCHES = {
    "vocab_size is 300; the model's is 259": change_config(vocab_size=300),
    "draft_vocab_size is 260": change_config(draft_vocab_size=260),
    "hidden_size is 128; the model's hidden size is 64": change_config(hidden_size=128),
    "target_hidden_size is 32": change_config(target_hidden_size=32),
    f"eagle_config.{TAPS} is [1, 29, 57]": change_config(eagle_config={TAPS: [1, 29, 57]}),
    f"eagle_config.{TAPS} is [3, 2, 1]": change_config(eagle_config={TAPS: [3, 2, 1]}),
    f"{TAPS} is [0, 2, 4]": change_config(**{TAPS: [0, 2, 4]}),
    "use_mtp_layernorm is True": change_config(eagle_config={"use_mtp_layernorm": True}),
    "architectures is ['MedusaModel']": change_config(architectures=["MedusaModel"]),
    "'fc.weight'": change_config(eagle_config={TAPS: [1, 2]}),
    "'input_norm.weight'": change_config(norm_before_fc=True),
    "'midlayer.hidden_norm.weight'": change_tensor("midlayer.hidden_norm.weight", lambda _: None),
    "'lm_head.weight'": change_tensor("lm_head.weight", lambda _: None),
    "'embed_tokens.weight'": change_tensor("embed_tokens.weight", lambda _: torch.ones(172, 64)),
    "'fc_norm.0.weight'": change_tensor("fc_norm.0.weight", lambda _: torch.ones(64)),
    "'d2t'": change_tensor("d2t", lambda _: None),
    # A map of ids, where offsets belong.
    "'d2t' holds offsets, and takes the head's token 104 to 261": change_tensor(
        "d2t", lambda _: COMMON_IDS
    ),
    "'d2t' holds offsets, and takes the head's token 0 to -1": change_tensor(
        "d2t", lambda d: d - 2
    ),
    "'d2t' holds offsets, and takes 172 of the head's tokens to the same id": change_tensor(
        "d2t", lambda d: -torch.arange(len(d))
    ),
    "d2t": change_tensor("d2t", lambda d: d + 2**32),
}


@pytest.mark.parametrize("named", MISMATCHES)
def test_incident_c_a_mismatched_head_is_refused_by_name(named, llama, tmp_path):
    _, speculation = eagle3(tmp_path, llama[1])
    MISMATCHES[named](tmp_path / "head")
    with pytest.raises(ConfigError, match=re.escape(named)) as raised:
        Ranks(llama[0], speculation)
    assert re.match(r"engine\.speculation\.model: .*\b(use|set|delete) ", str(raised.value))


def test_other_drafters_that_cannot_work_are_refused_by_name(llama, tmp_path):
    def refusal(target, topology=None, **speculation):
        with pytest.raises(ConfigError) as raised:
            Ranks(target, speculation, topology or Topology())
        return str(raised.value)

    def small(name, **config):
        folder = tiny_model(tmp_path / name, small_vocabulary=True, **config)
        return {"method": "draft", "model": str(folder)}

    target, shallow = llama[0], small("shallow")["model"]
    assert "the model has 0 (num_nextn_predict_layers)" in refusal(target, method="mtp")
    stripped = small("stripped", family="deepseek_v3", num_nextn_predict_layers=1)["model"]
    assert "'model.layers.3." in refusal(stripped, method="mtp")
    _, head = eagle3(tmp_path, llama[1])
    assert "too few for the default" in refusal(shallow, **head)
    assert "set method to eagle3" in refusal(target, **head | {"method": "draft"})
    assert "set method to draft" in refusal(target, method="eagle3", model=str(target))
    assert "vocab_size is 1000" in refusal(target, **small("wide", vocab_size=1000))
    odd = small("odd", num_attention_heads=3, num_key_value_heads=3)
    assert "in the drafter, num_attention_heads (3)" in refusal(target, Topology(tensor=2), **odd)
    markers = {"beginThinkingToken": 1, "endThinkingToken": 128799}
    relaxed = {"method": "ngram", "acceptance": "relaxed", "relaxed": markers}
    assert "endThinkingToken: 128799 is beyond" in refusal(target, **relaxed)

    renumbered = small("renumbered")
    tokenizer = json.loads((target / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (tmp_path / "renumbered/tokenizer.json").write_text(json.dumps(tokenizer))
    assert "numbers 2 tokens otherwise" in refusal(target, **renumbered)


def test_workers_pair_only_if_their_drafters_have_the_same_weights(llama, tmp_path):
    _, speculation = eagle3(tmp_path, llama[1])
    other = shutil.copytree(tmp_path / "head", tmp_path / "other")
    copy = speculation | {"model": str(other), "draftTokens": 7}

    def fingerprint(speculation):
        return Ranks(llama[0], speculation).leader.model.identity.fingerprint

    assert fingerprint(copy) == fingerprint(speculation) != fingerprint(None)
    change_tensor("fc.weight", lambda weight: 2 * weight)(other)
    assert fingerprint(copy) != fingerprint(speculation)
