"""What to send, and when."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# With the space before it, each is one token in the vocabularies in common use.
_WORDS = """the of and to in is that for it as with was on be by at this have from or one had not
but what all were when we there can an your which their said if do will each about how up out them
then she many some so these would other into has more her two like him see time could no make than
first been its who now people my made over did down only way find use may water long little very
after called just where most know get through back much before go good new write our used me man
too any day same right look think also around another came come work three word must because does
part even place well such here take why help put different away again off went old number great
tell men say small every found still between name should home big give air line set own under read
last never us left end along while might next sound below saw something thought both few those
always show large often together asked house world going want school important until form food
keep children feet land side without boy once animal life enough took four head above kind began
almost live page got earth need far hand high year mother light country father let night picture
being study second soon story since white ever paper hard near better best across during today
however sure knew try told young sun thing whole hear example heard several change answer room
""".split()  # noqa: SIM905
# The first ids of a vocabulary are often special tokens.
_FIRST_ID = 3


class Piece(NamedTuple):
    """A synthetic prompt segment. Equal keys give equal tokens, and so prefix cache hits."""

    key: str
    tokens: int


@dataclass(frozen=True, slots=True)
class Request:
    # The text itself, or what to make up. That waits until it is sent, to save memory.
    prompt: str | Sequence[Piece]
    output_tokens: int
    # From the start of the run. None: as soon as a client is free.
    due_s: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    name: str
    # Sent first, and not measured.
    warm_up: Sequence[Request]
    requests: Sequence[Request]
    # None: each request is sent when it is due.
    clients: int | None
    in_waves: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Synthetic:
    input_tokens: range
    output_tokens: range
    shared_prefix: int = 0
    prefixes: int = 1

    def requests(self, count: int, rate: float | None, seed: str) -> Iterator[Request]:
        """Yields requests, with Poisson arrivals if there is a `rate`."""
        rng, due_s = random.Random(seed), 0.0
        for index in range(count):
            shared = Piece(f"{seed} prefix {rng.randrange(self.prefixes)}", self.shared_prefix)
            own = Piece(f"{seed} {index}", rng.choice(self.input_tokens) - self.shared_prefix)
            yield Request((shared, own), rng.choice(self.output_tokens), due_s if rate else None)
            due_s += rng.expovariate(rate or 1)


def as_text(prompt: str | Sequence[Piece]) -> str:
    if isinstance(prompt, str):
        return prompt
    words = (word for key, size in prompt for word in random.Random(key).choices(_WORDS, k=size))
    return "".join(f" {word}" for word in words)


def as_ids(prompt: Sequence[Piece], vocabulary: int) -> list[int]:
    ids = range(_FIRST_ID, vocabulary)
    return [token for key, size in prompt for token in random.Random(key).choices(ids, k=size)]
