"""Connection set-up for every transport: one TCP listener, and a one-use secret per handshake.

A transport supplies only the step that turns an authenticated connection into a link, so it never
sees unauthenticated input.
"""

import asyncio
import ipaddress
import logging
import re
import secrets
import socket
import weakref
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Self

from disagg_api.errors import ConfigError
from disagg_worker.kv_transfer.transport.interface import Handshake, Link, LinkError, Routes, Setups
from disagg_worker.kv_transfer.transport.tcp import Channel, TcpLink

log = logging.getLogger(__name__)

SECRET_BYTES = 16
# Connections that have yet to show a secret. One more pushes out the oldest.
MAX_UNAUTHENTICATED = 256
AUTH_TIMEOUT_S = 10.0
_ACCEPT_RETRY_S = 0.1
_ADMITTED = b"+"
_TICKET = re.compile(rb"([a-z]{1,16}) ([0-9a-f.:]{1,45}) ([0-9]{1,5}) ([0-9a-f]{32})")

MakeLink = Callable[[Channel], Awaitable[Link]]


class Ticket(NamedTuple):
    """The decoded text of a handshake."""

    transport: str
    host: str
    port: int
    secret: bytes

    def encode(self) -> bytes:
        return f"{self.transport} {self.host} {self.port} {self.secret.hex()}".encode()

    @classmethod
    def decode(cls, text: bytes) -> Self:
        if match := _TICKET.fullmatch(text):
            transport, host, port, secret = (field.decode() for field in match.groups())
            if _is_ip_address(host) and 0 < int(port) < 1 << 16:
                return cls(transport, host, int(port), bytes.fromhex(secret))
        raise LinkError("the handshake is malformed")


async def listen(host: str) -> socket.socket:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, 0, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        if ipaddress.ip_address(address[0]).is_unspecified:
            raise ValueError("peers cannot connect to a wildcard address")
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"--host: cannot listen for KV links on {host!r} ({error}); "
            "give the address at which other workers reach this one"
        ) from None
    listener.setblocking(False)
    return listener


class RendezvousTransport:
    def __init__(
        self,
        name: str,
        listener: socket.socket,
        make_link: MakeLink,
        routes: Routes,
        setups: Setups | None = None,
    ) -> None:
        self.name = name
        self.routes = routes
        self.setups = setups or Setups()
        self._listener = listener
        self._host, self._port = listener.getsockname()[:2]
        self._make_link = make_link
        self._handshakes: dict[bytes, _Handshake] = {}
        self._unauthenticated: dict[Channel, None] = {}  # oldest first
        self._links: weakref.WeakSet[Link] = weakref.WeakSet()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self._resume_accepting()

    def new_handshake(self) -> Handshake:
        ticket = Ticket(self.name, self._host, self._port, secrets.token_bytes(SECRET_BYTES))
        handshake = _Handshake(ticket, self._handshakes)
        self._handshakes[ticket.secret] = handshake
        return handshake

    async def connect(self, handshake: bytes) -> Link:
        ticket = Ticket.decode(handshake)
        if ticket.transport != self.name:
            raise LinkError(f"the peer uses transport {ticket.transport}, and this one {self.name}")
        try:
            channel = Channel(
                socket.socket(socket.AF_INET6 if ":" in ticket.host else socket.AF_INET)
            )
        except OSError as error:
            raise LinkError(f"cannot open a socket: {error.strerror}") from None
        try:
            await channel.connect(ticket.host, ticket.port)
            await _present(channel, ticket.secret)
            return await self._open_link(channel)
        except BaseException:
            channel.close()
            raise

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        self._listener.close()
        for channel in self._unauthenticated:
            channel.close()
        for handshake in list(self._handshakes.values()):
            await handshake.withdraw()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for link in list(self._links):
            await link.close()

    async def _open_link(self, channel: Channel) -> Link:
        link = await self._make_link(channel)
        self._links.add(link)
        if isinstance(link, TcpLink):
            self.routes.add(channel.peer_host(), ["tcp/socket"])
        return link

    def _resume_accepting(self) -> None:
        if not self._closed:
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            channel = Channel(self._listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            # Out of fds, most likely. The listener stays readable, so trying at once would spin.
            log.warning("cannot accept a KV link: %s", error.strerror)
            loop.remove_reader(self._listener.fileno())
            loop.call_later(_ACCEPT_RETRY_S, self._resume_accepting)
            return
        if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
            self._reject(next(iter(self._unauthenticated)))
        self._unauthenticated[channel] = None
        task = loop.create_task(self._admit(channel))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _admit(self, channel: Channel) -> None:
        try:
            async with asyncio.timeout(AUTH_TIMEOUT_S):
                handshake = self._handshakes.get(await channel.read(SECRET_BYTES))
        except (LinkError, TimeoutError):
            handshake = None
        if handshake is None or handshake.used:
            self._reject(channel)
            return
        del self._unauthenticated[channel]
        await handshake.admit(channel, self._open_link)

    def _reject(self, channel: Channel) -> None:
        self._unauthenticated.pop(channel, None)
        channel.close()


class _Handshake:
    def __init__(self, ticket: Ticket, outstanding: dict[bytes, "_Handshake"]) -> None:
        self.text = ticket.encode()
        self.used = False
        self._secret = ticket.secret
        self._outstanding = outstanding
        self._settled = asyncio.Event()
        # Until `accepted` hands them out, these two are the handshake's to close.
        self._channel: Channel | None = None
        self._link: Link | None = None
        self._failure = "the handshake was withdrawn or already accepted"

    async def admit(self, channel: Channel, make_link: MakeLink) -> None:
        self.used = True
        self._channel = channel
        try:
            await channel.write(_ADMITTED)
            self._link = await make_link(channel)
        except LinkError as error:
            self._failure = str(error)
            channel.close()
        finally:
            self._settled.set()

    async def accepted(self) -> Link:
        await self._settled.wait()
        if self._link is None:
            raise LinkError(self._failure)
        link, self._link, self._channel = self._link, None, None
        return link

    async def withdraw(self) -> None:
        self._outstanding.pop(self._secret, None)
        self._settled.set()
        # This also fails an `admit` that is under way.
        if self._channel is not None:
            self._channel.close()
        link, self._link = self._link, None
        if link is not None:
            await link.close()


async def _present(channel: Channel, secret: bytes) -> None:
    try:
        await channel.write(secret)
        admitted = await channel.read(len(_ADMITTED)) == _ADMITTED
    except LinkError:
        admitted = False
    if not admitted:
        raise LinkError("the peer refused the handshake: it is used, withdrawn or another's")


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
