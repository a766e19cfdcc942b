// Paged causal attention, with the softmax carried from one span of keys to the next.
//
// Spans start at multiples of kSpan in the sequence, so they depend on neither blocks nor chunks.
// Each is packed into panels, padded with its last token, so unused slots are never read. A key
// that a query must not see gets the weight 0, which changes no sum. Decode runs the same code.
#pragma once

#include <limits>

#include "panels.h"
#include "rowwise.h"

namespace disagg {

constexpr Index kSpan = 128;
constexpr Index kMaxQueries = 96;  // These share the cost of packing a span.

// Sized for float32; bfloat16 uses the first half.
struct alignas(kCacheLineBytes) AttentionScratch {
  Word keys[kSpan * kMaxHeadDim], values[(kSpan + 1) * kMaxHeadDim];
  float queries[kMaxQueries * kMaxHeadDim], results[kMaxQueries * kMaxHeadDim];
  float scores[kMaxQueries * kSpan], weights[kMaxQueries * kSpan];
  Floats peaks[kMaxQueries], totals[kMaxQueries], decays[kMaxQueries];
};

// Some of the queries that read one KV head of one sequence. Query i is head i % group of the
// group, in row i / group of the batch.
struct QueryRange {
  Index sequence, head, first, count;
};

template <class T>
class AttentionTask {
 public:
  AttentionTask(const Batch& batch, const Cache& cache, Index group, QueryRange range,
                AttentionScratch& scratch)
      : batch_(batch), cache_(cache), group_(group), range_(range), scratch_(scratch) {}

  void run(const Rows& queries, float scale, const Rows& out) {
    for (Index i = 0; i < range_.count; ++i) {
      convert(head_in(queries, i), query(i), cache_.head_dim, scale * kLog2E);
      std::fill_n(result(i), value_panels() * kPanel, 0.0f);
      scratch_.peaks[i] = splat(kMinusInfinity);
      scratch_.totals[i] = Floats{};
      visible_[i] = batch_.positions[(range_.first + i) / group_] + 1;
    }
    const Index context = visible_[range_.count - 1];
    for (Index start = 0; start < context; start += kSpan) {
      attend(start, std::min(kSpan, context - start));
    }
    for (Index i = 0; i < range_.count; ++i) write_result(i, head_in(out, i));
  }

 private:
  static constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
  // The spare step keeps the panels, which are written side by side, out of one cache set.
  static constexpr Index kValueStride = (kSpan / kPerWord<T> + 1) * kPanel;

  Index row_words() const { return cache_.head_dim / kPerWord<T>; }
  Index value_panels() const { return ceil_div(cache_.head_dim, kPanel); }
  float* result(Index i) const { return scratch_.results + i * value_panels() * kPanel; }
  float* scores(Index i) const { return scratch_.scores + i * kSpan; }
  Input<T>* query(Index i) const { return (Input<T>*)scratch_.queries + i * cache_.head_dim; }
  Input<T>* weights(Index i) const { return (Input<T>*)scratch_.weights + i * kSpan; }

  float* head_in(const Rows& rows, Index i) const {
    const Index index = range_.first + i;
    return rows[index / group_] + (range_.head * group_ + index % group_) * cache_.head_dim;
  }

  void attend(Index start, Index tokens) {
    const Index key_panels = ceil_div(tokens, kPanel);
    pack_span(start, tokens);
    const Panels keys{scratch_.keys, row_words(), row_words() * kPanel, false};
    multiply<T>(query(0), cache_.head_dim, range_.count, keys, 0, key_panels,
                [this](Index i, Index panel, Floats first, Floats second) {
                  store(scores(i) + panel * kPanel, first);
                  store(scores(i) + panel * kPanel + kLanes, second);
                });
    const Index width = key_panels * kPanel;
    for (Index i = 0; i < range_.count; ++i) raise_peak(i, visible_[i] - start, width);
    for (Index i = 0; i < range_.count; ++i) weigh(i, width);
    const Panels values{scratch_.values, ceil_div(tokens, kPerWord<T>), kValueStride, false};
    multiply<T>(weights(0), kSpan, range_.count, values, 0, value_panels(),
                [this](Index i, Index panel, Floats first, Floats second) {
                  float* sums = result(i) + panel * kPanel;
                  const Floats decay = scratch_.decays[i];
                  store(sums, multiply_add(load(sums), decay, first));
                  store(sums + kLanes, multiply_add(load(sums + kLanes), decay, second));
                });
  }

  void pack_span(Index start, Index tokens) const {
    const Index padded = ceil_div(tokens, kPanel) * kPanel, words = row_words();
    const Index to_value = cache_.value_offset() / kPerWord<T>;
    const Word* keys[kSpan];
    find_keys(start, tokens, keys);
    std::fill(keys + tokens, keys + padded, keys[tokens - 1]);
    // Blocks are scattered, so the processor cannot guess what comes next.
    constexpr Index kAhead = 16, kLineWords = kCacheLineBytes / sizeof(Word);
    for (Index first = 0; first < padded; first += kLanes) {
      Word* panel = scratch_.keys + first / kPanel * words * kPanel;
      pack_half_panel(keys + first, words, panel + first % kPanel);
      for (Index token = first; token < first + kLanes; token += kPerWord<T>) {
        for (Index i = token + kAhead; i < std::min(tokens, token + kAhead + kPerWord<T>); ++i) {
          for (Index k = 0; k < words; k += kLineWords) {
            __builtin_prefetch(keys[i] + k);
            __builtin_prefetch(keys[i] + to_value + k);
          }
        }
        pack_values(keys[token] + to_value, keys[token + kPerWord<T> - 1] + to_value, words,
                    scratch_.values + token / kPerWord<T> * kPanel);
      }
    }
  }

  void find_keys(Index start, Index tokens, const Word** keys) const {
    const Cache cache = cache_;
    const std::int32_t* block = batch_.table(range_.sequence) + start / cache.block_tokens;
    for (Index token = 0, slot = start % cache.block_tokens; token < tokens; slot = 0) {
      const T* key = cache.key<T>(*block++, range_.head, slot);
      for (; slot < cache.block_tokens && token < tokens; ++slot, key += cache.head_dim) {
        keys[token++] = reinterpret_cast<const Word*>(key);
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

  // Hides the keys from `visible` on, and finds how much the sums so far must shrink.
  void raise_peak(Index i, Index visible, Index width) {
    float* row = scores(i);
    std::fill(row + std::clamp<Index>(visible, 0, width), row + width, kMinusInfinity);
    Floats peak = scratch_.peaks[i];
    for (Index k = 0; k < width; k += kLanes) peak = larger(peak, load(row + k));
    peak = reduce(peak, [](Floats a, Floats b) { return larger(a, b); });
    scratch_.decays[i] = power_of_two(scratch_.peaks[i] - peak);
    scratch_.peaks[i] = peak;
  }

  void weigh(Index i, Index width) {
    const float* row = scores(i);
    Input<T>* out = weights(i);
    const Floats peak = scratch_.peaks[i];
    Floats total = scratch_.totals[i] * scratch_.decays[i];
    for (Index k = 0; k < width; k += kLanes) {
      const Floats weight = power_of_two(load(row + k) - peak);
      store(out + k, weight);
      total += weight;
    }
    scratch_.totals[i] = total;
  }

  void write_result(Index i, float* out) const {
    const float scale = 1 / sum(scratch_.totals[i]);
    const float* sums = result(i);
    for (Index d = 0; d < cache_.head_dim; d += kPanel) {
      Words first = load<Words>(sums + d), second = load<Words>(sums + d + kLanes);
      if constexpr (kIsBf16<T>) {
        const Words even = first, odd = second;
        first = shuffle<Zip<1, kLanes, 0>>(even, odd);
        second = shuffle<Zip<1, kLanes, 1>>(even, odd);
      }
      store(out + d, (Floats)first * scale, cache_.head_dim - d);
      store(out + d + kLanes, (Floats)second * scale, cache_.head_dim - d - kLanes);
    }
  }

  const Batch& batch_;
  const Cache cache_;
  const Index group_;
  const QueryRange range_;
  AttentionScratch& scratch_;
  Index visible_[kMaxQueries];  // How many keys each query sees.
};

struct Attention {
  Rows queries;
  Cache cache;
  float scale;
  Rows out;

  void operator()(const Step& step) const { cache.is_bf16 ? run<Bf16>(step) : run<float>(step); }

 private:
  template <class T>
  void run(const Step& step) const {
    const Index group = queries.width / (cache.heads * cache.head_dim);
    const std::vector<QueryRange> ranges = split(step.batch, group);
    step.pool.run(ranges.size(), 1, [&](Index begin, Index end, Index thread) {
      for (Index i = begin; i < end; ++i) {
        AttentionTask<T>(step.batch, cache, group, ranges[i], step.scratch[thread])
            .run(queries, scale, out);
      }
    });
  }

  // Late queries see the most keys, so they go first and the short tasks fill in at the end.
  std::vector<QueryRange> split(const Batch& batch, Index group) const {
    std::vector<QueryRange> ranges;
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
      const Index begin = batch.row_starts[sequence] * group;
      for (Index head = 0; head < cache.heads; ++head) {
        for (Index end = batch.row_starts[sequence + 1] * group; end > begin; end -= kMaxQueries) {
          const Index count = std::min(kMaxQueries, end - begin);
          ranges.push_back({sequence, head, end - count, count});
        }
      }
    }
    return ranges;
  }
};

}  // namespace disagg
