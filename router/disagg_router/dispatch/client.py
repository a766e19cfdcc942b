"""Who a request is from, as far as fair shares go."""

from typing import NamedTuple


class Client(NamedTuple):
    # Equal for the requests that have one share between them. It is never a key or a user's text.
    name: bytes = b""
    # The most urgent `priority` that counts against other clients. Lower is sooner, as in vLLM.
    priority_ceiling: int | None = None


ANONYMOUS = Client()
