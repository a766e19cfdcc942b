"""Draft heads in plain torch, over whole sequences and with no cache.

They share nothing with the worker. A weight is made when it is first asked for, so this file also
spells out each published tensor's name and shape.
"""

import torch
from torch.nn import functional

from tests.model.harness import transformers_model


class Target:
    """The model as transformers runs it."""

    def __init__(self, folder):
        self._model = transformers_model(folder).requires_grad_(False)
        self.embedding = self._model.get_input_embeddings().weight
        self.head = self._model.get_output_embeddings().weight
        self._leaving = []
        for name, module in self._model.named_modules():
            if type(module).__name__.endswith("DecoderLayer") and "vision" not in name:
                module.register_forward_hook(lambda _, __, out: self._leaving.append(out))

    def run(self, tokens, taps=()):
        """Its logits, and the streams that leave those layers or else its final normed state."""
        self._leaving.clear()
        result = self._model(tokens, output_hidden_states=True, use_cache=False)
        streams = [self._leaving[layer] for layer in taps] or [result.hidden_states[-1]]
        return result.logits, torch.cat(streams, -1)


class _Head:
    def __init__(self, target, config):
        self.target, self.config, self.weights = target, config, {}
        self._random = torch.Generator().manual_seed(0)

    def drafts_logits(self, tokens, drafts):
        """For each of `drafts` in turn, after `tokens` and the drafts before it."""
        features = self.features(self.target.run(torch.tensor([tokens[:-1]]), self.taps)[1])
        following, rows = list(tokens[1:]), []
        for depth, draft in enumerate(drafts):
            own, logits = self.step(depth, torch.tensor([following]), features)
            rows.append(logits[0, -1])
            features = torch.cat([features, own[:, -1:]], 1)
            following.append(draft)
        return torch.stack(rows)

    def weight(self, name, *shape, mean=0.0):
        if name not in self.weights:
            deviation = shape[1] ** -0.5 if len(shape) == 2 else 0.15
            self.weights[name] = mean + deviation * torch.randn(shape, generator=self._random)
        return self.weights[name]

    def linear(self, name, x, rows, bias=False):
        weight = self.weight(f"{name}.weight", rows, x.shape[-1])
        return functional.linear(x, weight, self.weight(f"{name}.bias", rows) if bias else None)

    def norm(self, name, x, epsilon=None):
        weight = self.weight(f"{name}.weight", x.shape[-1], mean=1.0)
        mean_square = x.square().mean(-1, keepdim=True)
        return weight * x * (mean_square + (epsilon or self.config["rms_norm_eps"])).rsqrt()

    def layer(self, name, x):
        x = x + self.attention(f"{name}.self_attn", self.norm(f"{name}.input_layernorm", x))
        return x + self.feed(name, x)

    def feed(self, name, x):
        normed = self.norm(f"{name}.post_attention_layernorm", x)
        if "n_routed_experts" in self.config:
            return self.moe(f"{name}.mlp", normed)
        return self.mlp(f"{name}.mlp", normed, self.config["intermediate_size"])

    def mlp(self, name, x, width):
        gate, up = (self.linear(f"{name}.{part}_proj", x, width) for part in ("gate", "up"))
        return self.linear(f"{name}.down_proj", functional.silu(gate) * up, x.shape[-1])

    def moe(self, name, x):
        c, width = self.config, self.config["moe_intermediate_size"]
        count = c["n_routed_experts"]
        scores = self.linear(f"{name}.gate", x, count).sigmoid()
        biased = scores + self.weight(f"{name}.gate.e_score_correction_bias", count)
        groups = biased.unflatten(-1, (c["n_group"], -1))
        worth = groups.topk(2).values.sum(-1)
        dropped = worth < worth.topk(c["topk_group"]).values[..., -1:]
        eligible = groups.masked_fill(dropped[..., None], -torch.inf).flatten(-2)
        shares = scores * (eligible >= eligible.topk(c["num_experts_per_tok"]).values[..., -1:])
        shares = c["routed_scaling_factor"] * shares / shares.sum(-1, keepdim=True)
        routed = (
            shares[..., [i]] * self.mlp(f"{name}.experts.{i}", x, width) for i in range(count)
        )
        return sum(routed) + self.mlp(f"{name}.shared_experts", x, width)

    def attention(self, name, x):
        project = self._latent if "kv_lora_rank" in self.config else self._grouped
        queries, keys, values = project(name, x)
        scores = queries @ keys.mT * queries.shape[-1] ** -0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        if "index_topk" in self.config:
            future = future | self._unpicked(name, x, future)[:, None]
        attended = scores.masked_fill(future, -torch.inf).softmax(-1) @ values
        size, bias = self.config["hidden_size"], self.config.get("attention_bias")
        bias = bias and self.config.get("model_type") != "glm4_moe"
        return self.linear(f"{name}.o_proj", attended.transpose(1, 2).flatten(2), size, bias)

    def _unpicked(self, name, x, future):
        """GLM-5's indexer, whose RoPE is interleaved."""
        c, own = self.config, f"{name}.indexer"
        heads, size, turning = c["index_n_heads"], c["index_head_dim"], c["qk_rope_head_dim"]
        low = self.linear(f"{name}.q_a_proj", x, c["q_lora_rank"])
        low = self.norm(f"{name}.q_a_layernorm", low, 1e-6)
        queries = _by_head(self.linear(f"{own}.wq_b", low, heads * size), heads)
        norm = self.weight(f"{own}.k_norm.weight", size, mean=1.0)
        bias = self.weight(f"{own}.k_norm.bias", size)
        keys = functional.layer_norm(self.linear(f"{own}.wk", x, size), [size], norm, bias, 1e-6)
        queries, keys = (
            torch.cat([self._turn(r[..., :turning:2], r[..., 1:turning:2]), r[..., turning:]], -1)
            for r in (queries, keys[:, None])
        )
        shares = self.linear(f"{own}.weights_proj", x, heads).mT[..., None]
        scores = (shares * (queries @ keys.mT).relu()).sum(1).masked_fill(future, -torch.inf)
        ranks = scores.argsort(dim=-1, descending=True, stable=True).argsort(-1)
        return ranks >= c["index_topk"]

    def _grouped(self, name, x):
        c, size = self.config, self.config["head_dim"]
        heads, kv_heads = c["num_attention_heads"], c["num_key_value_heads"]
        queries, keys, values = (
            _by_head(self.linear(f"{name}.{p}_proj", x, n * size, c.get("attention_bias")), n)
            for p, n in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        if c.get("model_type") == "glm4_moe" and c["use_qk_norm"]:
            queries, keys = self.norm(f"{name}.q_norm", queries), self.norm(f"{name}.k_norm", keys)
        turning = int(size * c.get("partial_rotary_factor", 1))
        queries, keys = (
            torch.cat([self._turn(*each[..., :turning].chunk(2, -1)), each[..., turning:]], -1)
            for each in (queries, keys)
        )
        return queries, *(each.repeat_interleave(heads // kv_heads, 1) for each in (keys, values))

    def _latent(self, name, x):
        c, heads = self.config, self.config["num_attention_heads"]
        plain, turning, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
        low = self.linear(f"{name}.q_a_proj", x, c["q_lora_rank"])
        low = self.norm(f"{name}.q_a_layernorm", low, 1e-6)
        queries = _by_head(self.linear(f"{name}.q_b_proj", low, heads * (plain + turning)), heads)
        both = self.linear(f"{name}.kv_a_proj_with_mqa", x, c["kv_lora_rank"] + turning)
        latent = self.norm(f"{name}.kv_a_layernorm", both[..., :-turning], 1e-6)
        expanded = _by_head(
            self.linear(f"{name}.kv_b_proj", latent, heads * (plain + value)), heads
        )
        shared = both[:, None, :, -turning:].expand(-1, heads, -1, -1)
        turned = [self._turn(r[..., 0::2], r[..., 1::2]) for r in (queries[..., plain:], shared)]
        return (
            torch.cat([queries[..., :plain], turned[0]], -1),
            torch.cat([expanded[..., :plain], turned[1]], -1),
            expanded[..., plain:],
        )

    def _turn(self, first, second):
        positions, pairs = first.shape[-2:]
        speeds = self.config["rope_theta"] ** -(torch.arange(pairs) / pairs)
        angles = torch.arange(positions)[:, None] * speeds
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _by_head(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


class MtpHead(_Head):
    taps = ()
    ids = slice(None)

    def features(self, tapped):
        return tapped

    def step(self, depth, tokens, features):
        c = self.config
        index = c["num_hidden_layers"] + min(depth, c["num_nextn_predict_layers"] - 1)
        name = f"model.layers.{index}"
        embedding = self.norm(f"{name}.enorm", self.target.embedding[tokens])
        both = torch.cat([embedding, self.norm(f"{name}.hnorm", features)], -1)
        x = self.layer(name, self.linear(f"{name}.eh_proj", both, c["hidden_size"]))
        normed = self.norm(f"{name}.shared_head.norm", x)
        return normed, normed @ self.target.head.T


class Eagle3Head(_Head):
    """`ids` are the target's ids of its tokens. `own` names the modules that it does not take from
    the target, and `options` are as the speculators library spells them."""

    def __init__(self, target, config, *, taps, name, ids=slice(None), own=(), options=()):
        super().__init__(target, config)
        self.taps, self.name, self.ids, self.own, self.options = taps, name, ids, own, options

    def features(self, tapped):
        if not self.taps:
            return tapped
        if "norm_before_fc" in self.options:
            tapped = self.norm("input_norm", tapped)
        if "fc_norm" in self.options:
            parts = enumerate(tapped.chunk(len(self.taps), -1))
            tapped = torch.cat([self.norm(f"fc_norm.{i}", part) for i, part in parts], -1)
        return self.linear("fc", tapped, self.config["hidden_size"])

    def step(self, depth, tokens, features):
        c, name, table = self.config, self.name, self.target.embedding
        if "embed_tokens" in self.own:
            table = self.weight("embed_tokens.weight", c["vocab_size"], c["hidden_size"])
        normed = self.norm(f"{name}.hidden_norm", features)
        both = torch.cat([self.norm(f"{name}.input_layernorm", table[tokens]), normed], -1)
        residual = normed if "norm_before_residual" in self.options else features
        x = residual + self.attention(f"{name}.self_attn", both)
        x = x + self.feed(name, x)
        for index in range(1, c["num_hidden_layers"]):
            x = self.layer(f"layers.{index}", x)
        normed, head = self.norm("norm", x), self.target.head[self.ids]
        if "lm_head" in self.own:
            head = self.weight("lm_head.weight", len(head), c["hidden_size"])
        return normed if "norm_output" in self.options else x, normed @ head.T
