"""The token that separately started processes share, when none was set."""

import contextlib
import os
import secrets
import stat
import tempfile
from pathlib import Path

from disagg_api.errors import ConfigError
from disagg_api.rpc import TOKEN_VARIABLE, token_from_environment

MAX_TOKEN_BYTES = 256


def shared_token() -> str:
    """The variable's, or else that of a file which only this user can read."""
    if os.environ.get(TOKEN_VARIABLE):
        return token_from_environment()
    try:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        path = state / "disagg/worker-token"
        if not os.path.lexists(path):
            _create(path)
        return _read(path)
    except (OSError, RuntimeError) as error:
        raise ConfigError(
            f"cannot keep a token in a file ({error}); set {TOKEN_VARIABLE} to one secret for "
            "the orchestrator and all servers"
        ) from None


def _create(path: Path) -> None:
    """Of processes that start together one wins, and none sees half a file."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
        file.write(secrets.token_urlsafe(32))
        file.flush()
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)


def _read(path: Path) -> str:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with os.fdopen(descriptor, "rb") as file:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise ConfigError(f"{path}: another user may know this token; delete the file")
        token = file.read(MAX_TOKEN_BYTES).strip()
    if not (token.isascii() and token and token.decode().isprintable()):
        raise ConfigError(f"{path}: this is not a token; delete the file")
    return token.decode()
