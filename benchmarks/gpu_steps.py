"""Host overhead: the share of a decode step in which the GPU has nothing to do.

The real engine generates from random weights of Llama 3 8B's shape. Its time for a step is set
against that of the same step on the GPU alone, between two events, queued behind another step.
"""

import argparse
import asyncio
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from disagg_worker.checkpoint.config import Config
from disagg_worker.checkpoint.quantization import Quantization
from disagg_worker.distributed.interface import SingleRank
from disagg_worker.engine.engine import Engine
from disagg_worker.executor.executor import Executor
from disagg_worker.loader.load_model import RankModel
from disagg_worker.loader.model_config import Checkpoint, ModelConfig
from disagg_worker.loader.sizing import estimate
from disagg_worker.loader.weight_loader import WeightLoader
from disagg_worker.models.registry import describe
from disagg_worker.scheduler.scheduler import Scheduler
from disagg_worker.utils.resources import memory_bytes_of
from tests.gpu.harness import SEEDED, SETTINGS, generate, prompt, scheduler_config_for
from tests.support.meta_weights import MetaWeights

TARGET = 0.05
FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
LLAMA_8B = (128256, 4096, 14336, 32, 32, 8)
TOY = (259, 32, 32, 1, 2, 1)


class RandomWeights(MetaWeights):
    def tensor(self, name, shape, dtype, **cut):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        values = torch.empty_like(super().tensor(name, shape, dtype, **cut), device=device)
        return values.fill_(1) if len(shape) == 1 else values.normal_(std=shape[1] ** -0.5)


def load(settings, sizes):
    from disagg_worker.executor.gpu_startup import load_on_gpu

    values = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 2048}
    config = Config(Path("config.json"), values | dict(zip(FIELDS, sizes, strict=True)))
    model_config = ModelConfig(describe(config), None, (Checkpoint(config, Quantization()),))
    sizing = estimate(settings, model_config, memory_bytes_of(settings.device), 0)

    def build(ops):
        weights, shard = RandomWeights(Quantization()), settings.shard
        loader = WeightLoader(weights, ops, sizing.dtype, shard, sizing.max_seq_len)
        model, _ = model_config.build([loader])
        return RankModel(
            ops=ops,
            shard=shard,
            peers=SingleRank(),
            target=model.forward,
            drafter=(),
            identity=None,
        )

    # The pool's size is set, so the peak has no bearing on it.
    runner = load_on_gpu(settings, sizing, build, lambda peak_bytes: sizing, lambda line: None)
    runner.settings = settings
    return runner


async def engine_step(runner, config, batch, context, count):
    """The mean time from one full decode step to the next, and the middle one's chunks."""
    run_step, starts = Executor(runner, runner.settings, ThreadPoolExecutor(1)).run_step, []

    def timed(seqs, on_layers):
        if len(seqs) == batch and all(len(seq.tokens) == 1 for seq in seqs):
            starts.append((time.perf_counter(), seqs))
        return run_step(seqs, on_layers)

    engine = Engine(Scheduler(config), timed, lambda: None)
    running = asyncio.create_task(engine.run())
    prompts = [prompt(context, seed) for seed in range(batch)]
    await asyncio.gather(*(generate(engine.submit, p, count, sampling=SEEDED) for p in prompts))
    running.cancel()
    # The first ones were launched behind the last prompt's step.
    starts = starts[2:]
    return (starts[-1][0] - starts[0][0]) / (len(starts) - 1), starts[len(starts) // 2][1]


def device_step_s(runner, seqs):
    # A carried sequence would move on with each repeat, past its blocks.
    seqs = [replace(seq, carried=False) for seq in seqs]
    if runner.device.where.type == "cpu":
        start_s = time.perf_counter()
        runner.execute(seqs).wait()
        return time.perf_counter() - start_s
    times_s = []
    for _ in range(15):
        results, events = [], [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for event in events:
            results.append(runner.execute(seqs))
            with runner.stream.current():
                event.record()
        for result in results:
            result.wait()
        events[1].synchronize()
        times_s.append(events[0].elapsed_time(events[1]) / 1e3)
    return statistics.median(times_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="only try it, under the interpreter")
    toy = parser.parse_args().toy
    os.environ["TRITON_INTERPRET"] = str(int(toy))
    batches, context, count = ((1,), 2, 5) if toy else ((1, 8, 64), 1024, 128)
    settings = replace(
        SETTINGS,
        device="cpu" if toy else "cuda",
        dtype="float32" if toy else "bfloat16",
        threads=None,
        max_batch_size=max(batches),
        max_batch_tokens=8192,
        kv_max_tokens=max(batches) * 2048,
        graph_sizes=batches,
    )
    runner = load(settings, TOY if toy else LLAMA_8B)
    print("The interpreter: these figures mean nothing" if toy else torch.cuda.get_device_name())
    print(f"batch  overlap  step ms  GPU ms  host overhead (target with overlap: < {TARGET:.0%})")
    for batch in batches:
        for overlap in (True, False):
            config = scheduler_config_for(runner, settings, overlap=overlap)
            step_s, seqs = asyncio.run(engine_step(runner, config, batch, context, count))
            device_s = device_step_s(runner, seqs)
            share = 1 - device_s / step_s
            verdict = ("met" if share < TARGET else "MISSED") if overlap and not toy else ""
            print(
                f"{batch:5}  {'on' if overlap else 'off':>7}  {step_s * 1e3:7.2f}  "
                f"{device_s * 1e3:6.2f}  {share:13.1%}  {verdict}"
            )


if __name__ == "__main__":
    main()
