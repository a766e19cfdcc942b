"""One role's fields while they are completed, and the steps that both importers take."""

from dataclasses import dataclass
from typing import Any

from disagg_api.spec import RoleName
from disagg_api.spec.engine import DEFAULT_BATCH_TOKENS, Engine
from disagg_api.spec_file.problems import shown
from disagg_cli.importer.report import KeyResult, Report
from disagg_cli.importer.rules import Fields, sets

MAX_BATCH_SIZE = 4096
DEFAULT_BATCH_SIZE = Engine.model_validate({}).max_batch_size
BATCH, TOKENS = "engine.maxBatchSize", "engine.maxBatchTokens"


@dataclass(frozen=True)
class Role:
    name: RoleName
    # Steps take out the values that only inform other fields.
    fields: Fields
    # For each field, the label of the entry that set it.
    labels: dict[str, str]
    report: Report

    @property
    def tensor(self) -> int:
        return int(self.fields.get("parallel.tensor", 1))

    @property
    def ranks(self) -> int:
        return self.tensor * int(self.fields.get("parallel.pipeline", 1))

    @property
    def decoding_tokens(self) -> int:
        """Returns the tokens in one decode step of a full batch."""
        drafts = self.fields.get("engine.speculation.draftTokens", 0)
        return int(self.fields.get(BATCH, DEFAULT_BATCH_SIZE) * (1 + drafts))

    def set(self, field: str, value: Any, why: str) -> None:
        if self.fields.get(field) != value:
            self.fields[field] = value
            self.say(sets(field, value, why).words)

    def say(self, words: str) -> None:
        self.report.add(KeyResult.DERIVED, self.name, words)

    def refuse(self, field: str, words: str) -> None:
        """Refuses the entry that set `field`."""
        self.report.add(KeyResult.REFUSED, self.labels[field], words)


def check_tokenizer(role: Role) -> None:
    tokenizer, model = role.fields.pop("tokenizer", None), role.fields.get("model.name")
    if tokenizer and model and tokenizer.rstrip("/") != model.rstrip("/"):
        fix = "put its files into a copy of the model's folder"
        role.refuse("tokenizer", f"{shown(tokenizer)} is not the model, whose own is used; {fix}")


def count_over(role: Role, ranks: int, why: str) -> None:
    """Scales sizes that were given for each data-parallel rank to the whole worker."""
    fields = role.fields
    if BATCH in fields:
        role.set(BATCH, min(fields[BATCH] * ranks, MAX_BATCH_SIZE), why)
    if TOKENS in fields:
        # Every rank holds all of a step's rows here, so it grows only as far as decoding needs.
        needed = min(fields[TOKENS] * ranks, role.decoding_tokens)
        role.set(TOKENS, max(fields[TOKENS], needed), why)


def let_a_batch_decode_at_once(role: Role) -> None:
    if TOKENS not in role.fields and role.decoding_tokens > DEFAULT_BATCH_TOKENS:
        role.set(TOKENS, role.decoding_tokens, "a full batch, since no key limits a step's tokens")
