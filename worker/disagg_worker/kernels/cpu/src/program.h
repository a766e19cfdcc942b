// A recorded forward pass. It checks each batch first, so that no operation leaves its memory.
#pragma once

#include <functional>
#include <memory>

#include "attention.h"
#include "linear.h"

namespace disagg {

class Program {
 public:
  Program(Index threads, Index max_rows, Index max_outputs)
      : max_rows_(max_rows), max_outputs_(max_outputs), scratch_(new AttentionScratch[threads]) {
    pool_.start(threads);
  }

  template <class Operation>
  void add(const Operation& operation) {
    if constexpr (std::is_same_v<Operation, Embed>) {
      tokens_ = std::min(tokens_, operation.table.rows);
    }
    if constexpr (std::is_same_v<Operation, RopeAndCache>) {
      positions_ = std::min(positions_, operation.positions);
    }
    if constexpr (std::is_same_v<Operation, RopeAndCache> || std::is_same_v<Operation, Attention>) {
      blocks_ = std::min(blocks_, operation.cache.blocks);
      block_tokens_ = std::min(block_tokens_, operation.cache.block_tokens);
    }
    operations_.emplace_back(operation);
  }

  // What is wrong with the batch, or null.
  const char* check(const Batch& batch) const {
    if (batch.rows > max_rows_) return "the batch has more rows than max_rows";
    if (batch.outputs > max_outputs_) return "the batch has more outputs than max_outputs";
    if (!within(batch.tokens, batch.rows, tokens_)) return "a token is outside the vocabulary";
    if (!within(batch.positions, batch.rows, positions_)) return "a position is outside the rope";
    if (!within(batch.output_rows, batch.outputs, batch.rows)) return "an output is not a row";
    const std::int32_t *starts = batch.row_starts, *last = starts + batch.sequences;
    if (*starts != 0 || *last != batch.rows ||
        std::adjacent_find(starts, last + 1, std::greater_equal<>()) != last + 1) {
      return "row_starts must give each sequence a row, and each row a sequence";
    }
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
      if (const char* problem = check_sequence(batch, sequence)) return problem;
    }
    return nullptr;
  }

  void run(const Batch& batch) {
    const Step step{batch, pool_, scratch_.get()};
    for (const auto& operation : operations_) operation(step);
  }

 private:
  static constexpr Index kNoLimit = std::numeric_limits<std::int32_t>::max();

  static bool within(const std::int32_t* values, Index count, Index limit) {
    return std::all_of(values, values + count, [=](Index v) { return 0 <= v && v < limit; });
  }

  const char* check_sequence(const Batch& batch, Index sequence) const {
    const Index begin = batch.row_starts[sequence], end = batch.row_starts[sequence + 1];
    for (Index row = begin + 1; row < end; ++row) {
      if (batch.positions[row] != batch.positions[row - 1] + 1) return "positions have a gap";
    }
    const Index needed = batch.positions[end - 1] / block_tokens_ + 1;
    if (needed > batch.table_width || !within(batch.table(sequence), needed, blocks_)) {
      return "a block table is too short, or names a block outside the pool";
    }
    return nullptr;
  }

  const Index max_rows_, max_outputs_;
  Index tokens_ = kNoLimit, positions_ = kNoLimit, blocks_ = kNoLimit, block_tokens_ = kNoLimit;
  std::vector<std::function<void(const Step&)>> operations_;
  std::unique_ptr<AttentionScratch[]> scratch_;
  ThreadPool pool_;
};

}  // namespace disagg
