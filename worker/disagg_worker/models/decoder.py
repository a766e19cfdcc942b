"""The dense decoder that the families share: its weights, packed, and its forward pass."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.weights import Weights
from disagg_worker.kernels.interface import Batch, Kernels, Matrix, Norm, Rope
from disagg_worker.models.architecture import EMBEDDING, HEAD, Architecture


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Matrix
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    window: int | None


@dataclass(frozen=True, slots=True)
class Decoder:
    kernels: Kernels
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix
    rope: Rope
    attention_scale: float

    def forward(
        self, pool: Tensor, batch: Batch, after_kv: Callable[[int], None] = lambda layers: None
    ) -> Tensor:
        """Writes every row's KV to `pool`, and gives the logits of the batch's output rows.

        `after_kv` is told how many layers' writes have been asked of the kernels so far."""
        k = self.kernels
        x = k.embed(self.embedding, batch)
        for count, (layer, cache) in enumerate(zip(self.layers, pool.unbind(1), strict=True), 1):
            attended = self._attend(layer, x, cache, batch)
            after_kv(count)
            if layer is self.layers[-1]:
                # The other rows have written their last KV, and nothing else of theirs is needed.
                attended, x = k.select_outputs(attended, batch), k.select_outputs(x, batch)
            x = k.linear(attended, layer.output.weight, bias=layer.output.bias, add=x)
            x = self._add_mlp(layer, x)
        return k.linear(k.rms_norm(x, self.final_norm), self.head)

    def _attend(self, layer: Layer, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        k = self.kernels
        qkv = k.linear(k.rms_norm(x, layer.attention_norm), layer.qkv.weight, bias=layer.qkv.bias)
        queries = k.rope_and_cache(
            qkv, self.rope, cache, batch, query_norm=layer.query_norm, key_norm=layer.key_norm
        )
        return k.attention(queries, cache, batch, scale=self.attention_scale, window=layer.window)

    def _add_mlp(self, layer: Layer, x: Tensor) -> Tensor:
        k = self.kernels
        normed = k.rms_norm(x, layer.mlp_norm)
        inner = k.gated_linear(normed, layer.gate_up.weight, bias=layer.gate_up.bias)
        return k.linear(inner, layer.down.weight, bias=layer.down.bias, add=x)


@dataclass(frozen=True, slots=True)
class DecoderLoader:
    """Packs each weight as it is read. `weights` has been checked against `architecture`."""

    architecture: Architecture
    weights: Weights
    kernels: Kernels
    dtype: torch.dtype

    def load(self, max_seq_len: int) -> Decoder:
        # The largest tensors come first, while there is most room for their passing copies.
        embedding = self.kernels.pack(self.weights.read(EMBEDDING, self.dtype))
        head = self._head(embedding)
        cos, sin = self.architecture.rotation.tables(max_seq_len)
        return Decoder(
            kernels=self.kernels,
            embedding=embedding,
            layers=tuple(self._layer(i, max_seq_len) for i in range(self.architecture.layers)),
            final_norm=self._norm("model.norm"),
            head=head,
            rope=Rope(torch.from_numpy(cos), torch.from_numpy(sin)),
            attention_scale=self.architecture.head_dim**-0.5,
        )

    def _head(self, embedding: Matrix) -> Matrix:
        if not self.architecture.tied_head:
            return self.kernels.pack(self.weights.read(HEAD, self.dtype))
        if HEAD in self.weights and not self.weights.are_equal(HEAD, EMBEDDING):
            raise ConfigError(
                f"tensor {HEAD!r} differs from {EMBEDDING!r}, yet config.json ties them; "
                "set its tie_word_embeddings to false"
            )
        return embedding

    def _layer(self, index: int, max_seq_len: int) -> Layer:
        name, window = f"model.layers.{index}", self.architecture.window or max_seq_len
        # A window that holds the longest sequence hides nothing, so any back end can run it.
        slides = index in self.architecture.windowed_layers and window < max_seq_len
        attention, qk_norm = f"{name}.self_attn", self.architecture.qk_norm
        return Layer(
            attention_norm=self._norm(f"{name}.input_layernorm"),
            qkv=self._linear(*(f"{attention}.{part}_proj" for part in "qkv")),
            query_norm=self._norm(f"{attention}.q_norm") if qk_norm else None,
            key_norm=self._norm(f"{attention}.k_norm") if qk_norm else None,
            output=self._linear(f"{attention}.o_proj"),
            mlp_norm=self._norm(f"{name}.post_attention_layernorm"),
            gate_up=self._gated(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"),
            down=self._linear(f"{name}.mlp.down_proj"),
            window=window if slides else None,
        )

    def _linear(self, *names: str) -> Linear:
        """Several projections of one input become one matrix."""
        parts = [self._matrix(name) for name in names]
        weight = parts[0] if len(parts) == 1 else torch.cat(parts)
        return Linear(self.kernels.pack(weight), self._bias(*names))

    def _gated(self, gate: str, up: str) -> Linear:
        bias = self._bias(gate, up)
        weight = self.kernels.pack_gated(self._matrix(gate), self._matrix(up))
        return Linear(weight, None if bias is None else bias.view(2, -1))

    def _matrix(self, name: str) -> Tensor:
        return self.weights.read(f"{name}.weight", self.dtype)

    def _bias(self, *names: str) -> Tensor | None:
        if f"{names[0]}.bias" not in self.weights:
            return None
        return torch.cat([self.weights.read(f"{name}.bias", torch.float32) for name in names])

    def _norm(self, name: str) -> Norm:
        weight = self.weights.read(f"{name}.weight", torch.float32)
        return Norm(weight, self.architecture.norm_epsilon)
