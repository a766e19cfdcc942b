"""The launcher's output, written by a thread so that a slow or absent reader stops nothing."""

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Iterator

MAX_WAITING_LINES = 10_000
FLUSH_TIMEOUT_S = 2.0
_STDOUT, _STDERR = 1, 2


class Output:
    """Prefixes each line with the name of the process that wrote it."""

    def __init__(self, name_width: int) -> None:
        self._name_width = name_width
        self._lines: queue.Queue[tuple[int, str] | None] = queue.Queue()
        self._dropped = 0

    def show(self, name: str, text: str) -> None:
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        if self._dropped:
            self._lines.put((_STDERR, f"({self._dropped} lines were dropped, unread)\n"))
            self._dropped = 0
        for line in text.splitlines():
            self._lines.put((_STDERR, f"{name:<{self._name_width}} | {line}\n"))

    def announce(self, text: str) -> None:
        """Writes to stdout with no prefix, after the lines queued so far."""
        self._lines.put((_STDOUT, text))

    def write(self, text: str) -> None:
        """Lets a logging handler use this as its stream."""
        self.show("serve", text)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Runs the writer thread, and routes the launcher's own log through it."""
        writer = threading.Thread(target=self._write_lines, daemon=True)
        writer.start()
        root = logging.getLogger()
        handler, previous = logging.StreamHandler(self), root.handlers
        handler.setFormatter(previous[0].formatter)
        root.handlers = [handler]
        try:
            yield
        finally:
            root.handlers = previous
            self._lines.put(None)
            writer.join(FLUSH_TIMEOUT_S)

    def _write_lines(self) -> None:
        while (item := self._lines.get()) is not None:
            descriptor, data = item[0], item[1].encode(errors="replace")
            # The terminal may have hung up.
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(descriptor, data) :]
