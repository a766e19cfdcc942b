// Paged causal attention, with the softmax carried from one span of keys to the next.
//
// Spans end at multiples of kSpan in the sequence, and a key has the same lane in any of them, so
// sums depend on neither blocks nor chunks. A key that a query must not see gets the weight 0,
// which changes no sum. Decode runs the same code.
#pragma once

#include "program.h"
#include "span.h"

namespace disagg {

constexpr Index kMaxQueries = 96;  // These share the cost of packing a span.
static_assert(kMaxQueries % kTileRows == 0);

// Some of the queries that read one KV head of one sequence. Query i is head i % group of the
// group, in row i / group of the batch.
struct QueryRange {
  Index sequence, head, first, count;
};

struct Attention {
  Rows queries;
  Cache cache;
  Values values;
  float scale;
  Rows out;

  void operator()(const Step& step) const {
    cache.element == Element::kFloat ? run<float>(step) : run<Bf16>(step);
  }

  Index group() const { return queries.width / (cache.heads * cache.width); }

 private:
  template <class T>
  void run(const Step& step) const;

  std::vector<QueryRange> split(const Batch& batch, Index threads) const {
    std::vector<QueryRange> ranges;
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
      const Index first = batch.row_starts[sequence] * group();
      const Index count = batch.row_starts[sequence + 1] * group() - first;
      for (Index head = 0; head < cache.heads; ++head) {
        cut({sequence, head, first, count}, ceil_div(count, kMaxQueries), ranges);
      }
    }
    // Those of a last round that would leave threads idle are shared out.
    const std::vector<QueryRange> last(ranges.end() - ranges.size() % threads, ranges.end());
    ranges.resize(ranges.size() - last.size());
    for (const QueryRange& range : last) cut(range, threads / last.size(), ranges);
    return ranges;
  }

  // Late queries see the most keys, so they go first and the short tasks fill in at the end.
  static void cut(QueryRange whole, Index pieces, std::vector<QueryRange>& ranges) {
    const Index size = ceil_div(whole.count, pieces * kTileRows) * kTileRows;
    for (Index left = whole.count; left > 0; left -= size) {
      const Index count = std::min(size, left);
      ranges.push_back({whole.sequence, whole.head, whole.first + left - count, count});
    }
  }
};

template <class T>
class AttentionTask {
 public:
  static Index floats_needed(const Attention& op) {
    const Index each = 2 * kSpan + padded(op.values.width) + padded(op.cache.width);
    return Span<T>::words_needed(op.cache, op.values) + kMaxQueries * each;
  }

  AttentionTask(const Batch& batch, const Attention& op, float* memory)
      : batch_(batch),
        op_(op),
        group_(op.group()),
        result_width_(padded(op.values.width)),
        scores_(memory),
        weights_(scores_ + kMaxQueries * kSpan),
        results_(weights_ + kMaxQueries * kSpan),
        queries_(results_ + kMaxQueries * result_width_),
        span_(op.cache, op.values, (Word*)(queries_ + kMaxQueries * padded(op.cache.width))) {}

  void run(QueryRange range) {
    if (attend_together(range)) return;
    // The weight 0 does not hide a value that is not finite. A row by itself never reads one that
    // it must not see, and has the same bits.
    const Index end = range.first + range.count;
    if (range.first / group_ == (end - 1) / group_) return;
    for (; range.first < end; range.first += range.count) {
      range.count = std::min(group_ - range.first % group_, end - range.first);
      attend_together(range);
    }
  }

 private:
  static Index padded(Index width) { return ceil_div(width, kPanel) * kPanel; }

  float* result(Index i) const { return results_ + i * result_width_; }
  float* scores(Index i) const { return scores_ + i * kSpan; }
  Input<T>* query(Index i) const { return (Input<T>*)queries_ + i * op_.cache.width; }
  Input<T>* weights(Index i) const { return (Input<T>*)weights_ + i * kSpan; }

  float* head_in(const Rows& rows, Index width, Index i) const {
    const Index index = range_.first + i;
    return rows[index / group_] + (range_.head * group_ + index % group_) * width;
  }

  // Says whether the results are finite.
  bool attend_together(QueryRange range) {
    range_ = range;
    const Cache& cache = op_.cache;
    const float scale = op_.scale * kLog2E * cache.key_scale;
    for (Index i = 0; i < range.count; ++i) {
      convert(head_in(op_.queries, cache.width, i), query(i), cache.width, scale);
      std::fill_n(result(i), result_width_, 0.0f);
      peaks_[i] = splat(std::numeric_limits<float>::lowest());
      totals_[i] = Floats{};
      ends_[i] = batch_.positions[(range.first + i) / group_] + 1;
      firsts_[i] = cache.retention.first_read(ends_[i] - 1);
    }
    for (Index first = firsts_[0], last = ends_[range.count - 1]; first < last;) {
      const Index start = first - first % kPanel;
      const Index end = std::min(last, first - first % kSpan + kSpan);
      span_.pack(batch_, range.sequence, range.head, start, first, end);
      attend_to_span(start, padded(end - start));
      first = end;
    }
    Floats zeros{};
    for (Index i = 0; i < range.count; ++i) zeros += write_result(i);
    return sum(zeros) == 0;
  }

  void attend_to_span(Index start, Index width) {
    multiply<T>(query(0), op_.cache.width, range_.count, span_.keys(), 0, width / kPanel,
                [this](Index i, Index panel, Floats first, Floats second) {
                  float* to = scores(i) + panel * kPanel;
                  store(to, first);
                  store(to + kLanes, second);
                });
    for (Index i = 0; i < range_.count; ++i) raise_peak(i, start, width);
    for (Index i = 0; i < range_.count; ++i) weigh(i, width);
    multiply<T>(weights(0), kSpan, range_.count, span_.values(), 0, result_width_ / kPanel,
                [this](Index i, Index panel, Floats first, Floats second) {
                  float* sums = result(i) + panel * kPanel;
                  const Floats decay = decays_[i];
                  store(sums, multiply_add(load(sums), decay, first));
                  store(sums + kLanes, multiply_add(load(sums + kLanes), decay, second));
                });
  }

  // Hides the keys that the query must not see, and finds how much the sums so far must shrink.
  void raise_peak(Index i, Index start, Index width) {
    float* row = scores(i);
    std::fill(row, row + std::clamp<Index>(firsts_[i] - start, 0, width), -kInfinity);
    std::fill(row + std::clamp<Index>(ends_[i] - start, 0, width), row + width, -kInfinity);
    Floats peak = peaks_[i];
    for (Index k = 0; k < width; k += kLanes) peak = larger(peak, load(row + k));
    peak = reduce(peak, [](Floats a, Floats b) { return larger(a, b); });
    decays_[i] = power_of_two(peaks_[i] - peak);
    peaks_[i] = peak;
  }

  void weigh(Index i, Index width) {
    const float* row = scores(i);
    Input<T>* out = weights(i);
    const Floats peak = peaks_[i];
    Floats total = totals_[i] * decays_[i];
    for (Index k = 0; k < width; k += kLanes) {
      const Floats weight = power_of_two(load(row + k) - peak);
      store(out + k, weight);
      total += weight;
    }
    totals_[i] = total;
  }

  // Returns zeros if it is finite, and otherwise some NaN.
  Floats write_result(Index i) const {
    const Index width = op_.values.width;
    const float stored = op_.values.offset ? op_.cache.value_scale : op_.cache.key_scale;
    const float scale = stored / sum(totals_[i]);
    const float* sums = result(i);
    float* out = head_in(op_.out, width, i);
    Floats zeros{};
    for (Index d = 0; d < width; d += kPanel) {
      Words first = load<Words>(sums + d), second = load<Words>(sums + d + kLanes);
      zeros += (Floats)first * 0.0f + (Floats)second * 0.0f;
      if constexpr (kIsBf16<T>) {
        const Words even = first, odd = second;
        first = shuffle<Zip<1, kLanes, 0>>(even, odd);
        second = shuffle<Zip<1, kLanes, 1>>(even, odd);
      }
      store(out + d, (Floats)first * scale, width - d);
      store(out + d + kLanes, (Floats)second * scale, width - d - kLanes);
    }
    return zeros;
  }

  const Batch& batch_;
  const Attention op_;
  const Index group_, result_width_;
  float *const scores_, *const weights_, *const results_, *const queries_;  // Sized for float32.
  Span<T> span_;
  QueryRange range_;
  Index firsts_[kMaxQueries], ends_[kMaxQueries];  // The keys that each query sees.
  Floats peaks_[kMaxQueries], totals_[kMaxQueries], decays_[kMaxQueries];
};

template <class T>
void Attention::run(const Step& step) const {
  const Index threads = step.pool.threads(), floats = AttentionTask<T>::floats_needed(*this);
  const std::vector<QueryRange> ranges = split(step.batch, threads);
  float* const memory = step.scratch.reserve<float>(threads * floats);
  step.pool.run(ranges.size(), 1, [&](Index begin, Index end, Index thread) {
    AttentionTask<T> task(step.batch, *this, memory + thread * floats);
    for (Index i = begin; i < end; ++i) task.run(ranges[i]);
  });
}
EXPORT_OPERATION(Attention)

}  // namespace disagg
