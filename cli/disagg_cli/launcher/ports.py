"""Keeps ports for child processes, from before their first start until the launcher ends.

On Linux a socket that is bound with SO_REUSEADDR, and does not listen, keeps the kernel from
giving its port to anyone who asks for a free one. The child can still bind it by number.
"""

import contextlib
import errno
import socket
import sys

from disagg_api.errors import ConfigError

_FIXES = {
    errno.EADDRINUSE: "the port is already in use. Stop what is using it, or choose another --port "
    "(0 picks a free one)",
    errno.EACCES: "permission denied. Choose a --port of 1024 or above",
    errno.EADDRNOTAVAIL: "that is not an address of this machine. Choose another --host",
}


class Ports(contextlib.ExitStack):
    def reserve(self, host: str, port: int = 0) -> int:
        """Returns the port, which is a free one if `port` is 0."""
        try:
            family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        except (OSError, UnicodeError):
            raise ConfigError(
                f"--host {host!r}: no such address. Give one such as 127.0.0.1 or 0.0.0.0"
            ) from None
        try:
            holder = self.enter_context(socket.socket(family, kind))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(address)
        except OSError as error:
            fix = _FIXES.get(error.errno or 0, error.strerror)
            raise ConfigError(f"cannot listen on {host} port {port}: {fix}") from None
        bound: int = holder.getsockname()[1]
        if sys.platform != "linux":
            # Elsewhere the holder would keep the child out too.
            holder.close()
        return bound
