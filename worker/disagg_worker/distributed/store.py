"""The key-value store for the ranks' rendezvous, in place of torch's TCPStore.

Each rank has a replica, updated over the authenticated control streams. A TCPStore would open a
port that accepts writes from anyone.
"""

import threading
from collections.abc import Callable


class Store:
    def __init__(self, publish: Callable[[str, bytes], None]) -> None:
        """`publish` may be called on any thread, and must call `receive` on every rank."""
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
        """Blocks until the key is set. The leader's watchdog bounds the whole start-up."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._values)
            return self._values[key]
