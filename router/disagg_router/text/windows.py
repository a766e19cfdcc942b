"""Encodes a long text a window at a time, with the ids that it would get as a whole.

The tokenizers library takes up to 200 bytes for each byte that it is given. So windows overlap,
and are joined at a place from which both give the same tokens.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from tokenizers import Tokenizer

WINDOW_CHARS = 1 << 15
# The overlap's first quarter lets the later window settle, and its last half may be cut short.
OVERLAP_CHARS = 1 << 10
# In a run of one character, a window that starts out of step with the tokens stays so.
MAX_SHIFT_CHARS = 64


class _Window(NamedTuple):
    start: int
    end: int
    ids: list[int]
    # Where each token starts in the whole text.
    starts: list[int]

    def between(self, low: int, high: int) -> slice:
        return slice(bisect_left(self.starts, low), bisect_left(self.starts, high))


def encode_in_windows(backend: Tokenizer, text: str) -> Iterator[list[int]]:
    """Yields the ids in runs, without the special tokens that go around a text."""

    def encode(start: int, chars: int) -> _Window:
        # Unlike `encode`, this releases the GIL.
        (encoding,) = backend.encode_batch([text[start : start + chars]], add_special_tokens=False)
        starts = [start + offset for offset, _ in encoding.offsets]
        return _Window(start, start + chars, encoding.ids, starts)

    window, done = encode(0, WINDOW_CHARS), 0
    while window.end < len(text):
        overlap = window.end - OVERLAP_CHARS
        low, high = overlap + OVERLAP_CHARS // 4, overlap + OVERLAP_CHARS // 2
        ours, first = window.between(low, high), bisect_left(window.starts, overlap)
        boundary = window.starts[first] if first < ours.start else overlap
        for start in range(boundary, boundary - MAX_SHIFT_CHARS, -1):
            trial = encode(start, window.end - start)
            theirs = trial.between(low, high)
            if (trial.ids[theirs], trial.starts[theirs]) == (window.ids[ours], window.starts[ours]):
                yield window.ids[done : ours.start]
                window, done = encode(start, WINDOW_CHARS), theirs.start
                break
        else:
            window = encode(window.start, window.end - window.start + WINDOW_CHARS)
    yield window.ids[done:]
