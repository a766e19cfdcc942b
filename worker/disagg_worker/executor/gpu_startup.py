"""Brings a model up on the triton kernels: loads it, checks them, sizes its pool, and captures."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import torch

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.weights import DTYPES
from disagg_worker.config import RuntimeSettings
from disagg_worker.executor.device import open_device
from disagg_worker.executor.failures import device_failures
from disagg_worker.executor.gpu_runner import GPUModel, GPUModelRunner
from disagg_worker.loader.load_model import RankModel
from disagg_worker.loader.sizing import Sizing
from disagg_worker.ops.interface import Kernels
from disagg_worker.ops.triton import TritonKernels, self_check
from disagg_worker.utils.resources import usable_cores


def load_on_device(
    settings: RuntimeSettings,
    sizing: Sizing,
    build: Callable[[Kernels], RankModel],
    resize: Callable[[int], Sizing],
    progress: Callable[[str], None],
) -> GPUModelRunner:
    """On a GPU, `sizing` is an upper bound, and `resize` gives the one for a measured peak.

    Every rank takes the same steps, since passes of padding call the collectives too."""
    torch.set_num_threads(settings.threads or usable_cores())
    try:
        with device_failures():
            device = open_device(settings.device)
            kernels = TritonKernels(device.where, DTYPES[sizing.dtype])
            model = GPUModel(device, device.stream(), kernels, build(kernels))
            progress("compiling the kernels, and checking them against the reference")
            check_kernels(settings, sizing, model)
            if settings.device == "cuda":
                progress("measuring the memory that a step takes")
                sizing = resize(_peak_bytes(settings, sizing, model))
                device.settle()
            runner = GPUModelRunner(settings, sizing, model)
            runner.capture_graphs(progress)
            if settings.device == "cuda":
                # Beside the real pool, and whatever else is on the card.
                runner.run_padding(largest=True)
            return runner
    except MemoryError as error:
        raise ConfigError(
            "engine.kvCache.memoryFraction: the device ran out of memory at start-up; lower it or "
            f"engine.maxBatchTokens, or end other programs that use the device ({error})"
        ) from error


def check_kernels(settings: RuntimeSettings, sizing: Sizing, model: GPUModel) -> None:
    """A pass shows which variants of them the model uses."""
    with closing(_trial_runner(settings, sizing, model)) as trial:
        trial.run_padding(largest=False)
    self_check.check(model.kernels, model.kernels.used)


def _peak_bytes(settings: RuntimeSettings, sizing: Sizing, model: GPUModel) -> int:
    """A graph holds its pool's address, so these are thrown away with it."""
    with closing(_trial_runner(settings, sizing, model)) as trial:
        trial.capture_graphs(lambda line: None)
        trial.run_padding(largest=True)
    return model.device.peak_bytes()


def _trial_runner(settings: RuntimeSettings, sizing: Sizing, model: GPUModel) -> GPUModelRunner:
    one_block = replace(sizing, block_counts=(1,) * len(sizing.block_counts))
    return GPUModelRunner(settings, one_block, model)
