"""What a router would refuse of the chat template and the sampling defaults, found beforehand."""

from pathlib import Path

from disagg_api.spec import Spec
from disagg_router.text.chat_template import load_template
from disagg_router.text.tokenizer import sampling_defaults


def check_chat_settings(spec: Spec, folder: Path | None) -> None:
    """`folder` has the model's files, if they are at hand. Raises ConfigError."""
    if template := load_template(folder, spec.router):
        template.check()
    if folder is not None:
        sampling_defaults(folder, spec.router.sampling)
