"""Secret files that are replaced while a process runs. No message quotes what they hold."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from disagg_api.errors import ConfigError
from disagg_api.spec.security import Source
from disagg_api.text_files import read_text

RECHECK_S = 1.0

Value = TypeVar("Value")

log = logging.getLogger(__name__)


def read_secret(file: Path) -> str:
    if not file.is_file():  # Opening a pipe could wait for ever.
        raise ConfigError(f"there is no file {str(file)!r}")
    try:
        return read_text(file)
    except ConfigError as error:
        raise ConfigError(f"{str(file)!r}: {error}") from None


class Renewed(Generic[Value]):
    """A value loaded from a path, and reloaded on access at most once a second.

    The first load raises ConfigError. Later, bad files leave the last good value in place.
    """

    def __init__(self, field: str, source: Source, load: Callable[[Path], Value]) -> None:
        self._field = f"spec.security.{field}"
        if source.path is None:
            raise ConfigError(
                f"{self._field}.path: only a cluster can mount `secret`; say where the files are"
            )
        self.path = Path(os.path.expanduser(source.path))  # noqa: PTH111, as Path's own can raise
        self._load = load
        self._value = self._read()
        self._read_at = time.monotonic()
        # What was wrong with the files when they were last read.
        self.problem: str | None = None

    def current(self) -> Value:
        if time.monotonic() - self._read_at >= RECHECK_S:
            self._read_at = time.monotonic()
            self._renew()
        return self._value

    def _renew(self) -> None:
        try:
            value = self._read()
        except ConfigError as error:
            if str(error) != self.problem:
                log.error("%s", error)
            self.problem = str(error)
            return
        if value != self._value or self.problem:
            log.info("%s: the new files are in use", self._field)
            self._value, self.problem = value, None

    def _read(self) -> Value:
        try:
            return self._load(self.path)
        except (ConfigError, OSError, ValueError) as error:
            raise ConfigError(f"{self._field}: {error}") from None
