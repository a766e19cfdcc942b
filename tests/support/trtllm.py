"""`disagg import` without its files."""

from disagg_cli.trtllm.entries import parse_options
from disagg_cli.trtllm.importing import as_yaml, import_options
from disagg_cli.trtllm.report import Report


def import_text(text):
    spec = import_options(parse_options(text), {}, Report(), model="some/model", device="cuda")
    return as_yaml(spec)
