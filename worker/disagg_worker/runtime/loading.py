"""From settings to a warmed-up runner. The cheap checks come first, so their errors are quick."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from disagg_api.errors import ConfigError
from disagg_api.model_files import fetch, format_bytes
from disagg_worker.checkpoint.tensor_index import StoredTensor, check_shapes, read_index
from disagg_worker.core.plan import Chunk, Sampling
from disagg_worker.models.architecture import EMBEDDING, HEAD, Architecture
from disagg_worker.runtime.memory import machine_memory_bytes
from disagg_worker.runtime.settings import RuntimeSettings
from disagg_worker.runtime.sizing import Sizing, estimate

if TYPE_CHECKING:
    from disagg_worker.runtime.runner import ModelRunner

logger = logging.getLogger(__name__)


def load(settings: RuntimeSettings, progress: Callable[[str], None]) -> "ModelRunner":
    progress("finding the model's files")
    # A model that cannot run is refused before its weights are downloaded.
    _fetch_and_size(settings, progress, weights=False)
    folder, sizing = _fetch_and_size(settings, progress, weights=True)
    index = _checked_index(folder, sizing.architecture)
    for note in sizing.notes:
        logger.warning("%s", note)

    progress("loading torch")
    # OpenMP reads this as torch is imported. By default its idle threads spin, on cores that
    # neighbouring workers need.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from disagg_worker.checkpoint.weights import Weights
    from disagg_worker.runtime.runner import ModelRunner

    runner = ModelRunner.build(settings, sizing, Weights(index, progress))
    progress("warming up")
    _warm_up(runner, settings)
    logger.info(
        "Loaded %s of %s weights on the %s kernels; the KV pool holds %d tokens in %s",
        format_bytes(sizing.weight_bytes),
        sizing.dtype,
        runner.kernels_name,
        sizing.pool_tokens,
        format_bytes(sizing.pool_bytes),
    )
    return runner


def _fetch_and_size(
    settings: RuntimeSettings, progress: Callable[[str], None], *, weights: bool
) -> tuple[Path, Sizing]:
    folder = fetch(settings.model, settings.revision, weights=weights, progress=progress)
    return folder, estimate(settings, folder, machine_memory_bytes())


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


def _warm_up(runner: "ModelRunner", settings: RuntimeSettings) -> None:
    """One step through every layer and the sampler. Nothing owns block 0 yet."""
    length = min(settings.block_tokens, settings.max_batch_tokens, runner.max_seq_len)
    tokens = [token % runner.vocab_size for token in range(length)]
    if runner.run([Chunk(tokens, 0, [0], Sampling(temperature=1, top_p=0.9))]) == [None]:
        raise ConfigError(
            f"model.name: {settings.model!r} gives logits that are not finite, so its weights "
            "are damaged; replace them"
        )
