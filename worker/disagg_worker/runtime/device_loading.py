"""Brings a model up on the triton kernels: checks them, loads it, sizes its pool, and captures."""

from collections.abc import Callable
from dataclasses import replace

import torch

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.weights import Weights
from disagg_worker.kernels.cores import usable_cores
from disagg_worker.kernels.self_check import Probe
from disagg_worker.kernels.triton import TritonKernels, self_check
from disagg_worker.models.decoder import DecoderLoader
from disagg_worker.runtime.device import open_device
from disagg_worker.runtime.device_runner import DeviceModel, DeviceRunner
from disagg_worker.runtime.failures import device_failures
from disagg_worker.runtime.runner import DTYPES
from disagg_worker.runtime.settings import RuntimeSettings
from disagg_worker.runtime.sizing import Sizing


def load_on_device(
    settings: RuntimeSettings,
    sizing: Sizing,
    weights: Weights,
    resize: Callable[[int], Sizing],
    progress: Callable[[str], None],
) -> DeviceRunner:
    """On a GPU, `sizing` is an upper bound, and `resize` gives the one for a measured peak."""
    torch.set_num_threads(settings.threads or usable_cores())
    try:
        with device_failures():
            model = _load_model(settings, sizing, weights, progress)
            if settings.device == "cuda":
                progress("measuring the memory that a step takes")
                sizing = resize(_peak_bytes(settings, sizing, model))
                model.device.settle()
            runner = DeviceRunner(settings, sizing, model)
            runner.capture_graphs(progress)
            if settings.device == "cuda":
                runner.run_largest_step()  # Beside the real pool, and whatever else is on the card.
            return runner
    except MemoryError as error:
        raise ConfigError(
            "engine.kvCache.memoryFraction: the device ran out of memory at start-up; lower it or "
            f"engine.maxBatchTokens, or end other programs that use the device ({error})"
        ) from error


def _load_model(
    settings: RuntimeSettings, sizing: Sizing, weights: Weights, progress: Callable[[str], None]
) -> DeviceModel:
    device = open_device(settings.device)
    kernels, shape, dtype = TritonKernels(device.where), sizing.architecture, DTYPES[sizing.dtype]
    progress("compiling the kernels, and checking them against the reference")
    probe = Probe(
        dtype,
        DTYPES[sizing.kv_dtype],
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        block_tokens=settings.block_tokens,
    )
    self_check.check(kernels, probe)
    decoder = DecoderLoader(shape, weights, kernels, dtype).load(sizing.max_seq_len)
    fingerprint = sizing.fingerprint(weights.digest())
    return DeviceModel(device, device.stream(), kernels, decoder, fingerprint)


def _peak_bytes(settings: RuntimeSettings, sizing: Sizing, model: DeviceModel) -> int:
    """A graph holds its pool's address, so these are captured over one block and thrown away."""
    trial = DeviceRunner(settings, replace(sizing, block_count=1), model)
    trial.capture_graphs(lambda line: None)
    trial.run_largest_step()
    return model.device.peak_bytes()
