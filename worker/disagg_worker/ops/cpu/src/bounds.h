// The checks that a batch must pass. Python records each once, however many operations need it.
#pragma once

#include "program.h"

namespace disagg {

inline bool within(const std::int32_t* values, Index count, Index limit) {
  return std::all_of(values, values + count, [=](Index v) { return 0 <= v && v < limit; });
}

// A program's first check.
struct ShapeBound {
  Index max_rows, max_outputs;

  const char* check(const Batch& batch) const {
    constexpr Index kAny = std::numeric_limits<std::int32_t>::max();
    if (batch.rows > max_rows) return "the batch has more rows than max_rows";
    if (batch.outputs > max_outputs) return "the batch has more outputs than max_outputs";
    if (batch.first_own_row < 0 || batch.first_own_row > batch.rows - batch.own_rows) {
      return "the own rows are not among the batch's";
    }
    if (!within(batch.tokens, batch.rows, kAny)) return "a token is outside the vocabulary";
    if (!within(batch.positions, batch.own_rows, kAny)) return "a position is negative";
    if (!within(batch.output_rows, batch.outputs, batch.rows)) return "an output is not a row";
    const std::int32_t *starts = batch.row_starts, *last = starts + batch.sequences;
    if (*starts != 0 || *last != batch.own_rows ||
        std::adjacent_find(starts, last + 1, std::greater_equal<>()) != last + 1) {
      return "row_starts must give each sequence a row, and each row a sequence";
    }
    for (; starts != last; ++starts) {
      for (Index row = starts[0] + 1; row < starts[1]; ++row) {
        if (batch.positions[row] != batch.positions[row - 1] + 1) return "positions have a gap";
      }
    }
    return nullptr;
  }
};
EXPORT_OPERATION(ShapeBound)

struct Bound {
  enum Subject : Index { kTokens, kPositions, kKeptRows, kFeatureRows, kOthersRows };

  Subject subject;
  Index limit;

  const char* check(const Batch& batch) const {
    switch (subject) {
      case kTokens:
        if (within(batch.tokens, batch.rows, limit)) return nullptr;
        return "a token is outside the vocabulary";
      case kPositions:
        if (within(batch.positions, batch.own_rows, limit)) return nullptr;
        return "a position is outside the rope or the query scales";
      case kKeptRows:
        return batch.rows <= limit ? nullptr : "the batch has more rows than the features hold";
      case kFeatureRows:
        if (within(batch.feature_rows, batch.rows, limit)) return nullptr;
        return "a feature row is outside the features";
      default:
        if (batch.rows - batch.own_rows <= limit) return nullptr;
        return "the batch has other ranks' rows, and the model attends to them all";
    }
  }
};
EXPORT_OPERATION(Bound)

// Every block that a row reads or writes is in the pool.
struct TableBound {
  Index group, blocks, block_tokens;
  Retention retention;

  const char* check(const Batch& batch) const {
    if (group >= batch.groups) return "the batch has no block table for a group of caches";
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
      const Index start = batch.positions[batch.row_starts[sequence]];
      const Index first = retention.first_read(start) / block_tokens;
      const Index end = batch.positions[batch.row_starts[sequence + 1] - 1] / block_tokens + 1;
      if (end > batch.table_width ||
          !within(batch.table(group, sequence) + first, end - first, blocks)) {
        return "a block table is too short, or names a block outside the pool";
      }
    }
    return nullptr;
  }
};
EXPORT_OPERATION(TableBound)

}  // namespace disagg
