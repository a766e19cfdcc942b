"""Copies a model's files from a ready worker to a starting one, over the KV transport."""

# Both ends must cut a file alike.
CHUNK_BYTES = 4 << 20
# Either end gives up on one that takes this long over a chunk.
STALL_S = 60.0
