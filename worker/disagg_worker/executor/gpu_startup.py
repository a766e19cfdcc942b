"""Starts a model on a GPU: loads it, chooses its kernels, sizes its pool, and captures graphs."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.weights import DTYPES
from disagg_worker.config import RuntimeSettings
from disagg_worker.executor.device import open_device
from disagg_worker.executor.gpu_runner import GPUModelRunner
from disagg_worker.loader.load_model import RankModel
from disagg_worker.loader.sizing import Sizing
from disagg_worker.ops.table import Ops
from disagg_worker.ops.triton.copies import check_copies
from disagg_worker.ops.triton.kernels import TritonKernels
from disagg_worker.ops.triton.multiply import warm_up_rows
from disagg_worker.ops.vendor.libraries import libraries_for
from disagg_worker.utils.device_failures import device_failures
from disagg_worker.utils.resources import usable_cores


def load_on_gpu(
    settings: RuntimeSettings,
    sizing: Sizing,
    load_model: Callable[[Ops], RankModel],
    resize: Callable[[int], Sizing],
    progress: Callable[[str], None],
) -> GPUModelRunner:
    """`sizing` is an upper bound, and `resize` gives the one for a measured peak of memory.

    Every rank takes the same steps, since steps of padding call the collectives too."""
    torch.set_num_threads(settings.threads or usable_cores())
    try:
        with device_failures():
            device = open_device(settings.device)
            check_copies(device.where)
            kernels = TritonKernels(device.where, DTYPES[sizing.dtype])
            model = load_model(Ops(kernels, *libraries_for(kernels, settings.disabled_libraries)))
            runner_for = partial(
                GPUModelRunner, settings, model=model, device=device, stream=device.stream()
            )
            # A graph holds its pool's address, so a trial's graphs end with it.
            one_block = replace(sizing, block_counts=(1,) * len(sizing.block_counts))
            progress("compiling the kernels, and checking them against torch")
            with closing(runner_for(one_block)) as trial:
                trial.dummy_run(largest=False)
            del trial
            if settings.device == "cuda":
                progress("measuring the memory that a step takes")
                with closing(runner_for(one_block)) as trial:
                    trial.capture_graphs(lambda line: None)
                    trial.dummy_run(largest=True)
                    trial.run_row_counts(warm_up_rows(trial.graphs.largest.tokens))
                    trial.run_long_prompts(progress)
                    # While the graphs exist, since the driver holds memory for them too.
                    sizing = resize(device.peak_bytes())
                del trial
                device.settle()
            runner = runner_for(sizing)
            runner.capture_graphs(progress)
            if settings.device == "cuda":
                # Beside the real pool, and whatever else is there.
                runner.dummy_run(largest=True)
            return runner
    except MemoryError as error:
        raise ConfigError(
            "engine.kvCache.memoryFraction: the device ran out of memory at start-up; lower it or "
            f"engine.maxBatchTokens, or end other programs that use the device ({error})"
        ) from error
