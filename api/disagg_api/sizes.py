"""Sizes in bytes, as messages give them."""


def format_bytes(count: float) -> str:
    unit = "B"
    for larger in ("KiB", "MiB", "GiB", "TiB", "PiB"):
        if count >= 999.5:
            count, unit = count / 1024, larger
    return f"{count:.3g} {unit}"
