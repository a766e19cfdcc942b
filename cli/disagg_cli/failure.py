"""How a command fails: with words on stderr and an exit code, and never with a traceback."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path

import click

from disagg_api import termination_log
from disagg_api.errors import ConfigError, DownloadError

EXIT_FAILED = 1
# A restart will not help.
EXIT_CONFIG = 2


class CommandError(click.ClickException):
    def __init__(self, message: str, exit_code: int = EXIT_FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # type: ignore[misc]


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError(
            "workers need torch, which is not installed. In a checkout of disagg, run "
            "`make setup` or `pip install '.[worker]'`"
        )


@contextlib.contextmanager
def reporting_to(path: Path | None) -> Iterator[None]:
    """Copies a fatal error to the termination log at `path`."""
    try:
        yield
    except Exception as error:
        foreseen = isinstance(error, (ConfigError, DownloadError))
        words = str(error) if foreseen else f"crashed: {error!r}"
        termination_log.write(path, words)
        raise
