"""What a seed picks of the model, and of each worker's ranks, pools and limits."""

from dataclasses import dataclass, replace
from random import Random

from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import FULL_ATTENTION, AttentionWindow, window_blocks
from disagg_worker.core.scheduler_config import CHUNKING, SchedulerConfig
from disagg_worker.core.topology import Topology
from tests.simulation import model

RECURRENT_SHARE = 0.2


@dataclass(frozen=True)
class Setup:
    role: str
    topology: Topology
    config: SchedulerConfig


def pick_architecture(random):
    kinds = [FULL_ATTENTION]
    if random.random() < 0.5:
        kinds += [
            AttentionWindow(random.choice([2, 3, 4, 6]), random.random() < 0.3) for _ in range(2)
        ]
    attention_windows = random.choices(kinds, k=random.choice([1, 2, 2, 3]))
    if all(attention_window.chunked for attention_window in attention_windows):
        # As in real models. Otherwise a prompt may need no KV at all, and so no hand-off.
        attention_windows[0] = FULL_ATTENTION
    return model.Architecture(
        attention_windows=_maybe_recurrent(Random(hash(random.getstate()[1])), attention_windows),
        parts=random.choice([1, 1, 2]),
        heads=random.choice([1, 2]),
        drafter=random.choice([None, None, None, "head", "head", "lookup"]),
        draft_quality=random.choice([0.1, 0.7, 0.7, 0.95]),
    )


def _maybe_recurrent(random, attention_windows):
    """Its generator is its own, so that the share of these models changes no other seed's run."""
    if random.random() >= RECURRENT_SHARE:
        return tuple(attention_windows)
    recurrent = AttentionWindow(random.choice([2, 2, 4]), recurrent=True)
    layers = [FULL_ATTENTION, recurrent, *random.choice([[], [recurrent], attention_windows[:1]])]
    return tuple(random.sample(layers, len(layers)))


def pick_setups(random, roles, architecture, longest):
    """`roles` has the decode workers first."""
    setups = []
    for role in roles:
        peers = {s.config.block_tokens for s in setups if s.role == "decode" and role == "prefill"}
        setups.append(pick_setup(random, role, architecture, longest, sorted(peers)))
    return tuple(setups)


def pooled_setups(setups, longest):
    """Any worker may compute a prompt for any other, and so must hold a window of its blocks."""
    sizes = sorted({setup.config.block_tokens for setup in setups})

    def enlarged(config):
        fewest = (
            _fewest_blocks(w, longest, config.block_tokens, sizes) for w in config.attention_windows
        )
        return replace(config, block_counts=tuple(map(max, config.block_counts, fewest)))

    return tuple(replace(setup, config=enlarged(setup.config)) for setup in setups)


def pick_setup(random, role, architecture, longest, peers_block_tokens=()):
    topology = Topology()
    if random.random() < 0.35:
        pipeline = random.choice([1, 1, min(2, architecture.layers)])
        topology = Topology(random.choice([1, 2, 2, 2]), pipeline, 1, random.random() < 0.5)
    size = random.choice([1, 2, 2, 4, 4, 4, 8])
    size = architecture.state_tokens or size
    attention_windows = architecture.layout(size, topology).groups
    fewest = [_fewest_blocks(r, longest, size, peers_block_tokens) for r in attention_windows]
    config = SchedulerConfig(
        block_counts=tuple(int(blocks * random.choice([1, 1, 1.5, 3])) for blocks in fewest),
        attention_windows=attention_windows,
        dp_size=topology.dp_size,
        block_tokens=size,
        vocab_size=model.VOCAB_SIZE,
        max_seq_len=longest,
        max_batch_size=random.choice([1, 2, 4, 8]),
        max_batch_tokens=random.choice([2, 4, 5, 8, 8, 32, 32, 32]),
        max_transfers=random.choice([1, 4, 32, 32]),
        replays_answers=random.random() < 0.5,
        interactive_tokens=random.choice([1, 512]),
        max_outputs=random.choice([1, 3, 32, 32, 32]),
        max_waiting=random.choice([1, 2] + [1024] * 8),
        prefix_reuse=random.random() < 0.8,
        reserve=random.random() < 0.3,
        chunking=random.choice(list(CHUNKING.values())),
        overlap=random.random() < 0.5,
        step_target_s=1.0,
        drafts_on_host=architecture.drafter == "lookup",
        draft_tokens=random.choice([1, 2, 3, 5]) if architecture.drafter else 0,
        looks_ahead=architecture.has_head,
    )
    if config.prefix_reuse:
        config = replace(config, host_blocks=random.choice([0, 1, 3, 40, 40]))
    return Setup(role, topology, config)


def _fewest_blocks(attention_window, longest, size, peers_block_tokens):
    whole = ceil_div(longest, size)
    if attention_window.window is None:
        return whole

    def window(block_tokens):
        return window_blocks(attention_window, block_tokens, step_tokens=1, draft_tokens=0)

    # A prefill worker holds a window of its peer's blocks until it is sent.
    theirs = [ceil_div(window(other) * other, size) for other in peers_block_tokens]
    return min(whole, max([window(size), *theirs]))
