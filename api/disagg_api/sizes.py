"""Sizes: rounding them up to whole parts, and giving them in messages."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Whole = TypeVar("Whole", int, "NDArray[np.int64]")


def ceil_div(total: Whole, each: int) -> Whole:
    return -(-total // each)


def format_bytes(count: float) -> str:
    unit = "B"
    for larger in ("KiB", "MiB", "GiB", "TiB", "PiB"):
        if count >= 999.5:
            count, unit = count / 1024, larger
    return f"{count:.3g} {unit}"
