"""Writes the tables of docs/trtllm.md. Run it from the root of a checkout."""

from pathlib import Path

from disagg_cli.importer.entries import Vocabulary
from disagg_cli.importer.manual import table, with_sections
from disagg_cli.trtllm import keys

PAGE = Path("docs/trtllm.md")


def with_tables(page: str) -> str:
    wrappers = ", ".join(f"`{name}`" for name in keys.WRAPPERS)
    sections = [
        "### A worker's keys and flags",
        f"Other spellings are in brackets. Keys under {wrappers} count as if they stood outside.",
        table("TensorRT-LLM", keys.WORKER_FILE),
        "### An orchestrator's keys",
        "Its file also takes every key of a worker's.",
        table("TensorRT-LLM", Vocabulary(keys.ORCHESTRATOR)),
        "### Environment variables",
        "A server reads these, and a key wins over a variable.",
        table("TensorRT-LLM", Vocabulary(keys.VARIABLES)),
    ]
    return with_sections(page, "disagg_cli.trtllm.manual", sections)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
