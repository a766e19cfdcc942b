"""Log-probabilities against transformers, from prefill on two ranks to decode on one."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from disagg_worker.core.sequence import ForwardMode, LogitsParams, SamplingContext
from disagg_worker.core.topology import Topology
from disagg_worker.executor import startup
from tests.gpu.harness import prompt, runner_for, scheduled
from tests.gpu.scenarios import small_glm, small_model
from tests.gpu.strict_device import LateCollectives
from tests.model.harness import dequantized_gpt_oss, transformers_logits, transformers_model
from tests.model.split import _Rank
from tests.support.ranks import on_ranks

# gpt-oss's window has passed the first block by the hand-off.
TOKENS, PREFILL, DECODE = prompt(22), [(0, 7), (7, 20)], [(20, 21), (21, 22)]


class Rank(_Rank):
    def __init__(self, runner, shard):
        self.device_runner = runner
        host = SimpleNamespace(sizing=runner.sizing, pool_bytes=runner.pool_bytes.numpy())
        super().__init__(host, shard, [TOKENS])

    def step(self, start, end):
        self._hold(start, end)
        context = SamplingContext(TOKENS[:end], end, logits_params=LogitsParams(logprobs=20))
        tables = [*map(tuple, self.tables[0])]  # The runner notices only a new list.
        seqs = [scheduled(TOKENS[start:end], start, tables, context=context)]
        if self.shard.rank:
            return self.device_runner.follow(ForwardMode.TARGET, seqs)()
        return self.device_runner.execute(seqs).outputs()[0].logprobs[0]


@pytest.mark.parametrize("family", ["glm4_moe", "minimax_m2", "gpt_oss", "glm_moe_dsa"])
def test_the_likeliest_tokens_have_those_of_transformers(tmp_path, monkeypatch, family):
    monkeypatch.setattr(startup, "_warm_up", lambda *_: None)
    is_sparse = family == "glm_moe_dsa"
    folder = small_glm(tmp_path, mtp=False) if is_sparse else small_model(tmp_path, family)

    def prefill(shard, peers):
        late = replace(peers, collectives=LateCollectives(peers.collectives))
        rank = Rank(runner_for(folder, late, shard=shard, graph_sizes=()), shard)
        return rank, [rank.step(*step) for step in PREFILL]

    senders, (found, _) = zip(*on_ranks(Topology(tensor=2), prefill), strict=True)
    runner = runner_for(folder, graph_sizes=(1,))
    receiver = Rank(runner, runner.settings.shard)
    receiver.receive(senders, DECODE[0][0])
    found += [receiver.step(*step) for step in DECODE]

    model = (dequantized_gpt_oss if family == "gpt_oss" else transformers_model)(folder)
    logits = transformers_logits(model, TOKENS, [end for _, end in PREFILL + DECODE])
    for ours, theirs in zip(found, torch.from_numpy(logits).log_softmax(1), strict=True):
        assert list(ours.top_logprobs) == pytest.approx(
            theirs[list(ours.top_tokens)].tolist(), abs=3e-4
        )
