// What the operations of one forward pass are given. native.py mirrors the plain structs.
#pragma once

#include <memory>

#include "threads.h"

namespace disagg {

struct Batch {
  Index rows, own_rows, outputs, first_own_row, groups, sequences, table_width;
  const std::int32_t *tokens, *output_rows, *feature_rows, *positions, *row_starts, *block_tables;
  const std::int32_t* adapters;  // Each token's slot, negative for none. Null if no token has one.

  const std::int32_t* table(Index group, Index sequence) const {
    return block_tables + (group * sequences + sequence) * table_width;
  }

  Index sequence_of(Index own_row) const {
    const std::int32_t* ends = row_starts + 1;
    return std::upper_bound(ends, ends + sequences, own_row) - ends;
  }
};

// An activation.
struct Rows {
  enum Kind : Index { kAll, kOwn, kOutputs };

  float* data;
  Index width;
  Kind kind;

  Index count(const Batch& batch) const {
    return kind == kAll ? batch.rows : kind == kOwn ? batch.own_rows : batch.outputs;
  }

  Index token_of(const Batch& batch, Index row) const {
    return kind == kAll ? row : kind == kOwn ? batch.first_own_row + row : batch.output_rows[row];
  }

  float* operator[](Index row) const { return data + row * width; }
};

enum class Element : Index { kNone, kFloat, kBf16, kE4m3, kE2m1, kInt4, kE8m0, kInt8, kFloat16 };

// Calls `body` with a zero of the type that a cache's elements have.
template <class Body>
ALWAYS_INLINE void with_type(Element element, const Body& body) {
  if (element == Element::kFloat) return body(float{});
  if (element == Element::kBf16) return body(Bf16{});
  body(Fp8{});
}

struct Norm {
  const float* weight;  // Null for no normalization.
  float epsilon;
};

struct Rope {
  const float *cos, *sin;  // [position, half]. Null for no rotation.
  Index half;
};

struct Retention {
  Index window, chunked;  // A window of 0 shows everything.

  Index first_read(Index position) const {
    if (window == 0) return 0;
    return chunked ? position - position % window : std::max<Index>(0, position - window + 1);
  }
};

// One slot of the pool: [block, part, head, row in block, width].
struct Cache {
  void* data;
  Index block_stride, heads, block_rows, width;
  Element element;
  Index group;
  Retention retention;
  float key_scale, value_scale;

  Index part_stride() const { return heads * block_rows * width; }

  // In the first part.
  template <class T>
  T* row(const Batch& batch, Index sequence, Index head, Index index) const {
    const Index number = Word(index) / Word(block_rows);  // 64 bits take three times as long.
    const Index block = batch.table(group, sequence)[number];
    const Index in_block = (head - number) * block_rows + index;
    return static_cast<T*>(data) + block * block_stride + in_block * width;
  }
};

// Memory that lasts for one operation. It grows to the most that any has asked for.
class Scratch {
 public:
  // May throw, so it is not for the pool's threads.
  template <class T>
  T* reserve(Index count) {
    const Index lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines > capacity_) {
      lines_.reset(new Line[lines]);
      capacity_ = lines;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(kCacheLineBytes) Line {
    char bytes[kCacheLineBytes];
  };

  std::unique_ptr<Line[]> lines_;
  Index capacity_ = 0;
};

struct Step {
  const Batch& batch;
  ThreadPool& pool;
  Scratch& scratch;
  Scratch& tiles;  // A product's own, for each thread's copy of its input.

  // For light work: a few rows are done sooner than another thread could hear of them.
  template <class Body>
  void for_each_row(Index rows, const Body& body) const {
    constexpr Index kRowsPerItem = 16;
    pool.run(ceil_div(rows, kRowsPerItem), {1, rows}, [&](Index begin, Index end, Index) {
      const Index last = std::min(rows, end * kRowsPerItem);
      for (Index row = begin * kRowsPerItem; row < last; ++row) body(row);
    });
  }
};

}  // namespace disagg
