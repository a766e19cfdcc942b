"""Where ranks leave each other notes at start-up, such as the addresses of their collectives.

Each rank has a copy, kept up to date over the control streams. So there is no store with a port of
its own, which would take notes from anyone.
"""

import threading
from collections.abc import Callable


class Store:
    def __init__(self, publish: Callable[[str, bytes], None]) -> None:
        """`publish`, called on any thread, has `receive` called on every rank, this one too."""
        self.publish = publish
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def receive(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def read(self, key: str) -> bytes:
        """Waits with no deadline. The leader's watchdog has one for the whole group's start."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._values)
            return self._values[key]
