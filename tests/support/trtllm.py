"""`disagg import` without its files."""

from disagg_cli.importer.entries import parse_options
from disagg_cli.importer.manifest import as_yaml
from disagg_cli.importer.report import Report
from disagg_cli.trtllm.importing import import_options


def import_text(text):
    spec = import_options(parse_options(text), {}, Report(), model="some/model", device="cuda")
    return as_yaml(spec)
