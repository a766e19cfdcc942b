"""Tells a field that the client got wrong from one that is only unknown to us."""

import functools
from collections.abc import Iterator

# A shorter name is one slip away from too many others.
MIN_SLIP_CHARS = 4
# What other APIs and engines call the same setting.
_SYNONYMS = (
    ("max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens", "num_predict"),
    ("stop", "stop_sequences", "stop_strings"),
    ("messages", "input", "prompt"),
    ("system", "instructions"),
    ("response_format", "output_config", "text"),
    ("reasoning_effort", "reasoning", "thinking"),
    ("repetition_penalty", "repeat_penalty"),
    ("seed", "random_seed"),
    ("parameters", "input_schema"),
)


def meant_field(name: str, fields: tuple[str, ...]) -> str | None:
    """Finds the field that `name` is a synonym of, or differs from by case or by one slip."""
    for group in _SYNONYMS:
        if name in group and (own := [each for each in group if each in fields]):
            return own[0]
    index = _by_variant(fields)
    return next((index[each] for each in _variants(name) if each in index), None)


@functools.cache
def _by_variant(fields: tuple[str, ...]) -> dict[str, str]:
    shortened = {each: field for field in reversed(fields) for each in _variants(field)}
    return shortened | {_folded(field): field for field in fields}


def _variants(name: str) -> Iterator[str]:
    """Two names share one if a letter was added, dropped, changed or moved."""
    yield (name := _folded(name))
    if len(name) >= MIN_SLIP_CHARS:
        yield from (name[:i] + name[i + 1 :] for i in range(len(name)))


def _folded(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
