"""DeepSeek-V4's MTP layer. transformers drops it, so its ends are written out here in plain torch,
around a transformers model whose only layer has the MTP layer's weights."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm

from disagg_api.errors import ConfigError
from disagg_api.spec.speculation import Speculation
from disagg_worker.core.sequence import ForwardMode, ScheduledSeq
from disagg_worker.core.topology import Topology
from tests.model.harness import GREEDY, block_tables, random_tokens, runner_for, transformers_model
from tests.support.deepseek_v4 import CONFIG, tiny_v4
from tests.support.ranks import on_ranks

MTP = Speculation.model_validate({"method": "mtp", "draftTokens": 2})
SETTINGS = {"speculation": MTP, "kv_max_tokens": 2048, "max_batch_size": 4, "kernels": "cpu"}
# The prompt, the first sampled token, and the first draft.
TOKENS = random_tokens(142, CONFIG["vocab_size"])
PROMPT, FIRST_CHUNK = 140, 70


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_v4(tmp_path_factory.mktemp("v4"), mtp=True)


@pytest.fixture(scope="module")
def expected(folder, tmp_path_factory):
    weights, alone = load_file(folder / "model.safetensors"), tmp_path_factory.mktemp("mtp")
    own = {k.removeprefix("mtp.0."): v for k, v in weights.items() if k.startswith("mtp.0.")}
    ends = {name: own.pop(f"{name}.weight") for name in ("enorm", "hnorm", "e_proj", "h_proj")}
    renamed = {
        k if k.startswith(("hc_head", "norm")) else f"layers.0.{k}": v for k, v in own.items()
    }
    shared = {name: weights[name] for name in ("embed.weight", "head.weight")}
    save_file(renamed | shared, alone / "model.safetensors")
    one_layer = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
    (alone / "config.json").write_text(json.dumps(CONFIG | one_layer))
    block = transformers_model(alone)

    def draft(streams):
        tokens = TOKENS[1 : len(streams) + 1]
        embedding, features = (
            rms_norm(x, x.shape[-1:], ends[f"{kind}norm"], CONFIG["rms_norm_eps"])
            @ ends[f"{kind}_proj"].T
            for kind, x in (("e", weights["embed.weight"][tokens]), ("h", streams))
        )
        joined = (embedding[:, None] + features)[None]
        with block.model.layers[0].register_forward_pre_hook(lambda _, args: (joined, *args[1:])):
            return logits_and_streams(block, tokens)

    _, streams = logits_and_streams(transformers_model(folder), TOKENS[:PROMPT])
    first, kept = draft(streams)
    second, _ = draft(torch.cat([streams, kept[-1:]]))
    return torch.stack([first[FIRST_CHUNK - 1], first[-1], second[-1]]).numpy()


@torch.no_grad()
def logits_and_streams(model, tokens):
    left = []
    with model.model.layers[-1].register_forward_hook(lambda *call: left.append(call[-1][0])):
        return model(torch.tensor([tokens]), use_cache=False).logits[0], left[0]


@pytest.mark.parametrize(
    "topology",
    [Topology(), Topology(tensor=2, pipeline=2, attention_data=True)],
    ids=["one", "four"],
)
def test_two_drafts_have_the_reference_s_logits(folder, expected, topology):
    def drafts(shard, peers):
        runner = runner_for(folder, peers, shard=shard, **SETTINGS)
        (tables,), logits = block_tables(runner, [len(TOKENS)]), []

        def launch(program, tokens, start, **more):
            seqs = [ScheduledSeq(tokens, start, tables, GREEDY, **more)]
            return runner.forward(program, seqs).copy()

        for start, end in ((0, FIRST_CHUNK), (FIRST_CHUNK, PROMPT)):
            launch(ForwardMode.TARGET, TOKENS[start:end], start)
            logits.append(launch(ForwardMode.DRAFT, TOKENS[start + 1 : end + 1], start))
        last_row = PROMPT - FIRST_CHUNK - 1
        return [*logits, launch(ForwardMode.DRAFT_AGAIN, TOKENS[-1:], PROMPT, hidden_from=last_row)]

    found = np.concatenate(on_ranks(topology, drafts)[0])
    np.testing.assert_allclose(found, expected, atol=3e-4, rtol=0)


def test_another_drafter_under_the_same_names_is_not_taken_for_it(tmp_path):
    with pytest.raises(ConfigError, match="the model has 0"):
        runner_for(tiny_v4(tmp_path, mtp=True, dspark_block_size=5), **SETTINGS)
