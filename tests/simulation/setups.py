"""What a seed picks of the model, and of each worker's ranks, pools and limits."""

from dataclasses import dataclass, replace

from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import KEEP_ALL, Retention, window_blocks
from disagg_worker.core.scheduler_config import CHUNKING, Limits
from disagg_worker.core.topology import Topology
from tests.simulation import model


@dataclass(frozen=True)
class Setup:
    role: str
    topology: Topology
    limits: Limits


def pick_architecture(random):
    kinds = [KEEP_ALL]
    if random.random() < 0.5:
        kinds += [Retention(random.choice([2, 3, 4, 6]), random.random() < 0.3) for _ in range(2)]
    retentions = random.choices(kinds, k=random.choice([1, 2, 2, 3]))
    if all(retention.chunked for retention in retentions):
        # As in real models. Otherwise a prompt may need no KV at all, and so no hand-off.
        retentions[0] = KEEP_ALL
    return model.Architecture(
        retentions=tuple(retentions),
        parts=random.choice([1, 1, 2]),
        heads=random.choice([1, 2]),
        drafter=random.choice([None, None, None, "head", "head", "lookup"]),
        draft_quality=random.choice([0.1, 0.7, 0.7, 0.95]),
    )


def pick_setups(random, roles, architecture, longest):
    """`roles` has the decode workers first."""
    setups = []
    for role in roles:
        peers = {s.limits.block_tokens for s in setups if s.role == "decode" and role == "prefill"}
        setups.append(pick_setup(random, role, architecture, longest, sorted(peers)))
    return tuple(setups)


def pick_setup(random, role, architecture, longest, peers_block_tokens=()):
    topology = Topology()
    if random.random() < 0.35:
        pipeline = random.choice([1, 1, min(2, architecture.layers)])
        topology = Topology(random.choice([1, 2, 2, 2]), pipeline, 1, random.random() < 0.5)
    size = random.choice([1, 2, 2, 4, 4, 4, 8])
    retentions = architecture.layout(size, topology).groups
    fewest = [_fewest_blocks(r, longest, size, peers_block_tokens) for r in retentions]
    limits = Limits(
        block_counts=tuple(int(blocks * random.choice([1, 1, 1.5, 3])) for blocks in fewest),
        retentions=retentions,
        owners=topology.owners,
        block_tokens=size,
        vocab_size=model.VOCAB_SIZE,
        max_seq_len=longest,
        max_batch_size=random.choice([1, 2, 4, 8]),
        max_batch_tokens=random.choice([2, 4, 5, 8, 8, 32, 32, 32]),
        max_transfers=random.choice([1, 4, 32, 32]),
        replays_answers=random.random() < 0.5,
        shared_rows=random.choice([1, 512]),
        max_outputs=random.choice([1, 3, 32, 32, 32]),
        max_waiting=random.choice([1, 2] + [1024] * 8),
        prefix_reuse=random.random() < 0.8,
        reserve=random.random() < 0.3,
        chunking=random.choice(list(CHUNKING.values())),
        overlap=random.random() < 0.5,
        step_target_s=1.0,
        draft_tokens=random.choice([1, 2, 3, 5]) if architecture.drafter else 0,
        looks_ahead=architecture.has_head,
    )
    if limits.prefix_reuse:
        limits = replace(limits, host_blocks=random.choice([0, 1, 3, 40, 40]))
    return Setup(role, topology, limits)


def _fewest_blocks(retention, longest, size, peers_block_tokens):
    whole = ceil_div(longest, size)
    if retention.window is None:
        return whole

    def window(block_tokens):
        return window_blocks(retention, block_tokens, step_tokens=1, draft_tokens=0)

    # A prefill worker holds a window of its peer's blocks until it is sent.
    theirs = [ceil_div(window(other) * other, size) for other in peers_block_tokens]
    return min(whole, max([window(size), *theirs]))
