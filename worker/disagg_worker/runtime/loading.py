"""From settings to a warmed-up runner. The cheap checks come first, so their errors are quick."""

import importlib.util
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from disagg_api.errors import ConfigError
from disagg_api.model_files import fetch, format_bytes
from disagg_worker.checkpoint.tensor_index import StoredTensor, check_shapes, read_index
from disagg_worker.core.plan import Chunk, Sampling
from disagg_worker.models.architecture import EMBEDDING, HEAD, Architecture
from disagg_worker.runtime.memory import memory_bytes_of
from disagg_worker.runtime.settings import RuntimeSettings
from disagg_worker.runtime.sizing import Sizing, estimate

if TYPE_CHECKING:
    from disagg_worker.runtime.device_runner import DeviceRunner
    from disagg_worker.runtime.runner import ModelRunner

logger = logging.getLogger(__name__)

LoadedRunner: TypeAlias = "ModelRunner | DeviceRunner"


def load(settings: RuntimeSettings, progress: Callable[[str], None]) -> LoadedRunner:
    memory_bytes = memory_bytes_of(settings.device)
    if settings.kernels == "triton":
        _prepare_triton(interpreted=settings.interpreted)
    progress("finding the model's files")
    find = partial(fetch, settings.model, settings.revision, progress=progress)
    # A GPU's peak is not known yet. Until it is measured, sizes are the most that they could be.
    peak_bytes = 0 if settings.device == "cuda" else None
    # A model that cannot run is refused before its weights are downloaded.
    estimate(settings, find(weights=False), memory_bytes, peak_bytes)
    folder = find(weights=True)
    resize = partial(estimate, settings, folder, memory_bytes)
    sizing = resize(peak_bytes)
    index = _checked_index(folder, sizing.architecture)

    progress("loading torch")
    # OpenMP reads this as torch is imported. By default its idle threads spin, on cores that
    # neighbouring workers need.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from disagg_worker.checkpoint.weights import Weights

    runner: LoadedRunner
    if settings.kernels == "triton":
        from disagg_worker.runtime.device_loading import load_on_device

        runner = load_on_device(settings, sizing, Weights(index, progress), resize, progress)
        sizing = runner.sizing
    else:
        from disagg_worker.runtime.runner import ModelRunner

        runner = ModelRunner.build(settings, sizing, Weights(index, progress))
    progress("warming up")
    _warm_up(runner, settings)
    _log_sizes(sizing, runner.kernels_name)
    return runner


def _prepare_triton(*, interpreted: bool) -> None:
    """Triton reads its variable as it is imported, so one process cannot use it both ways."""
    if importlib.util.find_spec("triton") is None:
        raise ConfigError(
            "engine.kernels: the triton kernels need Triton, which is not installed; install a "
            "CUDA build of torch, which brings it, or run the cpu kernels on engine.device cpu"
        )
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = str(int(interpreted))


def _log_sizes(sizing: Sizing, kernels_name: str) -> None:
    for note in sizing.notes:
        logger.warning("%s", note)
    logger.info(
        "Loaded %s of %s weights on the %s kernels; the KV pool holds %d tokens in %s",
        format_bytes(sizing.weight_bytes),
        sizing.dtype,
        kernels_name,
        sizing.pool_tokens,
        format_bytes(sizing.pool_bytes),
    )


def _checked_index(folder: Path, architecture: Architecture) -> dict[str, StoredTensor]:
    # Older checkpoints also store the rotary frequencies, which follow from the config.
    index = {
        name: tensor
        for name, tensor in read_index(folder).items()
        if not name.endswith(".rotary_emb.inv_freq")
    }
    expected = architecture.tensor_shapes()
    # Some store a tied head a second time.
    if HEAD in index:
        expected[HEAD] = expected[EMBEDDING]
    check_shapes(folder, index, expected)
    return index


def _warm_up(runner: LoadedRunner, settings: RuntimeSettings) -> None:
    """One step through every layer and the sampler. Nothing owns block 0 yet."""
    length = min(settings.block_tokens, settings.max_batch_tokens, runner.max_seq_len)
    tokens = [token % runner.vocab_size for token in range(length)]
    if runner.run([Chunk(tokens, 0, [0], Sampling(temperature=1, top_p=0.9))]) == [None]:
        raise ConfigError(
            f"model.name: {settings.model!r} gives logits that are not finite, so its weights "
            "are damaged; replace them"
        )
