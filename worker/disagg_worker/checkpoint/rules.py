"""The rules by which a quantization config gives modules a format."""

import fnmatch
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from disagg_worker.checkpoint.config import Config
from disagg_worker.checkpoint.formats import Format

MAX_PATTERNS = 100_000
REGEX = "re:"


class Patterns:
    """Names, shell patterns and `re:` expressions. What matches a module covers all within it."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.written = frozenset(patterns)
        expressions = {pattern for pattern in self.written if pattern.startswith(REGEX)}
        self._expressions = [re.compile(pattern.removeprefix(REGEX)) for pattern in expressions]
        if globs := [pattern for pattern in self.written - expressions if set(pattern) & {*"*?["}]:
            self._expressions.append(re.compile("|".join(map(fnmatch.translate, globs))))

    def __contains__(self, module: str) -> bool:
        while module:
            if module in self.written or any(each.match(module) for each in self._expressions):
                return True
            module = module.rpartition(".")[0]
        return False


ALL = Patterns(["*"])


@dataclass(frozen=True, slots=True)
class Rule:
    # None leaves its modules plain, whatever later rules say.
    format: Format | None
    targets: Patterns = ALL
    skipped: Patterns = Patterns()  # noqa: RUF009

    def covers(self, module: str) -> bool:
        return module in self.targets and module not in self.skipped


def formats_of(rules: Iterable[Rule]) -> tuple[Format, ...]:
    return tuple(dict.fromkeys(rule.format for rule in rules if rule.format))


def read_patterns(section: Config, *fields: str) -> Patterns:
    """Reads the first of these fields that is there."""
    field = next(filter(section.has, fields), fields[0])
    return checked_patterns(section, field, section.texts(field))


def checked_patterns(section: Config, field: str, patterns: Collection[str]) -> Patterns:
    if len(patterns) > MAX_PATTERNS:
        raise section.error(field, f"it may have at most {MAX_PATTERNS} entries")
    try:
        return Patterns(patterns)
    except (re.error, RecursionError, OverflowError) as error:
        raise section.error(field, f"it has an invalid regular expression ({error})") from error
