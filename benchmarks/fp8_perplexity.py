"""Measures what a checkpoint's FP8 activations cost in perplexity. It needs no GPU.

    python -m benchmarks.fp8_perplexity FOLDER ...

The torch implementation, which the GPU's kernels are checked against, scores some of Python's own
manual twice: with the weights alone quantized, and with activations as the checkpoint declares.
"""

import argparse
import math
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.cpu import engines
from disagg_worker.loader import load_model
from disagg_worker.loader.weight_loader import WeightLoader
from disagg_worker.ops.interface import Weight
from disagg_worker.ops.torch import linear
from disagg_worker.utils.resources import usable_cores

WINDOWS, WINDOW_TOKENS = 8, 512


@cache
def widened(weight: Weight) -> Tensor:
    return weight.float() if isinstance(weight, Tensor) else weight.dequantize()


def multiply(x: Tensor, weight: Weight) -> Tensor:
    """The reference's, but in float32 and with each weight widened once, which is far quicker."""
    x = x if isinstance(weight, Tensor) else weight.rounded_inputs(x)
    return (x.float() @ widened(weight).T).double()


def predictions(folder: Path, *, quantize_activations: bool) -> tuple[Tensor, Tensor]:
    """At each position, the loss of the true next token, and the best token."""
    text = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(topics["compound"]).ids
    loader = partial(WeightLoader, quantize_activations=quantize_activations)
    settings = replace(engines.settings_for(folder, usable_cores()), kernels="reference")
    with (
        patch.object(load_model, "WeightLoader", loader),
        patch.object(engines, "settings_for", lambda *_: settings),
    ):
        engine = engines.Disagg(folder, usable_cores())
    widened.cache_clear()
    starts = range(0, WINDOWS * WINDOW_TOKENS, WINDOW_TOKENS)
    with patch.object(linear, "multiply", multiply):
        windows = (engine.logits(text[at : at + WINDOW_TOKENS]) for at in starts)
        logits = torch.cat([torch.from_numpy(each) for each in windows])
    following = torch.tensor(text[1 : len(logits) + 1])
    return cross_entropy(logits, following, reduction="none"), logits.argmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    for folder in parser.parse_args().folders:
        exact, exact_best = predictions(folder, quantize_activations=False)
        rounded, rounded_best = predictions(folder, quantize_activations=True)
        before, after = exact.mean().exp(), rounded.mean().exp()
        error = (exact - rounded).std() / math.sqrt(len(exact))
        same = (exact_best == rounded_best).float().mean()
        print(
            f"{folder}: perplexity {before:.3f}, and {after:.3f} with FP8 activations "
            f"({after / before - 1:+.1%}, standard error {error:.1%}); same best token {same:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
