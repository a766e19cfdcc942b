"""A real `disagg serve` on the GPU: a router, and two worker processes with UCX between them."""

import json
import os
import re
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.gpu.harness import DEVICE, continuation, prompt, reference_for
from tests.gpu.scenarios import small_model
from tests.support.deployment import deploy
from tests.support.models import tiny_model

SETTINGS = {"engine.device": "cuda", "engine.kvCache.maxTokens": 4096, "engine.maxBatchSize": 4}
ONE_CARD = Path(__file__).parents[1] / "one_card"
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 16384,
}
LAYOUTS = {
    "tensor": {"decode.parallel.tensor": 2},
    "pipeline": {"decode.parallel.pipeline": 2},
    "attention data": {"decode.parallel": {"tensor": 2, "expert": 2, "attentionData": True}},
}


def streamed(deployment, model, tokens, count):
    body = {"model": str(model), "prompt": tokens, "max_tokens": count, "temperature": 0}
    body |= {"stream": True, "return_token_ids": True, "ignore_eos": True}
    with deployment.open_completion(body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield from json.loads(line.removeprefix(b"data: "))["choices"][0]["token_ids"]


# A bare GPU host lacks these. Without a GPU, test_serve.py shows the same.
if DEVICE == "cuda" and all(map(find_spec, ("pydantic", "ucxx"))):

    def test_tokens_are_the_reference_s_through_a_hand_off_and_a_kill(model, reference):
        tokens = prompt(40)
        with deploy(model, settings=SETTINGS) as deployment:
            (decode,) = deployment.workers("decode")
            expected = list(streamed(deployment, model, tokens, 2000))
            assert expected[:40] == continuation(reference, tokens, 40)
            assert deployment.workers("decode")[0]["handoffs"] == 1
            assert re.search(r"UCX moves KV to .*GPU memory", deployment.log)
            stream = streamed(deployment, model, tokens, 2000)
            first = next(stream)
            os.kill(decode["pid"], signal.SIGKILL)
            assert [first, *stream] == expected
            assert re.search(r"lost decode worker \S+ with 1 requests", deployment.log)
            print(deployment.log)

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_two_ranks_joined_by_nccl_give_the_tokens_of_one(tmp_path, layout):
        folder, tokens = small_model(tmp_path, "deepseek_v3"), prompt(40)
        env = {"PYTHONPATH": f"{ONE_CARD}:{os.environ['PYTHONPATH']}"}
        with deploy(folder, settings=SETTINGS | LAYOUTS[layout], env=env) as deployment:
            answer = list(streamed(deployment, folder, tokens, 20))
            assert deployment.workers("decode")[0]["handoffs"] == 1
        assert answer == continuation(reference_for(folder), tokens, 20)

    def test_a_billion_parameters_in_bfloat16_pick_what_transformers_would(tmp_path):
        transformers = pytest.importorskip("transformers")
        config = transformers.AutoConfig.from_pretrained(
            tiny_model(tmp_path, small_vocabulary=True), **LLAMA_1B
        )
        torch.manual_seed(0)
        with torch.device("cuda"):
            theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        theirs.save_pretrained(tmp_path)
        settings, tokens = SETTINGS | {"engine.kvCache.maxTokens": 32768}, prompt(8000)
        with deploy(tmp_path, settings=settings) as deployment:
            answer = list(streamed(deployment, tmp_path, tokens, 200))
            list(streamed(deployment, tmp_path, prompt(8000, seed=1), 200))
            print(deployment.log)
        with torch.no_grad():
            whole = torch.tensor([tokens + answer[:-1]], device="cuda")
            logits = theirs.float()(whole, logits_to_keep=len(answer)).logits[0]
        shortfall = (logits.amax(1) - logits[range(len(answer)), answer]) / logits.std(1)
        print(f"{len(set(answer))} distinct tokens; {(shortfall == 0).sum()} are the best")
        # A token drawn at random falls short by nearly 3.
        assert shortfall.max() < 0.3
