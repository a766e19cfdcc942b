"""The roofline: what the machine can read and multiply in a second, and what a step must."""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from transformers import AutoConfig

from benchmarks.cpu.checkpoints import Precision
from benchmarks.cpu.engines import settings_for
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.sizing import ANY_MEMORY_BYTES, estimate
from disagg_worker.ops.cpu.build import compiler
from disagg_worker.utils.resources import usable_cores


class Rates(NamedTuple):
    """In a second, on all the cores."""

    memory_bytes: float
    float_products: float
    byte_products: float


class Probe:
    def __init__(self, folder: Path) -> None:
        self._program, source = folder / "limits", Path(__file__).with_suffix(".cpp")
        flags = ("-std=c++17", "-O2", "-march=native", "-pthread")
        subprocess.run([*compiler(), *flags, source, "-o", self._program], check=True)

    def measure(self) -> Rates:
        output = subprocess.check_output([self._program, str(usable_cores())])
        return Rates(*map(float, output.split()))


class Limits(NamedTuple):
    """Tokens a second."""

    memory: float
    arithmetic: float


@dataclass(frozen=True)
class Work:
    """What one model needs, counting only matrices and attention."""

    precision: Precision
    # Products for one token: of the layers' weights, the head's, and attention's for each key.
    # Like the head, the last MLP is needed only for a sequence's last token.
    layers: int
    last_mlp: int
    head: int
    attention: int
    # Bytes. An embedding that is not also the head is not read.
    dense_bytes: float
    expert_bytes: float
    block_bytes: int
    block_tokens: int
    # Of the experts, for one token. A batch may need no more.
    active_share: float

    @classmethod
    def of(cls, model: Path, precision: Precision) -> "Work":
        """For Llama and Mixtral."""
        config = AutoConfig.from_pretrained(model)
        settings = settings_for(model, usable_cores(), precision.quantization)
        blueprint = ModelConfig.read(settings.speculation, model).with_tensors()
        sizing = estimate(settings, blueprint, ANY_MEMORY_BYTES)
        hidden, depth = config.hidden_size, config.num_hidden_layers
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        experts = getattr(config, "num_local_experts", 1)
        active = getattr(config, "num_experts_per_tok", 1)
        projections = depth * 2 * hidden * hidden // heads * (heads + kv_heads)
        mlp, head = depth * 3 * hidden * config.intermediate_size, hidden * config.vocab_size
        table_bytes = head * precision.table_bytes
        tables = 1 if config.tie_word_embeddings else 2
        embedding_bytes = head * (1 if precision.quantization == "int8" else 2)
        layer_bytes = sizing.weight_bytes - table_bytes - (tables - 1) * embedding_bytes
        expert_bytes = layer_bytes * experts * mlp / (projections + experts * mlp)
        block = sum(sizing.layout.ranks[0].block_bytes), sizing.layout.block_tokens
        dense_bytes = layer_bytes - expert_bytes + table_bytes
        last_mlp = active * mlp // depth
        counts = (projections + active * mlp - last_mlp, last_mlp, head, 2 * depth * hidden)
        return cls(precision, *counts, dense_bytes, expert_bytes, *block, active / experts)

    def limits(self, rates: Rates, batch: int, new_tokens: int, context: float) -> Limits:
        """Of a step that gives each sequence that many tokens, after that context."""
        tokens = batch * new_tokens
        kv_bytes = batch * context / self.block_tokens * self.block_bytes
        read = self.dense_bytes + self.active_share * self.expert_bytes + kv_bytes
        rate = rates.byte_products if self.precision.multiplies_bytes else rates.float_products
        head_rate = rates.byte_products if self.precision.table_bytes == 1 else rates.float_products
        keys = context + (new_tokens + 1) / 2
        busy_s = tokens * (self.layers / rate + keys * self.attention / rates.float_products)
        busy_s += batch * (self.last_mlp / rate + self.head / head_rate)
        return Limits(tokens * rates.memory_bytes / read, tokens / busy_s)
