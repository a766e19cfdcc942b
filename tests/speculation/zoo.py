"""Tiny targets with drafters that are really accepted: heads are trained here, on their target."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file

from tests.speculation.reference import Eagle3Head, MtpHead, Target
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.quantize import DEEPSEEK_SKIPS, KIMI_SKIPS, plain_twin, quantize
from tests.support.safetensors_files import Stored, read_tensors, write_tensors

TRAINING_STEPS = 70
LEARNING_RATE = 0.01
TAPS = "eagle_aux_hidden_state_layer_ids"
# A random model's next token hangs on all of its context, and no small head could learn that.
# With this the last token decides most, and the context still turns many a choice.
EMBEDDING_GAIN = 90
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
LATENT = {
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "num_key_value_heads": 4,
}
EXPERTS = {"moe_intermediate_size": 64, "n_routed_experts": 4, "num_experts_per_tok": 2}
DEEPSEEK = SIZES | LATENT | EXPERTS | {"n_group": 2, "topk_group": 1, "rope_scaling": None}
HEAD = {
    "model_type": "llama",
    "vocab_size": SMALL_VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 2000.0,
    # As in published heads, this is no limit.
    "max_position_embeddings": 16,
}
# Two tokens in three.
COMMON_IDS = torch.tensor([token for token in range(SMALL_VOCABULARY) if token % 3])


class Pair(NamedTuple):
    target: Path
    speculation: dict


class Zoo:
    """Makes each pair once, for all the test processes that share `folder`."""

    def __init__(self, folder):
        self._folder = folder

    def __getitem__(self, name):
        place, (method, make) = self._folder / name, _MAKERS[name]
        if not place.exists():
            unfinished = Path(tempfile.mkdtemp(dir=self._folder))
            make(unfinished)
            try:
                unfinished.rename(place)
            except OSError:
                assert place.exists(), "only another process's copy may be in the way"
        model = {"model": str(place / "drafter")} if method in ("eagle3", "draft") else {}
        # These answers are short, and repeat little.
        eager = {"ngram": {"minMatch": 1, "maxMatch": 2}} if method == "ngram" else {}
        return Pair(place / "target", {"method": method, **model, **eager})


def predictable_model(folder, family, **config):
    tiny_model(folder, family, small_vocabulary=True, **SIZES | config)
    tensors = read_tensors(folder)
    (table,) = (stored.data for name, stored in tensors.items() if "embed_tokens" in name)
    table *= EMBEDDING_GAIN
    write_tensors(folder, tensors)
    return folder


def mtp_head(folder, plain):
    """`plain` has the weights of the model in `folder`, unquantized."""
    return created(MtpHead(Target(plain), json.loads((folder / "config.json").read_text())))


def created(head):
    head.drafts_logits([1, 2, 3], [0] * 4)
    return head


def add_mtp(folder, head):
    """With copies of the embedding and the model's head, as DeepSeek stores them."""
    weights = dict(head.weights)
    for name in [name.removesuffix(".enorm.weight") for name in weights if ".enorm." in name]:
        weights[f"{name}.embed_tokens.weight"] = head.target.embedding
        weights[f"{name}.shared_head.head.weight"] = head.target.head
    stored = {name: Stored("F32", weight.detach().numpy()) for name, weight in weights.items()}
    tensors = read_tensors(folder) | stored
    (folder / "model.safetensors").unlink()  # The reference may have it mapped.
    write_tensors(folder, tensors)


def save_eagle3(folder, head, config):
    folder.mkdir()
    tensors = {name: weight.detach() for name, weight in head.weights.items()}
    if isinstance(head.ids, torch.Tensor):
        config = config | {"draft_vocab_size": len(head.ids)}
        tensors["d2t"] = head.ids - torch.arange(len(head.ids))
        tensors["t2d"] = torch.isin(torch.arange(SMALL_VOCABULARY), head.ids)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def train(head):
    """Towards the target's distribution on random tokens, from the target's features and then from
    the head's own."""
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(SMALL_VOCABULARY, (256, 12), generator=random)
    logits, tapped = head.target.run(tokens, head.taps)
    wanted = (2 * logits[..., head.ids]).softmax(-1)
    weights = [weight.requires_grad_() for weight in head.weights.values()]
    optimizer = torch.optim.Adam(weights, LEARNING_RATE, betas=(0.8, 0.95))
    for step in range(TRAINING_STEPS):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / TRAINING_STEPS)
        rows = torch.randint(len(tokens), (20,), generator=random)
        features, loss = head.features(tapped[rows]), 0
        for ahead in (1, 2):
            features, guessed = head.step(ahead - 1, tokens[rows, ahead:], features[:, :-1])
            loss -= (wanted[rows, ahead:] * (2 * guessed).log_softmax(-1)).sum(-1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return head


def _head_start(head):
    """Weights that bring the newest token's embedding through, which saves most of the training.

    An EAGLE3 head sees that token only by attention, so each query starts as its own row's key."""
    w = {name.split(".")[-2]: weight for name, weight in head.weights.items()}
    through = torch.eye(64, 128)
    if "eh_proj" in w:
        w["eh_proj"] += 12 * through
        return head
    w["fc"] *= 0.02
    if "q_proj" in w:
        keys = w["k_proj"].unflatten(0, (2, 32))
        w["q_proj"][:] = 2 * keys.repeat_interleave(2, 0).flatten(0, 1)
        w["v_proj"][:] = through
        w["o_proj"][:] = 3 * torch.eye(64).unflatten(1, (2, 32)).repeat_interleave(2, 1).flatten(1)
    else:
        w["q_a_proj"][:] = w["kv_a_proj_with_mqa"][:64] = through
        queries, expansion = (w[name].unflatten(0, (4, -1)) for name in ("q_b_proj", "kv_b_proj"))
        queries[:, :16] = 4 * expansion[:, :16]
        expansion[:, 16:] = torch.eye(64).unflatten(0, (4, 16))
        w["o_proj"][:] = 6 * torch.eye(64)
    if "lm_head" in w:
        w["lm_head"][:] = head.target.head[head.ids]
    return head


def _quantized(place, family, kind, skip, **config):
    plain = predictable_model(place / "plain", family, **config)
    target = quantize(plain, place / "target", kind, skip=skip)
    return target, plain_twin(target, place / "twin")


def _deepseek(place):
    config = DEEPSEEK | {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}
    target, twin = _quantized(place, "deepseek_v3", "nvfp4", DEEPSEEK_SKIPS, **config)
    add_mtp(target, train(_head_start(mtp_head(target, twin))))


def _trained_eagle3(place, plain, architecture, sizes, **more):
    head = Eagle3Head(Target(plain), sizes, taps=(0, 1, 2), **more)
    config = sizes | {"architectures": [architecture], "eagle_config": {TAPS: [0, 1, 2]}}
    save_eagle3(place / "drafter", train(_head_start(created(head))), config)


def _kimi(place):
    _, twin = _quantized(place, "kimi_k25", "nvfp4-both-configs", KIMI_SKIPS, **LATENT | EXPERTS)
    sizes = HEAD | LATENT | {"model_type": "kimi_k2", "max_position_embeddings": None}
    _trained_eagle3(place, twin, "Eagle3DeepseekV2ForCausalLM", sizes, name="layers.0")


def _llama4(place):
    """Its rope layers keep only their chunk of 48 tokens, and the head keeps everything."""
    target = predictable_model(place / "target", "llama4_scout", intermediate_size_mlp=64)
    reduced = {"name": "midlayer", "ids": COMMON_IDS, "own": ["lm_head"]}
    _trained_eagle3(place, target, "LlamaForCausalLMEagle3", HEAD, **reduced)


def _small_model(place):
    """The target's first layers, with a window that the target lacks and a padded vocabulary."""
    tensors = read_tensors(predictable_model(place / "target", "llama"))
    sizes = {"num_hidden_layers": 3, "vocab_size": SMALL_VOCABULARY + 5}
    drafter = predictable_model(place / "drafter", "mistral", **sizes)
    own = read_tensors(drafter)
    for name, stored in own.items():
        shared = tensors[name].data
        np.copyto(stored.data[: len(shared)], shared)
    write_tensors(drafter, own)


_MAKERS = {
    "deepseek-mtp": ("mtp", _deepseek),
    "kimi-eagle3": ("eagle3", _kimi),
    "llama4-eagle3": ("eagle3", _llama4),
    "small-model": ("draft", _small_model),
    "ngram": ("ngram", lambda place: predictable_model(place / "target", "llama")),
}
PAIRS = tuple(_MAKERS)
