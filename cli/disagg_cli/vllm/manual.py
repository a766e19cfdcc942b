"""Writes the tables of docs/vllm.md. Run it from the root of a checkout."""

from pathlib import Path

from disagg_cli.importer.entries import Vocabulary
from disagg_cli.importer.manual import table, with_sections
from disagg_cli.vllm.arguments import as_flag
from disagg_cli.vllm.flags import FLAGS, SHORT_FORMS, VARIABLES

PAGE = Path("docs/vllm.md")


def with_tables(page: str) -> str:
    flags = Vocabulary(FLAGS.table, {**SHORT_FORMS, **FLAGS.spellings})
    sections = [
        "Other spellings are in brackets, and `*` stands for a flag's other keys.",
        table("vLLM", flags, lambda key: key if key in SHORT_FORMS else as_flag(key)),
        "### Environment variables",
        "A flag wins over a variable.",
        table("vLLM", Vocabulary(VARIABLES)),
    ]
    return with_sections(page, "disagg_cli.vllm.manual", sections)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
