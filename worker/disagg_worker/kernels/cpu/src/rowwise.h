// The operations that treat each row by itself: normalization, rotation, and picking rows.
#pragma once

#include <cmath>

#include "step.h"

namespace disagg {

constexpr Index kMaxHeadDim = 256;

inline void normalize(const float* x, const Norm& norm, Index width, float* out) {
  Floats squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const Floats values = load(x + i, width - i);
    squares = multiply_add(values, values, squares);
  }
  const float scale = 1 / std::sqrt(sum(squares) / width + norm.epsilon);
  for (Index i = 0; i < width; i += kLanes) {
    store(out + i, load(x + i, width - i) * scale * load(norm.weight + i, width - i), width - i);
  }
}

struct RmsNorm {
  Rows x;
  Norm norm;
  Rows out;

  void operator()(const Step& step) const {
    step.for_each_row(x.count(step.batch),
                      [&](Index row) { normalize(x[row], norm, x.width, out[row]); });
  }
};

struct SelectOutputs {
  Rows x, out;

  void operator()(const Step& step) const {
    step.for_each_row(step.batch.outputs, [&](Index row) {
      std::copy_n(x[step.batch.output_rows[row]], x.width, out[row]);
    });
  }
};

struct RopeAndCache {
  Rows qkv;
  const float *cos, *sin;
  Index positions;
  Norm query_norm, key_norm;
  Cache cache;
  Rows queries;

  void operator()(const Step& step) const {
    step.for_each_row(step.batch.rows, [&](Index row) {
      cache.is_bf16 ? run<Bf16>(step.batch, row) : run<float>(step.batch, row);
    });
  }

 private:
  template <class T>
  void run(const Batch& batch, Index row) const {
    const Index position = batch.positions[row], dim = cache.head_dim;
    for (Index i = 0; i < queries.width; i += dim) {
      rotate(qkv[row] + i, query_norm, position, queries[row] + i);
    }
    const std::int32_t* ends = batch.row_starts + 1;
    const Index sequence = std::upper_bound(ends, ends + batch.sequences, row) - ends;
    const Index block = batch.table(sequence)[position / cache.block_tokens];
    for (Index head = 0; head < cache.heads; ++head) {
      const float* key = qkv[row] + queries.width + head * dim;
      T* slot = cache.key<T>(block, head, position % cache.block_tokens);
      rotate(key, key_norm, position, slot);
      convert(key + cache.heads * dim, slot + cache.value_offset(), dim);
    }
  }

  template <class T>
  void rotate(const float* head, const Norm& norm, Index position, T* out) const {
    float normalized[kMaxHeadDim];
    if (norm.weight) {
      normalize(head, norm, cache.head_dim, normalized);
      head = normalized;
    }
    const Index half = cache.head_dim / 2;
    for (Index i = 0; i < half; i += kLanes) {
      const Index count = half - i, angle = position * half + i;
      const Floats c = load(cos + angle, count), s = load(sin + angle, count);
      const Floats low = load(head + i, count), high = load(head + half + i, count);
      store(out + i, low * c - high * s, count);
      store(out + half + i, high * c + low * s, count);
    }
  }
};

}  // namespace disagg
