"""Ports that no other process can be given while a test's server has yet to bind them."""

import atexit

from disagg_cli.launcher.ports import Ports

_held = Ports()
atexit.register(_held.close)


def reserved_port():
    return _held.reserve("127.0.0.1")
