// Paged causal attention. Each span of keys gets a softmax of its own, and the spans are then
// folded together from the first to the last.
//
// Spans end at multiples of kSpan in the sequence, and a key has the same lane in any of them, so
// sums depend on neither blocks nor chunks, nor on which thread took a span. A key that a query
// must not see gets the weight 0, which changes no sum. Decode runs the same code.
#pragma once

#include <cmath>

#include "attention_plan.h"
#include "program.h"

namespace disagg {

struct Attention {
  Rows queries;
  Cache cache;
  Values values;
  float scale;
  Rows out;
  const float* sinks;  // May be null.

  void operator()(const Step& step) const {
    cache.element == Element::kFloat ? run<float>(step) : run<Bf16>(step);
  }

  Index group() const { return queries.width / (cache.heads * cache.width); }

  // Of one query's state: its peak, its total weight, and its weighted sum of values.
  Index state_vectors() const { return 2 + round_up(values.width, kPanel) / kLanes; }

 private:
  template <class T>
  void run(const Step& step) const;
};

constexpr float kNoPeak = std::numeric_limits<float>::lowest();

// Adds a later span to a query's state. The span's sums come in pairs, `stride` vectors apart.
ALWAYS_INLINE void fold(Floats peak, Floats total, const Floats* sums, Index stride, Floats* state,
                        Index vectors) {
  const Floats old_peak = state[0], new_peak = larger(old_peak, peak), one = splat(1);
  const Floats shrink = power_of_two((old_peak > peak ? peak : old_peak) - new_peak);
  const Floats decay = old_peak > peak ? one : shrink, gain = old_peak > peak ? shrink : one;
  state[0] = new_peak;
  state[1] = multiply_add(state[1], decay, total * gain);
  for (Index i = 2; i < vectors; i += 2, sums += stride) {
    state[i] = multiply_add(state[i], decay, sums[0] * gain);
    state[i + 1] = multiply_add(state[i + 1], decay, sums[1] * gain);
  }
}

// One thread's part in an attention.
template <class T>
class Attender {
 public:
  static Index vectors_needed(const Attention& op) {
    const Index words = Tiles<float>::size_of(kMaxQueries, op.cache.width) +
                        Span<T>::words_needed(op.cache, op.values);
    return (kMaxQueries + kTileRows) * op.state_vectors() + ceil_div(words, kLanes);
  }

  Attender(const Batch& batch, const Attention& op, Floats* memory)
      : batch_(batch),
        op_(op),
        group_(op.group()),
        vectors_(op.state_vectors()),
        states_(memory),
        sums_(states_ + kMaxQueries * vectors_),
        query_memory_((Word*)(sums_ + kTileRows * vectors_)),
        span_(batch, op.cache, op.values,
              query_memory_ + Tiles<float>::size_of(kMaxQueries, op.cache.width)) {}

  // `next` is what this thread will probably read afterwards.
  void run(AttentionTask task, Stretch next) {
    attend(task, next, states_);
    if (write_results()) return;
    // The weight 0 does not hide a value that is not finite. A row by itself never reads one that
    // it must not see, and has the same bits.
    QueryRange& range = task.queries;
    const Index end = range.first + range.count;
    if (range.first / group_ == (end - 1) / group_) return;
    for (; range.first < end; range.first += range.count) {
      range.count = std::min(group_ - range.first % group_, end - range.first);
      attend(whole_task(batch_, op_.cache, group_, range), next, states_);
      write_results();
    }
  }

  // Leaves the state of the task's one span among `parts`. Whoever ends the last one folds them.
  void run_part(const AttentionTask& task, Stretch next, Floats* parts) {
    Split& split = *task.split;
    const Index count = task.queries.count, index = task.first / kSpan - split.first_span;
    parts += split.first_state * vectors_;
    attend(task, next, parts + index * count * vectors_);
    if (++split.finished < split.spans) return;
    clear(states_);
    for (Index span = 0; span < split.spans; ++span) {
      for (Index i = 0; i < count; ++i, parts += vectors_) {
        fold(parts[0], parts[1], parts + 2, 2, states_ + i * vectors_, vectors_);
      }
    }
    write_results();
  }

 private:
  float* head_in(const Rows& rows, Index width, Index i) const {
    return rows[places_[i].row] + places_[i].head * width;
  }

  void take(QueryRange range) {
    if (range == std::exchange(range_, range)) return;
    Index row = range.first / group_, member = range.first - row * group_;
    for (Index i = 0; i < range.count; ++i) {
      const Index position = batch_.positions[row];
      const Index first = op_.cache.retention.first_read(position);
      places_[i] = {row, range.head * group_ + member, first, position + 1};
      if (++member == group_) member = 0, ++row;
    }
    queries_ = {query_memory_, range.count, op_.cache.width};
    queries_.fill([this](Index i) { return head_in(op_.queries, op_.cache.width, i); },
                  op_.scale * kLog2E * op_.cache.key_scale);
  }

  void clear(Floats* states) const {
    for (Index i = 0; i < range_.count; ++i, states += vectors_) {
      states[0] = splat(kNoPeak);
      std::fill_n(states + 1, vectors_ - 1, Floats{});
    }
  }

  void attend(const AttentionTask& task, Stretch after, Floats* states) {
    take(task.queries);
    clear(states);
    for (Stretch stretch = task.stretch_from(task.first); stretch.first < task.end;) {
      const Stretch next = task.stretch_from(stretch.end);
      const Index start = stretch.first - stretch.first % kPanel;
      span_.open(start, stretch, next.first < task.end ? next : after);
      const Panels keys = span_.pack_keys();
      Panels values{};
      queries_.for_each([&](Index top, Index height, const Input<T>* tile) {
        const Index tokens = std::min(stretch.end, places_[top + height - 1].end) - start;
        if (tokens <= 0) return;
        Floats scores[kTileRows * kSpan / kLanes], peaks[kTileRows], totals[kTileRows];
        alignas(kCacheLineBytes) Input<T> weights[kTileRows * kSpan];
        product(tile, height, keys, ceil_div(tokens, kPanel), scores);
        find_peaks(top, height, start, tokens, scores, peaks);
        weigh(height, tokens, scores, peaks, weights, totals);
        if (!values.words) values = span_.pack_values(queries_.count() == 1);
        values.steps = ceil_div(tokens, kPerWord<T>);
        const Index vectors = vectors_;
        product(weights, height, values, vectors / 2 - 1, sums_);
        for (Index row = 0; row < height; ++row) {
          Floats* const state = states + (top + row) * vectors;
          fold(peaks[row], totals[row], sums_ + 2 * row, 2 * height, state, vectors);
        }
      });
      stretch = next;
    }
  }

  // Few queries wait for memory, so the next stretch is fetched meanwhile.
  void product(const Input<T>* tile, Index height, Panels panels, Index count, Floats* out) {
    constexpr Index kFew = 4;
    if (kTileRows <= kFew || height <= kFew) {
      return multiply_cached<T, kFew>(tile, height, panels, count, span_.fetcher, out);
    }
    Prefetch none{(const char*)out, 0};
    multiply_cached<T, kTileRows>(tile, height, panels, count, none, out);
  }

  // Scores are [panel][row][2]. Those that a query must not see are hidden first.
  void find_peaks(Index top, Index height, Index start, Index tokens, Floats* scores,
                  Floats* peaks) {
    const Index panels = ceil_div(tokens, kPanel), stride = 2 * height;
    for (Index row = 0; row < height; ++row) {
      span_.fetcher.step();
      const Place& place = places_[top + row];
      Floats* const own = scores + 2 * row;
      if (place.first > start || place.end < start + panels * kPanel) {
        hide(own, stride, panels, place.first - start, place.end - start);
      }
      Floats peak = splat(kNoPeak);
      for (Index p = 0; p < panels; ++p) {
        peak = larger(peak, larger(own[p * stride], own[p * stride + 1]));
      }
      peaks[row] = reduce(peak, [](Floats a, Floats b) { return larger(a, b); });
    }
  }

  // The weights are a tile, for the product with the values.
  static void weigh(Index height, Index tokens, const Floats* scores, const Floats* peaks,
                    Input<T>* weights, Floats* totals) {
    for (Index row = 0; row < height; ++row) {
      const Floats *pair = scores + 2 * row, peak = peaks[row];
      Floats total{};
      for (Index k = 0; k < tokens; k += kPanel, pair += 2 * height) {
        Input<T>* const to = weights + place_in_tile(height, k) + row * kRun;
        const Floats first = power_of_two<Input<T>>(pair[0] - peak);
        const Floats second = power_of_two<Input<T>>(pair[1] - peak);
        store(to, first);
        store(to + kLanes, second);
        total += first + second;
      }
      totals[row] = total;
    }
  }

  // Hides the scores of all keys but [first, end).
  static void hide(Floats* scores, Index stride, Index panels, Index first, Index end) {
    Floats keys;
    UNROLL for (Index lane = 0; lane < kLanes; ++lane) keys[lane] = lane;
    const Floats low = splat(first), high = splat(end), hidden = splat(-kInfinity);
    for (Index i = 0; i < 2 * panels; ++i, keys += float(kLanes)) {
      Floats& vector = scores[i / 2 * stride + i % 2];
      vector = keys < low ? hidden : vector;
      vector = keys < high ? vector : hidden;
    }
  }

  // Says whether they are finite.
  bool write_results() const {
    const Index width = op_.values.width;
    const float stored = op_.values.offset ? op_.cache.value_scale : op_.cache.key_scale;
    Floats zeros{};
    for (Index i = 0; i < range_.count; ++i) {
      const Floats *state = states_ + i * vectors_, *sums = state + 2;
      float total = sum(state[1]);
      if (op_.sinks) total += std::exp2(op_.sinks[places_[i].head] * kLog2E - state[0][0]);
      const float scale = stored / total;
      float* out = head_in(op_.out, width, i);
      for (Index d = 0; d < width; d += kPanel, sums += 2) {
        Words first = (Words)sums[0], second = (Words)sums[1];
        zeros += sums[0] * 0.0f + sums[1] * 0.0f;
        if constexpr (kIsBf16<T>) {
          const Words even = first, odd = second;
          first = shuffle<Zip<1, kLanes, 0>>(even, odd);
          second = shuffle<Zip<1, kLanes, 1>>(even, odd);
        }
        store(out + d, (Floats)first * scale, width - d);
        store(out + d + kLanes, (Floats)second * scale, width - d - kLanes);
      }
    }
    return sum(zeros) == 0;
  }

  // Where a query is in the batch, and the keys that it sees.
  struct Place {
    Index row, head, first, end;
  };

  const Batch& batch_;
  const Attention op_;
  const Index group_, vectors_;
  Floats *const states_, *const sums_;
  Word* const query_memory_;
  Span<T> span_;
  QueryRange range_{};
  Tiles<Input<T>> queries_;
  Place places_[kMaxQueries];
};

template <class T>
void Attention::run(const Step& step) const {
  static_assert(std::is_trivially_destructible_v<Attender<T>>);
  const Index threads = step.pool.threads(), state_bytes = state_vectors() * sizeof(Floats);
  const AttentionPlan plan(step.batch, cache, group(), threads, state_bytes);
  // An attender lasts from one claim to the next, with what it has fetched.
  const Index heading = round_up(sizeof(Attender<T>), kCacheLineBytes) / sizeof(Floats);
  const Index line = kCacheLineBytes / sizeof(Floats);
  const Index each = heading + round_up(Attender<T>::vectors_needed(*this), line);
  const Index shared = plan.states * state_vectors();
  Floats* const memory = step.scratch.reserve<Floats>(threads * each + shared);
  std::vector<Attender<T>*> attenders(threads);
  const Index count = plan.tasks.size();
  step.pool.run(count, {1, 1}, [&](Index begin, Index end, Index thread) {
    Floats* const own = memory + thread * each;
    Attender<T>*& attender = attenders[thread];
    if (!attender) attender = new (own) Attender<T>(step.batch, *this, own + heading);
    for (Index i = begin; i < end; ++i) {
      const AttentionTask &task = plan.tasks[i], &after = plan.tasks[std::min(i + 1, count - 1)];
      const Stretch next = i + 1 < count ? after.stretch_from(after.first) : Stretch{};
      if (task.split) {
        attender->run_part(task, next, memory + threads * each);
      } else {
        attender->run(task, next);
      }
    }
  });
}
EXPORT_OPERATION(Attention)

}  // namespace disagg
