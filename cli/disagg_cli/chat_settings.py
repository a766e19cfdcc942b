"""What a router would refuse of its template, keys and sampling defaults, found beforehand."""

from pathlib import Path

from disagg_api.security.keys import api_keys
from disagg_api.spec import Spec
from disagg_router.text.chat_template import load_template
from disagg_router.text.tokenizer import sampling_defaults


def check_chat_settings(spec: Spec, folder: Path | None) -> None:
    """`folder` has the model's files, if they are at hand. Raises ConfigError."""
    if template := load_template(folder, spec.router):
        template.check()
    # On a cluster, the path is in the router's pod.
    if (keys := spec.security.api_keys) and keys.path and Path(keys.path).exists():
        api_keys(keys)
    if folder is not None:
        sampling_defaults(folder, spec.router.sampling)
