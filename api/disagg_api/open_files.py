"""Lifts the usual soft limit of 1,024 open files, which connections and KV links soon reach."""

import contextlib
import resource


def raise_open_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, and yet refuses that value.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
