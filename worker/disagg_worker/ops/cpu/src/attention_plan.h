// Divides a batch's attention into tasks for threads. No result depends on how it is divided.
#pragma once

#include <deque>
#include <numeric>

#include "span.h"

namespace disagg {

constexpr Index kMaxQueries = 96;  // These share the cost of packing a span.
static_assert(kMaxQueries % kTileRows == 0);

// Some of the queries that read one KV head of one sequence. Query i is head i % group of the
// group, in row i / group of the batch.
struct QueryRange {
  Index sequence, head, first, count;

  bool operator==(const QueryRange& other) const {
    return !std::memcmp(this, &other, sizeof other);
  }
};

// What the tasks share that each take one span for the same queries.
struct Split {
  Index first_span, spans, first_state;
  std::atomic<Index> finished;
};

struct AttentionTask {
  QueryRange queries;
  Index first, end;  // Of the keys.
  Split* split;      // Null if they are all that the queries see.

  Index spans() const { return ceil_div(end, kSpan) - first / kSpan; }

  Stretch stretch_from(Index key) const {
    return {queries.sequence, queries.head, key, std::min(end, key - key % kSpan + kSpan)};
  }
};

inline AttentionTask whole_task(const Batch& batch, const Cache& cache, Word group,
                                QueryRange range) {
  const Index first = batch.positions[Word(range.first) / group];
  const Index last = batch.positions[Word(range.first + range.count - 1) / group];
  return {range, cache.retention.first_read(first), last + 1, nullptr};
}

class AttentionPlan {
 public:
  AttentionPlan(const Batch& batch, const Cache& cache, Index group, Index threads,
                Index state_bytes) {
    std::vector<AttentionTask> wholes = by_queries(batch, cache, group, threads);
    Index spans = 0;
    for (const AttentionTask& whole : wholes) spans += whole.spans();
    for (auto begin = wholes.begin(), end = begin; begin != wholes.end(); begin = end) {
      const Index sequence = begin->queries.sequence, own = begin->spans();
      while (end != wholes.end() && end->queries.sequence == sequence) ++end;
      // Several rows would need a second try where a value is not finite.
      const bool is_one_row = batch.row_starts[sequence + 1] - batch.row_starts[sequence] == 1;
      const bool is_long = threads > 1 && own > 1 && own * threads * kTasksForEachThread > spans;
      const bool fits = (states + own * group * cache.heads) * state_bytes <= kMaxStateBytes;
      if (is_one_row && is_long && fits) {
        split_by_span(&*begin, end - begin);
      } else {
        tasks.insert(tasks.end(), begin, end);
      }
    }
  }

  std::vector<AttentionTask> tasks;
  Index states = 0;  // That split tasks leave: one for each query and span.

 private:
  // With this many, threads end at about the same time.
  static constexpr Index kTasksForEachThread = 8;
  static constexpr Index kMaxStateBytes = 32 << 20;

  // Late queries see the most keys, so they go first and the short tasks fill in at the end.
  static std::vector<AttentionTask> by_queries(const Batch& batch, const Cache& cache, Index group,
                                               Index threads) {
    const Index heads = batch.sequences * cache.heads;
    const bool are_few = heads < kTasksForEachThread * threads;
    const Index least_pieces = are_few ? threads / std::gcd(threads, heads) : 1;
    std::vector<AttentionTask> wholes;
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
      const Index first = batch.row_starts[sequence] * group;
      const Index count = batch.row_starts[sequence + 1] * group - first;
      const Index pieces = std::max(least_pieces, ceil_div(count, kMaxQueries));
      const Index size = ceil_div(count, pieces * kTileRows) * kTileRows;
      for (Index head = 0; head < cache.heads; ++head) {
        for (Index left = count; left > 0; left -= size) {
          const Index taken = std::min(size, left);
          const QueryRange range{sequence, head, first + left - taken, taken};
          wholes.push_back(whole_task(batch, cache, group, range));
        }
      }
    }
    return wholes;
  }

  // A span's heads follow one another, as they do in memory.
  void split_by_span(AttentionTask* wholes, Index count) {
    for (AttentionTask* whole = wholes; whole != wholes + count; ++whole) {
      Split& split = *(whole->split = &splits_.emplace_back());
      split.first_span = whole->first / kSpan, split.spans = whole->spans();
      split.first_state = std::exchange(states, states + split.spans * whole->queries.count);
    }
    for (Index first = wholes->first; first < wholes->end; first = tasks.back().end) {
      const Index end = wholes->stretch_from(first).end;
      for (Index i = 0; i < count; ++i) {
        tasks.push_back({wholes[i].queries, first, end, wholes[i].split});
      }
    }
  }

  std::deque<Split> splits_;
};

}  // namespace disagg
