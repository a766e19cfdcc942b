"""The kinds of traffic, and one trial of a server's throughput or goodput under each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Self

from benchmarks.serving.client import Server, gaps_s, offer, p99, requests, saturate
from disagg_cli.bench.summary import first_token_s
from disagg_cli.bench.workload import Request, Synthetic

PROMPT_HEAVY = Synthetic(input_tokens=range(256, 257), output_tokens=range(8, 9))
ANSWER_HEAVY = Synthetic(input_tokens=range(32, 33), output_tokens=range(64, 65))
MIXED = Synthetic(input_tokens=range(32, 257), output_tokens=range(8, 65))
# Each is its phases, which have equal numbers of requests.
TRAFFIC = {
    "Prompt-heavy": (PROMPT_HEAVY,),
    "Answer-heavy": (ANSWER_HEAVY,),
    "Mixed": (MIXED,),
    "Shifting": (PROMPT_HEAVY, ANSWER_HEAVY) * 2,
}
CLIENTS = 16
FIRST_TOKEN_PREFILLS = 5
P99_GAPS = 4
_LONE_REQUESTS = 9


def draw(phases: Sequence[Synthetic], count: int, seed: str) -> list[Request]:
    return [
        request
        for number, phase in enumerate(phases)
        for request in phase.requests(count // len(phases), None, f"{seed} {number}")
    ]


def throughput(server: Server, work: Sequence[Request]) -> float:
    """Requests a second, from clients that each send the next as soon as they have an answer."""
    answers = saturate(server, work, CLIENTS)
    return len(work) / (max(a.ended_at for a in answers) - min(a.sent_at for a in answers))


@dataclass(frozen=True)
class Slo:
    first_token_s: float
    p99_gap_s: float

    @classmethod
    def scaled_to(cls, server: Server) -> Self:
        lone = [offer(server, [each])[0] for each in requests(_LONE_REQUESTS, 256, 32, "lone")]
        gaps = [gap for answer in lone for gap in gaps_s(answer)]
        return cls(FIRST_TOKEN_PREFILLS * median(map(first_token_s, lone)), P99_GAPS * median(gaps))

    def goodput(self, server: Server, work: Sequence[Request], rate: float, seed: str) -> float:
        """Good requests a second, under Poisson arrivals whose mean rate is exactly `rate`."""
        *arrivals, beyond = (each.due_s for each in requests(len(work) + 1, 1, 1, seed, rate=1))
        window_s = len(work) / rate
        due = [
            replace(request, due_s=at / beyond * window_s)
            for request, at in zip(work, arrivals, strict=True)
        ]
        good = sum(
            first_token_s(answer) <= self.first_token_s and p99(gaps_s(answer)) <= self.p99_gap_s
            for answer in offer(server, due, self.first_token_s)
        )
        return good / window_s
