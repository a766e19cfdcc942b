"""The cases, and their steps through the real executor of rank 0."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks.gpu_cost.cards import B200, H100, Gpu
from benchmarks.gpu_cost.device import CountingDevice, Tally
from benchmarks.gpu_cost.kernels import Traffic
from benchmarks.gpu_shapes import DEEPSEEK, GLM_5, LLAMA_70B, QWEN3_5, Unchecked
from disagg_api.sizes import ceil_div
from disagg_api.spec.engine import GPU_PREFILL_BATCH_TOKENS
from disagg_worker.checkpoint.config import Config
from disagg_worker.checkpoint.quantization import read_quantization
from disagg_worker.config import PREFILL_GRAPH_TOKENS, RuntimeSettings, default_graph_sizes
from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.core.sequence import SamplingContext, SamplingParams, ScheduledSeq
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.executor.executor import GPUSteps, NoOtherRanks
from disagg_worker.executor.gpu_runner import GPUModelRunner
from disagg_worker.layers.decoder import BuiltLayer
from disagg_worker.loader.load_model import RankModel
from disagg_worker.loader.model_config import Checkpoint, ModelConfig, describe_drafter
from disagg_worker.loader.sizing import ANY_MEMORY_BYTES, estimate
from disagg_worker.loader.weight_loader import WeightLoader
from disagg_worker.models.drafting import DraftForwards
from disagg_worker.models.registry import describe
from disagg_worker.ops.long_prompts import LongPrompts
from disagg_worker.ops.triton.kernels import TritonKernels
from disagg_worker.ops.vendor.libraries import torch_libraries
from tests.gpu.harness import SETTINGS, Drafting
from tests.support.meta_weights import MetaWeights

MAX_BATCH_TOKENS = GPU_PREFILL_BATCH_TOKENS


class Decode(NamedTuple):
    requests: int
    context: int


@dataclass(frozen=True)
class Case:
    name: str
    gpu: Gpu
    config: Mapping[str, Any]
    # How many of the model's layers each of those that run stands for.
    layers: Sequence[int]
    topology: Topology
    drafts: int = 0
    prompt_tokens: int = 0
    # By the name of their phase.
    decodes: Mapping[str, Decode] | None = None


def _modelopt(algorithm: str, *plain: str) -> dict[str, Any]:
    scheme = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": list(plain)}
    return {"quantization_config": scheme | ({"group_size": 16} if algorithm == "NVFP4" else {})}


# As in NVIDIA's checkpoints: the MTP layer, and all of MLA but its output, are not quantized.
_DEEPSEEK_NVFP4 = (
    DEEPSEEK
    | {"num_nextn_predict_layers": 1}
    | _modelopt("NVFP4", "model.layers.3.*", "*.q_?_proj", "*.kv_?_proj*")
)
_DEEPSEEK_LAYERS = (3, 57, 1)
# GLM-5.2: the dense layers and every fourth after them have an indexer.
_GLM_5_FP8 = GLM_5 | {
    "num_nextn_predict_layers": 1,
    "indexer_types": ["full", "full", "shared", "shared"],
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}

CASES = (
    Case(
        "deepseek-v3-100k",
        B200,
        _DEEPSEEK_NVFP4,
        _DEEPSEEK_LAYERS,
        Topology(4, expert=4),
        drafts=3,
        prompt_tokens=100_000,
        decodes={"decode": Decode(1, 100_000)},
    ),
    Case(
        "glm-5-100k",
        B200,
        _GLM_5_FP8,
        (3, 18, 56, 1),
        Topology(8, expert=8),
        drafts=3,
        prompt_tokens=100_000,
        decodes={"decode": Decode(1, 100_000)},
    ),
    Case(
        "qwen3.5-397b-100k",
        B200,
        QWEN3_5
        | {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
        | _modelopt("NVFP4", "*.linear_attn.*", "*.self_attn.*", "*.shared_expert*"),
        (45, 14, 1),
        Topology(4, expert=4),
        prompt_tokens=100_000,
        decodes={"decode_1": Decode(1, 100_007), "decode_64": Decode(64, 2055)},
    ),
    Case(
        "llama-70b-fp8",
        H100,
        LLAMA_70B | _modelopt("FP8"),
        (79, 1),
        Topology(4),
        prompt_tokens=8192,
        decodes={f"decode_{count}": Decode(count, 2048) for count in (1, 64, 128)},
    ),
    Case(
        "deepseek-v3-dp-256",
        B200,
        _DEEPSEEK_NVFP4,
        _DEEPSEEK_LAYERS,
        Topology(8, expert=8, attention_data=True),
        decodes={"decode": Decode(256, 2048)},
    ),
)


def run(case: Case, max_batch_tokens: int = MAX_BATCH_TOKENS) -> Iterator[tuple[str, Tally]]:
    """Yields each phase: the whole prompt, and one step of each decode."""
    device = CountingDevice(case.topology.tensor)
    experts = [case.config.get(name, 1) for name in ("num_experts_per_tok", "n_routed_experts")]
    experts[1] = case.config.get("num_experts", experts[1])

    def traffic(start: int, tokens: int) -> Traffic:
        return Traffic(start, tokens, *experts, device.uploaded)

    with device.counting(traffic(0, 1), Tally()):
        runner, settings = _start(case, device, max_batch_tokens)
    layout = runner.sizing.layout

    def count(seqs: list[ScheduledSeq], tally: Tally) -> None:
        with device.counting(traffic(seqs[0].start, len(seqs[0].tokens)), tally):
            steps.start(seqs)

    steps, tally = GPUSteps(runner, settings, NoOtherRanks()), Tally()
    tables = _tables(layout, case.prompt_tokens)
    for start in range(0, case.prompt_tokens, max_batch_tokens):
        tokens = [0] * min(max_batch_tokens, case.prompt_tokens - start)
        count([ScheduledSeq(tokens, start, tables)], tally)
    if case.prompt_tokens:
        yield "prefill", tally
    for phase, (requests, context) in (case.decodes or {}).items():
        one = ScheduledSeq(
            tokens=[0] * (1 + case.drafts),
            start=context,
            tables=_tables(layout, context + layout.block_tokens),
            sampling=SamplingParams(temperature=0.6, top_p=0.95),
            drafts=case.drafts,
            propose=case.drafts,
        )
        seqs = [
            replace(
                one,
                slot=slot,
                dp_rank=slot * case.topology.dp_size // requests,
                context=SamplingContext([0] * context, context),
            )
            for slot in range(requests)
        ]
        # The step that counts is launched behind another, as it is in a steady decode.
        count(seqs, Tally())
        count([replace(seq, carried=True) for seq in seqs], tally := Tally())
        yield phase, tally


def _tables(layout: KvLayout, tokens: int) -> list[list[int]]:
    return [list(range(ceil_div(tokens, layout.block_tokens)))] * len(layout.groups)


def _start(
    case: Case, device: CountingDevice, max_batch_tokens: int
) -> tuple[GPUModelRunner, RuntimeSettings]:
    contexts = [each.context for each in (case.decodes or {}).values()]
    longest = max(case.prompt_tokens, *contexts) + 64
    settings = replace(
        SETTINGS,
        device="cuda",
        dtype="bfloat16",
        kv_dtype="fp8",
        kv_max_tokens=longest,
        max_seq_len=longest,
        max_batch_size=256,
        max_batch_tokens=max_batch_tokens,
        graph_sizes=default_graph_sizes(256),
        prefill_graph_tokens=PREFILL_GRAPH_TOKENS,
        speculation=Drafting("mtp", case.drafts) if case.drafts else Drafting(),
        shard=Shard(case.topology),
    )
    config = Config(Path(case.name), {**case.config, "num_hidden_layers": len(case.layers)})
    target, quantization = describe(config), read_quantization(config)
    drafter = describe_drafter(settings.speculation, target, None)
    model_config = ModelConfig(target, drafter, (Checkpoint(config, quantization),))
    sizing = estimate(settings, model_config, ANY_MEMORY_BYTES, 0)

    kernels = TritonKernels(device.where, torch.bfloat16)
    kernels.card = replace(
        kernels.card, multiprocessors=case.gpu.multiprocessors, major=case.gpu.capability[0]
    )
    ops = _AttributingOps(device, kernels)
    loader = WeightLoader(MetaWeights(quantization), ops, sizing.dtype, settings.shard, longest)
    model, build_drafter = model_config.build([loader])
    keep, drafts = build_drafter(ops, max_batch_tokens) if build_drafter else DraftForwards()
    repeated = map(partial(_repeated, device), model.layers.values(), case.layers)
    forward = partial(replace(model, layers=dict(enumerate(repeated))).forward, keep=keep)
    rank = RankModel(
        ops=ops, shard=settings.shard, peers=device, target=forward, drafter=drafts, identity=None
    )
    # As at a real start, a trial shows the kernels the model's shapes.
    GPUModelRunner(settings, sizing, rank, device, device).dummy_run(largest=False)
    runner = GPUModelRunner(settings, sizing, rank, device, device)
    runner.capture_graphs(lambda line: None)
    return runner, settings


def _repeated(device: CountingDevice, layer: BuiltLayer, count: int) -> BuiltLayer:
    often = patch.object(device, "repeats", count)
    return layer._replace(attend=often(layer.attend), feed_forward=often(layer.feed_forward))


class _AttributingOps(Unchecked):
    """Marks attention's launches, which include expanding MLA's latents."""

    def __init__(self, device: CountingDevice, kernels: TritonKernels) -> None:
        super().__init__(kernels, *torch_libraries(kernels))
        attributed = patch.object(device, "in_attention", True)
        self.attention, self.mla_attention = map(attributed, (self.attention, self.mla_attention))
        self.select_tokens = attributed(self.select_tokens)
        self.sparse_mla_attention = attributed(self.sparse_mla_attention)
        self._long_prompts = LongPrompts(self)
        self._long_prompts._one_prompt = attributed(self._long_prompts._one_prompt)

    @property
    def long_prompts(self) -> LongPrompts:
        return self._long_prompts
