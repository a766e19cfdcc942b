"""What a quantized mixture of experts takes in memory, once loaded and while it loads.

Each rank loads in a fresh process, after a tiny model of the same kind, so that torch and the
kernels' code are not counted. It exits with 1 if a limit is passed.
"""

import argparse
import functools
import json
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from disagg_api.sizes import ceil_div
from disagg_api.spec import Spec
from disagg_api.spec.speculation import Speculation
from disagg_worker.checkpoint.config import read_config
from disagg_worker.checkpoint.quantization import read_quantization
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.executor.startup import load
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.weight_counter import Inventory
from disagg_worker.models.model import build_model
from disagg_worker.models.registry import describe
from tests.support.families import tiny_config
from tests.support.integer_formats import INTEGERS
from tests.support.quantize import DEEPSEEK_SKIPS, declare
from tests.support.safetensors_files import Stored, write_tensors

RESIDENT_LIMIT, PEAK_LIMIT = 1.2, 1.5
_SKIPS = {"nvfp4": DEEPSEEK_SKIPS, "fp8-block": ()} | dict.fromkeys(
    ("awq", "gptq", "gptq-desc-act", "w8a8", "w8a16-groups", "w4a16-asymmetric"), ()
)
_TOPOLOGIES = {"one rank": Topology(), "tensor 2": Topology(tensor=2)}
# DeepSeek-V3 with 630 million parameters.
_SIZES = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 7,
    "n_routed_experts": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 256,
    "kv_lora_rank": 128,
}


class _AbsentPeers:
    """Lets one rank of several load alone. Its logits mean nothing."""

    @property
    def collectives(self) -> "_AbsentPeers":
        return self

    def gather(self, values: Sequence[int]) -> list[list[int]]:
        return [list(values)]

    def all_reduce(self, x: Any, out: Any) -> None:
        out.copy_(x)

    def all_gather(self, x: Any, out: Any) -> None:
        out.zero_()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=_SKIPS, help="only this one")
    kinds = [only] if (only := parser.parse_args().format) else _SKIPS
    print("format            layout    checkpoint  a rank's shard  resident         peak")
    passed = True
    for kind in kinds:
        with tempfile.TemporaryDirectory() as scratch:
            tiny = _write(Path(scratch, "tiny"), kind, vocab_size=256)
            model = _write(Path(scratch, "model"), kind, **_SIZES)
            for name, topology in _TOPOLOGIES.items():
                passed &= _report(f"{kind:18}{name:10}", tiny, model, topology)
    print(f"limits: resident {RESIDENT_LIMIT}x, peak {PEAK_LIMIT}x")
    sys.exit(not passed)


def _report(label: str, tiny: Path, model: Path, topology: Topology) -> bool:
    file_bytes = (model / "model.safetensors").stat().st_size
    # What every rank repeats counts against it.
    shard_bytes = file_bytes / topology.ranks
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        ranks = [pool.submit(_measure, tiny, model, shard).result() for shard in topology.shards]
    resident, peak = map(max, zip(*ranks, strict=True))
    figures = (f"{size / 1e6:4.0f} MB {size / shard_bytes:.2f}x" for size in (resident, peak))
    print(f"{label}{file_bytes / 1e6:7.0f} MB{shard_bytes / 1e6:13.0f} MB", *figures, sep="  ")
    model_config = ModelConfig.read(Speculation(), model)
    if topology.ranks > 1 and any(each.reordered for each in model_config.checkpoints[0].formats):
        shard_bytes = model_config.count_weights(topology.shards[0], "bfloat16").weight_bytes
        print(f"  its limits are over the {shard_bytes / 1e6:.0f} MB that are counted with padding")
    return resident <= RESIDENT_LIMIT * shard_bytes and peak <= PEAK_LIMIT * shard_bytes


def _measure(tiny: Path, model: Path, shard: Shard) -> tuple[int, int]:
    def loaded(folder: Path) -> object:
        # A step's buffers grow with maxBatchTokens, and not with the checkpoint.
        engine = {"kernels": "cpu", "threads": 1, "maxSeqLen": 1024, "maxBatchTokens": 64}
        spec = Spec.model_validate({"model": {"name": str(folder)}, "engine": engine})
        settings = replace(RuntimeSettings.from_spec(spec, "decode"), shard=shard)
        peers: Any = _AbsentPeers()
        with patch("disagg_worker.distributed.collectives.check_collectives"):
            return load(settings, lambda line: None, peers)

    runners = [loaded(tiny)]
    before = _status_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    runners.append(loaded(model))
    return _status_bytes("VmRSS") - before, _status_bytes("VmHWM") - before


def _status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


def _write(folder: Path, kind: str, **sizes: int) -> Path:
    """Random codes under small scales, since quantizing real numbers would take minutes."""
    folder.mkdir()
    fields = tiny_config("deepseek_v3", dtype="bfloat16", **sizes)
    (folder / "config.json").write_text(json.dumps(fields))
    declare(folder, kind, skip=_SKIPS[kind])
    config, inventory, rng = read_config(folder), Inventory(()), np.random.default_rng(0)
    build_model(describe(config), inventory)
    quantization = read_quantization(config)
    tensors = {name: _floats(1, *shape) for name, shape in inventory.tensors.items()}
    for module, (rows, columns) in inventory.matrices.items():
        stored = kind if quantization.format_of(module) else "plain"
        parts = _random_matrix(stored, rows, columns, rng)
        tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
    write_tensors(folder, tensors)
    return folder


def _random_matrix(
    kind: str, rows: int, columns: int, rng: np.random.Generator
) -> dict[str, Stored]:
    def noise(width: int) -> np.ndarray:
        return np.frombuffer(rng.bytes(rows * width), np.uint8).reshape(rows, width)

    if kind in INTEGERS:
        return _random_integers(kind, rows, columns, rng)
    if kind == "nvfp4":
        return {
            "weight": Stored("U8", noise(columns // 2)),
            "weight_scale": Stored("F8_E4M3", noise(columns // 16) & 0x3F),
            "weight_scale_2": _floats(0.01),
        }
    if kind == "fp8-block":
        scales = _floats(0.01, ceil_div(rows, 128), ceil_div(columns, 128))
        return {"weight": Stored("F8_E4M3", noise(columns) & 0xBF), "weight_scale_inv": scales}
    return {"weight": Stored("BF16", noise(2 * columns).view(np.uint16) & 0x80FF | 0x3C00)}


@functools.cache
def _random_integers(
    kind: str, rows: int, columns: int, rng: np.random.Generator
) -> dict[str, Stored]:
    """Matrices of one shape are equal, since packing is slow. So a gate has its up's order."""
    return INTEGERS[kind].tensors("", rng.normal(0, 0.02, (rows, columns)))


def _floats(value: float, *shape: int) -> Stored:
    return Stored("F32", np.full(shape, value, np.float32))


if __name__ == "__main__":
    main()
