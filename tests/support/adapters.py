"""LoRA adapters in PEFT's format, written with numpy alone, for hosts that have no peft."""

import json

import numpy as np
from safetensors.numpy import save_file

from disagg_worker.checkpoint.config import read_config
from disagg_worker.loader.weight_counter import Inventory
from disagg_worker.models.model import build_model
from disagg_worker.models.registry import describe


def random_adapter(model, folder, rank, seed=0, gain=1.0):
    """Adapts every attention and MLP projection of a dense model."""
    inventory, rng, tensors = Inventory(stored=()), np.random.default_rng(seed), {}
    build_model(describe(read_config(model)), inventory)
    for module, (rows, columns) in inventory.matrices.items():
        if module.endswith("_proj"):
            for part, shape in (("A", (rank, columns)), ("B", (rows, rank))):
                values = rng.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)
                tensors[f"base_model.model.{module}.lora_{part}.weight"] = values
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": gain * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def load_adapters(runner, folders):
    """Fills a runner's slots, in order."""
    for slot, folder in enumerate(folders):
        runner.model.adapters.load(slot, folder, runner.write_weights)
    return runner
