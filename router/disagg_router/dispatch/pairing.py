"""Which prefill workers each decode worker tries, keeps lanes to and gets prompts from.

Each takes a window of the prefill workers, and the windows are evenly spread. Every router works
out the same ones, and a worker that comes or goes moves a window by a place or two.
"""

from collections import defaultdict

from disagg_api.sizes import ceil_div
from disagg_router.dispatch.health import Roster
from disagg_router.dispatch.worker import Worker

# More only where there are so few decode workers that a prefill worker would be left with one.
PEERS = 16


def pair(roster: Roster) -> None:
    models: dict[str, tuple[list[Worker], list[Worker]]] = defaultdict(lambda: ([], []))
    for decode in roster.decodes:
        models[decode.fingerprint][0].append(decode)
    for prefill in roster.prefills:
        models[prefill.fingerprint][1].append(prefill)
        prefill.peers = []
    for decodes, prefills in models.values():
        total, ring = len(prefills), prefills * 2
        for place, decode in enumerate(decodes):
            width = min(total, max(PEERS, 2 * ceil_div(total, len(decodes))))
            start = place * total // len(decodes) if width < total else 0
            decode.pair_with(ring[start : start + width])
            for prefill in decode.peers:
                prefill.peers.append(decode)
