// What the operations of one forward pass are given. native.py mirrors the plain structs.
#pragma once

#include "threads.h"

namespace disagg {

struct Batch {
  Index rows, sequences, table_width, outputs;
  const std::int32_t *tokens, *positions, *row_starts, *block_tables, *output_rows;

  const std::int32_t* table(Index sequence) const { return block_tables + sequence * table_width; }
};

// An activation: a row for each of the batch's tokens or, if `selected`, for each of its outputs.
struct Rows {
  float* data;
  Index width, selected;

  Index count(const Batch& batch) const { return selected ? batch.outputs : batch.rows; }
  float* operator[](Index row) const { return data + row * width; }
};

// A weight in panels. A gated one has the gate in each panel's first vector and up in its second.
struct Matrix {
  Word* words;
  Index rows, columns, is_bf16, gated;
};

struct Norm {
  const float* weight;  // Null for no normalization.
  float epsilon;
};

// One layer of the pool: [block, key or value, head, token in block, head dimension].
struct Cache {
  void* data;
  Index blocks, block_stride, heads, block_tokens, head_dim, is_bf16;

  Index value_offset() const { return heads * block_tokens * head_dim; }

  template <class T>
  T* key(Index block, Index head, Index slot) const {
    return static_cast<T*>(data) + block * block_stride + (head * block_tokens + slot) * head_dim;
  }
};

struct AttentionScratch;

struct Step {
  const Batch& batch;
  ThreadPool& pool;
  AttentionScratch* scratch;  // One for each thread.

  // For light work: a few rows are done sooner than another thread could hear of them.
  template <class Body>
  void for_each_row(Index rows, const Body& body) const {
    constexpr Index kRowsPerItem = 8;
    pool.run(ceil_div(rows, kRowsPerItem), rows, [&](Index begin, Index end, Index) {
      const Index last = std::min(rows, end * kRowsPerItem);
      for (Index row = begin * kRowsPerItem; row < last; ++row) body(row);
    });
  }
};

}  // namespace disagg
