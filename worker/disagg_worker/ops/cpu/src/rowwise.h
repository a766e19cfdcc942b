// The operations that treat each row by itself: normalizing, adding and moving them.
#pragma once

#include <cmath>

#include "program.h"

namespace disagg {

inline float mean_square(const float* x, Index width) {
  Floats squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const Floats values = load(x + i, width - i);
    squares = multiply_add(values, values, squares);
  }
  return sum(squares) / width;
}

// `out` may be `x`.
inline void normalize(const float* x, const Norm& norm, Index width, float* out, float square) {
  const float scale = 1 / std::sqrt(square + norm.epsilon);
  for (Index i = 0; i < width; i += kLanes) {
    store(out + i, load(x + i, width - i) * scale * load(norm.weight + i, width - i), width - i);
  }
}

inline void normalize(const float* x, const Norm& norm, Index width, float* out) {
  normalize(x, norm, width, out, mean_square(x, width));
}

// to += from * scale
inline void add_scaled(const float* from, float scale, Index width, float* to) {
  for (Index i = 0; i < width; i += kLanes) {
    const Index count = width - i;
    store(to + i, multiply_add(load(from + i, count), splat(scale), load(to + i, count)), count);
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
EXPORT_OPERATION(RmsNorm)

struct QkSquares {
  Rows qkv;
  Index queries, keys;
  Rows out;

  void operator()(const Step& step) const {
    step.for_each_row(qkv.count(step.batch), [&](Index row) {
      out[row][0] = mean_square(qkv[row], queries);
      out[row][1] = mean_square(qkv[row] + queries, keys);
    });
  }
};
EXPORT_OPERATION(QkSquares)

struct QkNorm {
  Rows qkv, squares;
  Norm query_norm, key_norm;
  Index queries, keys, ranks;
  Rows out;

  void operator()(const Step& step) const {
    step.for_each_row(qkv.count(step.batch), [&](Index row) {
      const float* x = qkv[row];
      normalize(x, query_norm, queries, out[row], squares[row][0] / ranks);
      normalize(x + queries, key_norm, keys, out[row] + queries, squares[row][1] / ranks);
      std::copy(x + queries + keys, x + qkv.width, out[row] + queries + keys);
    });
  }
};
EXPORT_OPERATION(QkNorm)

struct Add {
  Rows x, y, out;

  void operator()(const Step& step) const {
    step.for_each_row(x.count(step.batch), [&](Index row) {
      std::copy_n(x[row], x.width, out[row]);
      add_scaled(y[row], 1, x.width, out[row]);
    });
  }
};
EXPORT_OPERATION(Add)

struct CopyColumns {
  Rows x, out;
  Index from, to, width;

  void operator()(const Step& step) const {
    step.for_each_row(x.count(step.batch),
                      [&](Index row) { std::copy_n(x[row] + from, width, out[row] + to); });
  }
};
EXPORT_OPERATION(CopyColumns)

// From one kind of rows to another. From all to all, it picks the batch's feature rows.
struct PickRows {
  Rows x, out;

  void operator()(const Step& step) const {
    const Batch& batch = step.batch;
    step.for_each_row(out.count(batch), [&](Index row) {
      if (const float* source = source_of(batch, row)) {
        std::copy_n(source, x.width, out[row]);
      } else {
        std::fill_n(out[row], x.width, 0.0f);
      }
    });
  }

 private:
  const float* source_of(const Batch& batch, Index row) const {
    if (out.kind == Rows::kOutputs) return x[batch.output_rows[row]];
    if (out.kind == Rows::kOwn) return x[batch.first_own_row + row];
    if (x.kind == Rows::kAll) return x[batch.feature_rows[row]];
    const Index own = row - batch.first_own_row;
    return 0 <= own && own < batch.own_rows ? x[own] : nullptr;
  }
};
EXPORT_OPERATION(PickRows)

}  // namespace disagg
