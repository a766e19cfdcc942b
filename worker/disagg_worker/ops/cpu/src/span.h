// A stretch of one head's keys and values, packed into panels for attention.
#pragma once

#include "panels.h"
#include "step.h"

namespace disagg {

constexpr Index kSpan = 128;

// Where values are in a cache: in the second part, or at the start of a latent.
struct Values {
  Index offset, width;
};

// The tokens [first, end) of one head, which lie within one span.
struct Stretch {
  Index sequence, head, first, end;

  bool operator==(const Stretch& other) const { return !std::memcmp(this, &other, sizeof other); }
};

// Fetches a stretch from memory, a line of keys and one of values at each step. Blocks are
// scattered, so the processor cannot guess them, and a burst of fetches would stall it.
class Fetcher {
 public:
  // What a stretch has in one block. One with the stride 0 ends a list.
  struct Piece {
    const char* next;
    Index bytes, stride_bytes;  // The last byte is `bytes` after `next`.
  };

  Fetcher() = default;
  Fetcher(const Piece* pieces, Index to_value_bytes)
      : piece_(*pieces), later_(pieces + 1), to_value_bytes_(to_value_bytes) {}

  template <Index Width = 1>
  ALWAYS_INLINE void step(Index = 0) {
    __builtin_prefetch(piece_.next, 0, 2);
    __builtin_prefetch(piece_.next + to_value_bytes_, 0, 2);
    piece_.next += piece_.stride_bytes;
    if (__builtin_expect((piece_.bytes -= piece_.stride_bytes) < 0, 0)) piece_ = *later_++;
  }

  void finish() {
    while (piece_.stride_bytes) step();
  }

 private:
  Piece piece_{};
  const Piece* later_ = nullptr;
  Index to_value_bytes_ = 0;
};

// The panels hold T. An FP8 cache's hold bfloat16, which has all of its values.
template <class T>
class Span {
 public:
  static Index words_needed(const Cache& cache, Values values) {
    const Index widened = cache.element == Element::kE4m3 ? kSpan * cache.width : 0;
    return kSpan * key_words(cache) + ceil_div(values.width, kPanel) * kValueStride + widened;
  }

  Span(const Batch& batch, const Cache& cache, Values values, Word* memory)
      : batch_(batch),
        cache_(cache),
        values_(values),
        key_panels_(memory),
        value_panels_(key_panels_ + kSpan * key_words(cache)),
        widened_((Bf16*)(value_panels_ + ceil_div(values.width, kPanel) * kValueStride)) {}

  // Finds the tokens from `start` to the stretch's end, and aims the fetcher at the next stretch.
  // Only the stretch's own are read: copies stand in for the others, and fill the last panel.
  void open(Index start, Stretch stretch, Stretch next) {
    if (!(stretch == fetching_)) aim(stretch);
    fetcher.finish();
    const Index tokens = stretch.end - start, row_bytes = cache_.width * element_bytes();
    const Word **const read = rows_ + (stretch.first - start), **row = read;
    for (const Fetcher::Piece* piece = pieces_; piece->stride_bytes; ++piece) {
      for (Index k = 0; k <= piece->bytes; k += row_bytes) *row++ = (const Word*)(piece->next + k);
    }
    const bool widens = cache_.element == Element::kE4m3;
    to_value_ = (widens ? widen_rows(read, row - read) : values_.offset) / kPerWord<T>;
    padded_ = round_up(tokens, kPanel);
    std::fill(rows_, read, *read);
    std::fill(row, rows_ + padded_, row[-1]);
    aim(next);
  }

  Panels pack_keys() {
    const Index words = key_words(cache_);
    for (Index first = 0; first < padded_; first += kLanes) {
      for (Index k = 0; k < words; k += 8) fetcher.step();
      Word* panel = key_panels_ + first / kPanel * words * kPanel;
      pack_half_panel(rows_ + first, words, panel + first % kPanel);
    }
    return {key_panels_, words, words * kPanel};
  }

  // In the keys' place they keep more of the first-level cache free.
  Panels pack_values(bool over_keys) {
    const Index words = values_.width / kPerWord<T>, to_value = to_value_, padded = padded_;
    Word *const panels = over_keys ? key_panels_ : value_panels_, *step = panels;
    Fetcher ahead = fetcher;
    for (Index token = 0; token < padded; token += kPerWord<T>, step += kPanel) {
      ahead.step();
      pack_step(rows_[token] + to_value, rows_[token + kPerWord<T> - 1] + to_value, words, step);
    }
    fetcher = ahead;
    return {panels, padded / kPerWord<T>, kValueStride};
  }

  Fetcher fetcher;

 private:
  // The spare step keeps the panels, which are written side by side, out of one cache set.
  static constexpr Index kValueStride = (kSpan / kPerWord<T> + 1) * kPanel;

  static Index key_words(const Cache& cache) { return cache.width / kPerWord<T>; }

  Index element_bytes() const { return cache_.element == Element::kE4m3 ? 1 : sizeof(T); }

  void aim(Stretch stretch) {
    fetching_ = stretch;
    const Index block_rows = cache_.block_rows;
    Fetcher::Piece* piece = pieces_;
    with_type(cache_.element, [&](auto zero) {
      using Stored = decltype(zero);
      Index room = block_rows - Word(stretch.first) % Word(block_rows);
      for (Index token = stretch.first; token < stretch.end; token += room, room = block_rows) {
        const Stored* row = cache_.row<Stored>(batch_, stretch.sequence, stretch.head, token);
        const Index bytes = std::min(room, stretch.end - token) * cache_.width * sizeof(Stored);
        *piece++ = {(const char*)row, bytes - 1, kCacheLineBytes};
      }
    });
    *piece = {(const char*)cache_.data, 0, 0};
    fetcher = {pieces_, values_.offset * element_bytes()};
  }

  // Points `rows` to copies in bfloat16, and returns where values are in those.
  Index widen_rows(const Word** rows, Index count) const {
    const Index width = cache_.width;
    for (Index i = 0; i < count; ++i) {
      const Fp8* from = reinterpret_cast<const Fp8*>(rows[i]);
      Bf16* to = widened_ + 2 * i * width;
      convert(from, to, width);
      if (values_.offset) convert(from + values_.offset, to + width, width);
      rows[i] = reinterpret_cast<const Word*>(to);
    }
    return values_.offset ? width : 0;
  }

  // One step of every value panel. In bfloat16 a word pairs a token with the next, and a panel's
  // vectors hold its even and its odd dimensions.
  static ALWAYS_INLINE void pack_step(const Word* row, const Word* next, Index words, Word* step) {
    for (Index k = 0; k < words; k += kPanel / kPerWord<T>, step += kValueStride) {
      const Words a = load<Words>(row + k, words - k);
      if constexpr (kIsBf16<T>) {
        const Words b = load<Words>(next + k, words - k);
        store_lanes(step, (a & 0xffffu) | (b << 16));
        store_lanes(step + kLanes, (a >> 16) | (b & 0xffff0000u));
      } else {
        store_lanes(step, a);
        store_lanes(step + kLanes, load<Words>(row + k + kLanes, words - k - kLanes));
      }
    }
  }

  const Batch& batch_;
  const Cache cache_;
  const Values values_;
  Word *const key_panels_, *const value_panels_;
  Bf16* const widened_;
  Stretch fetching_{};
  Fetcher::Piece pieces_[kSpan + 1];
  const Word* rows_[kSpan];
  Index padded_ = 0, to_value_ = 0;
};

}  // namespace disagg
