"""Log probabilities of the model's own distribution, before any control or temperature."""

import math

import numpy as np

from disagg_worker.core.sequence import HOPELESS_LOGIT, Logprobs
from disagg_worker.sampling.gumbel import Floats, best_tokens


def logprobs_of(logits: Floats, token: int, top: int) -> Logprobs:
    """Of finite logits. The token's value is the very one that it has among the likeliest."""
    likeliest = best_tokens(logits, top)
    with np.errstate(over="ignore"):
        behind = logits - logits.max()
    values = behind[[token, *likeliest]]
    weights = np.exp(behind.clip(HOPELESS_LOGIT, 0, out=behind), out=behind)
    own, *others = (values - math.log(weights.sum(dtype=np.float64))).tolist()
    return Logprobs(own, likeliest, others)
