"""The shared parts on real files: unlike formats, KV scales, and what a pass tells and keeps."""

import dataclasses

import numpy as np
import pytest
import torch

from disagg_api.errors import ConfigError
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.checkpoint.config import read_config
from disagg_worker.checkpoint.weights import StoredWeights
from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.distributed.interface import SingleRank
from disagg_worker.executor.kv_pool import view_caches
from disagg_worker.layers.context import ForwardContext
from disagg_worker.loader.weight_counter import count
from disagg_worker.loader.weight_loader import WeightLoader
from disagg_worker.models.model import KeptStates, build_model
from disagg_worker.models.registry import describe
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.table import Ops
from tests.model.harness import GREEDY, random_tokens, transformers_model
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.quantize import plain_twin, quantize
from tests.support.ranks import on_ranks

TOKENS = random_tokens(16, SMALL_VOCABULARY)
WHOLE = Shard()


def load(folder, shard=WHOLE, kv_dtype="float32"):
    weights = StoredWeights.open(folder, kv_dtype=kv_dtype)
    loader = WeightLoader(weights, Ops(Backend()), "float32", shard, len(TOKENS))
    return build_model(describe(read_config(folder)), loader)


def prepare(folder, shard=WHOLE, peers=None, kv_dtype="float32"):
    """A model, and its pass over TOKENS, which fill the pool's one block."""
    model = load(folder, shard, kv_dtype)
    caches = model.architecture.caches(model.architecture.max_positions)
    layout = KvLayout(caches, model.architecture.layers, kv_dtype, len(TOKENS), shard.topology)
    own = layout.ranks[shard.rank]
    caches = view_caches(torch.zeros(own.block_bytes[0], dtype=torch.uint8), own, [1])
    batch = InputBatch.from_seqs([ScheduledSeq(TOKENS, 0, [[0]], GREEDY)])
    return model, ForwardContext(
        Ops(Backend()), shard, (peers or SingleRank()).collectives, caches, batch
    )


def logits(folder):
    model, run = prepare(folder)
    return model.forward(run)


@pytest.mark.parametrize(
    ("family", "skip", "widened"),
    [
        ("qwen2", "*.k_proj", False),
        ("deepseek_v3", "*.q_a_proj", False),
        ("llama", "*.up_proj", True),
    ],
)
def test_fused_projections_may_differ_in_format(tmp_path, caplog, family, skip, widened):
    plain = tiny_model(tmp_path / "plain", family, small_vocabulary=True)
    mixed = quantize(plain, tmp_path / "mixed", "nvfp4", skip=[skip])
    expected = logits(plain_twin(mixed, tmp_path / "twin"))
    np.testing.assert_allclose(logits(mixed), expected, atol=1e-4, rtol=0)
    assert ("differ in format" in caplog.text) == widened


def test_a_layers_experts_must_share_a_format(tmp_path):
    plain = tiny_model(tmp_path / "plain", "qwen3_moe", small_vocabulary=True)
    mixed = quantize(plain, tmp_path / "mixed", "nvfp4", skip=["*.experts.3.down_proj"])
    with pytest.raises(ConfigError, match=r"experts\.3\.down_proj"):
        load(mixed)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_an_fp8_cache_is_divided_by_the_checkpoints_scales(tmp_path, family):
    plain = tiny_model(tmp_path / "plain", family, small_vocabulary=True)
    folder = quantize(plain, tmp_path / "scaled", "fp8-tensor", kv_scales=(0.25, 3.0))

    def first_cache(kv_dtype):
        model, run = prepare(folder, kv_dtype=kv_dtype)
        model.forward(run)
        return run.cache(0).data[0].float()

    for narrow, exact, scale in zip(
        first_cache("fp8"), first_cache("float32"), (0.25, 3.0), strict=False
    ):
        np.testing.assert_allclose(narrow * scale, exact, rtol=1 / 16, atol=0.004)


@pytest.mark.parametrize("family", ["kimi_k25", "llama4_scout"])
def test_the_bytes_that_are_counted_are_those_that_a_rank_holds(tmp_path, family):
    plain = tiny_model(tmp_path / "plain", family, small_vocabulary=True)
    folder = quantize(plain, tmp_path / "packed", "nvfp4")
    shard = Shard(Topology(tensor=4, expert=2), 3)
    model = load(folder, shard)
    catalog = StoredWeights.open(folder).catalog
    counter = count(model.architecture, shard, "float32", catalog, stored=catalog)
    counted = counter.weight_bytes + counter.position_bytes * len(TOKENS)
    assert counted == sum(storages_in(model).values())


def storages_in(value):
    """The size of each allocation that a built part can reach, by its address."""
    if isinstance(value, torch.Tensor):
        return {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes()}
    if dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    else:
        parts = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    return {address: size for part in parts for address, size in storages_in(part).items()}


@pytest.mark.parametrize(
    "topology", [Topology(), Topology(tensor=2, pipeline=3)], ids=["one", "six"]
)
@pytest.mark.parametrize("layers", [(), (0, 2), (1, 3)], ids=["final", "inner", "last"])
def test_a_pass_keeps_the_states_that_a_draft_head_reads(tmp_path, topology, layers):
    folder = tiny_model(tmp_path, small_vocabulary=True, num_hidden_layers=4)
    reference, states = transformers_model(folder), []
    for module in [reference.model.layers[index] for index in layers] or [reference.model.norm]:
        module.register_forward_hook(lambda module, inputs, output: states.append(output[0]))
    with torch.inference_mode():
        expected = reference(torch.tensor([TOKENS])).logits[0, -1:]

    def forward(shard, peers):
        model, run = prepare(folder, shard, peers)
        features = run.ops.hidden_states(len(TOKENS), 64 * len(states))
        return model.forward(run, keep=KeptStates(features, layers)), features

    found, kept = on_ranks(topology, forward)[0]
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    np.testing.assert_allclose(kept, torch.cat(states, dim=1), atol=1e-4, rtol=0)


def test_layers_are_reported_only_once_every_rank_has_written_them(tmp_path):
    folder = tiny_model(tmp_path, small_vocabulary=True, num_hidden_layers=4)
    runs, reports = {}, []

    def check(layers):
        caches = [c for run in runs.values() for (i, _), c in run.caches.items() if i < layers]
        reports.append((layers, sum(bool(cache.data.all()) for cache in caches)))

    def forward(shard, peers):
        model, runs[shard.rank] = prepare(folder, shard, peers)
        peers.gather([0])
        model.forward(runs[shard.rank], check if shard.rank == 0 else lambda layers: None)

    on_ranks(Topology(tensor=2, pipeline=2), forward)
    assert reports == [(1, 2), (2, 4), (4, 8)]
