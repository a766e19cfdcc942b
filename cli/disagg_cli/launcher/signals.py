"""What a signal asks of the launcher."""

import asyncio
import signal
import time

from disagg_cli.failure import CommandError

# Wrappers such as `timeout` deliver one signal twice: to the process, and to its group.
SAME_SIGNAL_S = 0.1


class Signals:
    """The first asks for a drain, and a second for the end."""

    def __init__(self) -> None:
        self.drain, self.kill = asyncio.Event(), asyncio.Event()
        self._first_at = 0.0

    def listen(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._on_signal)
        loop.add_signal_handler(signal.SIGTERM, self._on_signal)
        # Under `nohup`, go on serving.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            loop.add_signal_handler(signal.SIGHUP, self.drain.set)

    async def fail_on_second(self) -> None:
        await self.kill.wait()
        raise CommandError("stopped at once by a second signal; requests in flight were cut off")

    def _on_signal(self) -> None:
        if not self.drain.is_set():
            self._first_at = time.monotonic()
            self.drain.set()
        elif time.monotonic() - self._first_at > SAME_SIGNAL_S:
            self.kill.set()
