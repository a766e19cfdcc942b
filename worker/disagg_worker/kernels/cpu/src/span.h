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

// The panels hold T. An FP8 cache's hold bfloat16, which has all of its values.
template <class T>
class Span {
 public:
  static Index words_needed(const Cache& cache, Values values) {
    const Index widened = cache.element == Element::kE4m3 ? kSpan * cache.width : 0;
    return kSpan * key_words(cache) + ceil_div(values.width, kPanel) * kValueStride + widened;
  }

  Span(const Cache& cache, Values values, Word* memory)
      : cache_(cache),
        values_(values),
        key_panels_(memory),
        value_panels_(key_panels_ + kSpan * key_words(cache)),
        widened_((Bf16*)(value_panels_ + ceil_div(values.width, kPanel) * kValueStride)) {}

  Panels keys() const {
    return {key_panels_, key_words(cache_), key_words(cache_) * kPanel, false};
  }

  Panels values() const {
    return {value_panels_, ceil_div(tokens_, kPerWord<T>), kValueStride, false};
  }

  // Packs the tokens [start, end). Only those from `first` on are read: copies of them stand in
  // for the others, and fill the last panel.
  void pack(const Batch& batch, Index sequence, Index head, Index start, Index first, Index end) {
    tokens_ = end - start;
    const Index padded = ceil_div(tokens_, kPanel) * kPanel;
    const Word* rows[kSpan];
    const Word** const read = rows + (first - start);
    Index to_value = values_.offset;
    if (cache_.element == Element::kE4m3) {
      find<Fp8>(batch, sequence, head, first, end, read);
      to_value = widen_rows(read, end - first);
    } else {
      find<T>(batch, sequence, head, first, end, read);
    }
    std::fill(rows, read, *read);
    std::fill(rows + tokens_, rows + padded, rows[tokens_ - 1]);
    pack_rows(rows, padded, to_value / kPerWord<T>);
  }

 private:
  // The spare step keeps the panels, which are written side by side, out of one cache set.
  static constexpr Index kValueStride = (kSpan / kPerWord<T> + 1) * kPanel;

  static Index key_words(const Cache& cache) { return cache.width / kPerWord<T>; }

  template <class Stored>
  void find(const Batch& batch, Index sequence, Index head, Index token, Index end,
            const Word** rows) const {
    const Cache cache = cache_;
    while (token < end) {
      const Stored* row = cache.row<Stored>(batch, sequence, head, token);
      const Index stop = std::min(end, token - token % cache.block_rows + cache.block_rows);
      for (; token < stop; ++token, row += cache.width) *rows++ = (const Word*)row;
    }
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

  void pack_rows(const Word* const* rows, Index padded, Index to_value) const {
    const Index words = key_words(cache_), value_words = values_.width / kPerWord<T>;
    const Index tokens = tokens_;
    Word *const key_panels = key_panels_, *const value_panels = value_panels_;
    // Blocks are scattered, so the processor cannot guess what comes next.
    constexpr Index kAhead = 16, kLineWords = kCacheLineBytes / sizeof(Word);
    for (Index first = 0; first < padded; first += kLanes) {
      Word* panel = key_panels + first / kPanel * words * kPanel;
      pack_half_panel(rows + first, words, panel + first % kPanel);
      for (Index token = first; token < first + kLanes; token += kPerWord<T>) {
        for (Index i = token + kAhead; i < std::min(tokens, token + kAhead + kPerWord<T>); ++i) {
          for (Index k = 0; k < words; k += kLineWords) {
            __builtin_prefetch(rows[i] + k);
            __builtin_prefetch(rows[i] + to_value + k);
          }
        }
        pack_values(rows[token] + to_value, rows[token + kPerWord<T> - 1] + to_value, value_words,
                    value_panels + token / kPerWord<T> * kPanel);
      }
    }
  }

  // One step of every value panel. In bfloat16 a word pairs a token with the next, and a panel's
  // vectors hold its even and its odd dimensions.
  static ALWAYS_INLINE void pack_values(const Word* row, const Word* next, Index words,
                                        Word* step) {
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

  const Cache cache_;
  const Values values_;
  Word *const key_panels_, *const value_panels_;
  Bf16* const widened_;
  Index tokens_ = 0;
};

}  // namespace disagg
