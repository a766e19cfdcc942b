"""How the prompts in a batch share a step's tokens. Each policy maps wants to grants."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from disagg_api.sizes import ceil_div

Chunking: TypeAlias = Callable[[Sequence[int], int], list[int]]


def first_come(wants: Sequence[int], budget: int) -> list[int]:
    grants = []
    for want in wants:
        grants.append(min(want, budget))
        budget -= grants[-1]
    return grants


def equal_share(wants: Sequence[int], budget: int) -> list[int]:
    """What a short prompt leaves goes to the longer ones. Odd tokens go to the first."""
    grants = [0] * len(wants)
    unfilled = len(wants)
    for index in sorted(range(len(wants)), key=wants.__getitem__):
        if wants[index] > budget // unfilled:
            break
        grants[index] = wants[index]
        budget -= wants[index]
        unfilled -= 1
    for index, want in enumerate(wants):
        if grants[index] < want:
            grants[index] = ceil_div(budget, unfilled)
            budget -= grants[index]
            unfilled -= 1
    return grants


CHUNKING: dict[str, Chunking] = {"firstCome": first_come, "equalShare": equal_share}
