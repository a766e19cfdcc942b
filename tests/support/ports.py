"""Ports held for a test's server until it binds them, and those that a process listens on."""

import atexit

import psutil

from disagg_cli.launcher.ports import Ports

_held = Ports()
atexit.register(_held.close)


def reserved_port():
    return _held.reserve("127.0.0.1")


def listening(process):
    sockets = process.net_connections("inet")
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
