"""Host overhead: the share of a decode step in which the GPU has nothing to do.

The real engine generates from random weights. Its time for a step is set against that of the same
step on the GPU alone, between two events, queued behind another step. Plain requests and those
with a grammar run on Llama 3 8B's shape, and three MTP drafts on DeepSeek-V2-Lite's.
"""

import argparse
import asyncio
import itertools
import os
import statistics
import string
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from disagg_api.model_files.tokenizer_files import pack
from disagg_worker.checkpoint.config import Config
from disagg_worker.checkpoint.quantization import Quantization
from disagg_worker.core.sequence import Grammar, LogitsParams
from disagg_worker.distributed.interface import SingleRank
from disagg_worker.engine.engine import Engine
from disagg_worker.executor.executor import Executor
from disagg_worker.loader.load_model import RankModel
from disagg_worker.loader.model_config import Checkpoint, ModelConfig, describe_drafter
from disagg_worker.loader.sizing import estimate
from disagg_worker.loader.weight_loader import WeightLoader
from disagg_worker.models.drafting import DraftForwards
from disagg_worker.models.registry import describe
from disagg_worker.sampling.grammars import Grammars
from disagg_worker.scheduler.scheduler import Scheduler
from disagg_worker.utils.resources import memory_bytes_of
from tests.gpu.harness import SEEDED, SETTINGS, Drafting, generate, prompt, scheduler_config_for
from tests.support.meta_weights import MetaWeights

TARGET = 0.05
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": None,
    "num_nextn_predict_layers": 1,
}
TOY = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
TOY_MLA = {
    "moe_intermediate_size": 32,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
# Most tokens are allowed at each step, as inside a JSON string, and it never ends.
WORDS = LogitsParams(grammar=Grammar('start: /[a-z ]+/ "!" /[0-9]{4000}/'))


class RandomWeights(MetaWeights):
    def tensor(self, name, shape, dtype, **cut):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        values = torch.empty_like(super().tensor(name, shape, dtype, **cut), device=device)
        return values.fill_(1) if len(shape) == 1 else values.normal_(std=shape[1] ** -0.5)


def load(settings, values):
    from disagg_worker.executor.gpu_startup import load_on_gpu

    config = Config(Path("config.json"), values | {"max_position_embeddings": 2048})
    target = describe(config)
    drafter = describe_drafter(settings.speculation, target, None)
    model_config = ModelConfig(target, drafter, (Checkpoint(config, Quantization()),))
    sizing = estimate(settings, model_config, memory_bytes_of(settings.device), 0)

    def build(ops):
        weights, shard = RandomWeights(Quantization()), settings.shard
        loader = WeightLoader(weights, ops, sizing.dtype, shard, sizing.max_seq_len)
        model, build_drafter = model_config.build([loader])
        keep, drafts = DraftForwards()
        if build_drafter:
            keep, drafts = build_drafter(ops, settings.max_batch_tokens)
        return RankModel(
            ops=ops,
            shard=shard,
            peers=SingleRank(),
            target=lambda ctx, after_kv: model.forward(ctx, after_kv, keep),
            drafter=drafts,
            identity=None,
        )

    # The pool's size is set, so the peak has no bearing on it.
    runner = load_on_gpu(settings, sizing, build, lambda peak_bytes: sizing, lambda line: None)
    runner.settings = settings
    return runner


def grammars_over(vocab_size):
    """With a tokenizer of every byte, and then of the shortest strings of letters."""
    letters = (itertools.product(string.ascii_lowercase, repeat=count) for count in (2, 3, 4))
    words = map("".join, itertools.chain(*letters))
    symbols = itertools.chain(["</s>"], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(symbols, range(vocab_size), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        Path(folder, "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
        return Grammars(pack(Path(folder)))


async def engine_step(runner, config, batch, context, count, logits_params):
    """The mean time from one full decode step to the next, and the middle one's sequences."""
    run_step, starts = Executor(runner, runner.settings, ThreadPoolExecutor(1)).run_step, []

    def timed(seqs, on_layers):
        if len(seqs) == batch and all(len(seq.tokens) == 1 + config.draft_tokens for seq in seqs):
            starts.append((time.perf_counter(), seqs))
        return run_step(seqs, on_layers)

    prepare = grammars_over(config.vocab_size).prepare if logits_params else None
    engine = Engine(Scheduler(config), timed, lambda: None, prepare=prepare)
    running = asyncio.create_task(engine.run())
    wanted = {"sampling": SEEDED, "logits_params": logits_params}
    prompts = [prompt(context, seed) for seed in range(batch)]
    await asyncio.gather(*(generate(engine.submit, p, count, **wanted) for p in prompts))
    running.cancel()
    # The first ones were launched behind the last prompt's step.
    starts = starts[2:]
    return (starts[-1][0] - starts[0][0]) / (len(starts) - 1), starts[len(starts) // 2][1]


def device_step_s(runner, seqs):
    # A carried sequence would move on with each repeat, past its blocks. Without its grammar, a
    # step has no mask to wait for, so applying the mask counts as overhead too.
    seqs = [
        replace(seq, carried=False, context=replace(seq.context, logits_params=None))
        for seq in seqs
    ]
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
        max_batch_tokens=32 if toy else 8192,
        kv_max_tokens=max(batches) * 2048,
        graph_sizes=batches,
    )
    print("The interpreter: these figures mean nothing" if toy else torch.cuda.get_device_name())
    print(f"case        batch  step ms  GPU ms  host overhead (target: < {TARGET:.0%})")

    def report(name, runner, logits_params=None, overlap=True):
        speculation = runner.settings.speculation
        drafting = {"draft_tokens": speculation.most_drafts, "looks_ahead": speculation.looks_ahead}
        config = scheduler_config_for(runner, settings, overlap=overlap, **drafting)
        for batch in batches:
            tokens = count * (1 + config.draft_tokens)
            run = engine_step(runner, config, batch, context, tokens, logits_params)
            step_s, seqs = asyncio.run(run)
            device_s = device_step_s(runner, seqs)
            share = 1 - device_s / step_s
            verdict = ("met" if share < TARGET else "MISSED") if overlap and not toy else ""
            print(
                f"{name:10}  {batch:5}  {step_s * 1e3:7.2f}  {device_s * 1e3:6.2f}  "
                f"{share:13.1%}  {verdict}",
                flush=True,
            )

    runner = load(settings, LLAMA | TOY if toy else LLAMA)
    report("plain", runner)
    report("no overlap", runner, overlap=False)
    if find_spec("llguidance"):
        report("grammar", runner, WORDS)
    else:
        print("grammar: left out, since llguidance is not installed")
    runner.close()
    del runner
    mtp = replace(settings, speculation=Drafting("mtp", 3))
    report("3 drafts", load(mtp, DEEPSEEK | TOY | TOY_MLA if toy else DEEPSEEK))


if __name__ == "__main__":
    main()
