"""Gives the router the keys and the certificate that came as arguments, as files."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from disagg_api.security.certificates import CHAIN_FILE, KEY_FILE
from disagg_api.spec import Spec, merged
from disagg_cli.vllm.translation import Local


@contextlib.contextmanager
def with_secrets(spec: Spec, local: Local) -> Iterator[Spec]:
    """No secret is written under a name, so none is left behind after SIGKILL."""
    security = {}
    with contextlib.ExitStack() as stack:
        if local.api_keys:
            file = stack.enter_context(tempfile.TemporaryFile("w"))
            # One group, since all of vLLM's keys share a prefix cache.
            file.writelines(f"{key} group=vllm\n" for key in local.api_keys)
            file.flush()
            security["apiKeys"] = {"path": f"/proc/{os.getpid()}/fd/{file.fileno()}"}
        if local.certificate:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="disagg-tls-")))
            (folder / CHAIN_FILE).symlink_to(Path(local.certificate).absolute())
            (folder / KEY_FILE).symlink_to(Path(local.private_key or local.certificate).absolute())
            security["tls"] = {"path": str(folder)}
        yield Spec.model_validate(merged({"security": security}, spec.as_written()))
