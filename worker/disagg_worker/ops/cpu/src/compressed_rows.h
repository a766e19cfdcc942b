// Writes DeepSeek-V4's caches (window rows, tails and pooled rows), and V3.2's indexer keys.
#pragma once

#include <numeric>

#include "rowwise.h"

namespace disagg {

constexpr Index kMaxRowWidth = 512;  // MAX_ROW_WIDTH in ops/interface.py.

// One of the batch's own rows.
struct Token {
  const Batch& batch;
  const Index sequence, position;

  Token(const Batch& batch, Index row)
      : batch(batch), sequence(batch.sequence_of(row)), position(batch.positions[row]) {}

  Index seen(Index ratio) const { return (position + 1) / ratio; }

  void read(const Cache& cache, Index entry, float* to) const {
    with_type(cache.element, [&](auto zero) {
      convert(cache.row<decltype(zero)>(batch, sequence, 0, entry), to, cache.width);
    });
  }

  void write(const Cache& cache, Index entry, const float* from) const {
    with_type(cache.element, [&](auto zero) {
      convert(from, cache.row<decltype(zero)>(batch, sequence, 0, entry), cache.width);
    });
  }
};

// Turns neighbours among the last features. A direction of -1 turns them back.
inline void turn(float* x, Index width, const Rope& rope, Index position, float direction = 1) {
  x += width - 2 * rope.half;
  for (Index angle = position * rope.half; angle < (position + 1) * rope.half; ++angle, x += 2) {
    const float cos = rope.cos[angle], sin = rope.sin[angle] * direction, even = x[0], odd = x[1];
    x[0] = even * cos - odd * sin;
    x[1] = odd * cos + even * sin;
  }
}

struct CacheRows {
  Rows x;
  Norm norm;
  Rope rope;
  Cache window;
  const float* bias;  // With one, the norm is a LayerNorm.

  void operator()(const Step& step) const {
    step.for_each_row(step.batch.own_rows, [&](Index row) {
      const Token token(step.batch, row);
      float values[kMaxRowWidth];
      if (bias) {
        const float mean = std::accumulate(x[row], x[row] + x.width, 0.0f) / x.width;
        for (Index i = 0; i < x.width; ++i) values[i] = x[row][i] - mean;
        normalize(values, norm, x.width, values);
        add_scaled(bias, 1, x.width, values);
      } else {
        normalize(x[row], norm, x.width, values);
      }
      turn(values, x.width, rope, token.position);
      token.write(window, token.position, values);
    });
  }
};
EXPORT_OPERATION(CacheRows)

struct Compress {
  Rows x;
  Index ratio;
  const float* bias;
  Norm norm;
  Rope rope;
  Cache tail, rows;

  // Pooling reads only the tail, so it is the same wherever a chunk began.
  void operator()(const Step& step) const {
    step.for_each_row(step.batch.own_rows, [&](Index row) {
      const Token token(step.batch, row);
      token.write(tail, token.position, x[row]);
    });
    step.for_each_row(step.batch.own_rows, [&](Index row) {
      const Token token(step.batch, row);
      if ((token.position + 1) % ratio == 0) pool(token);
    });
  }

 private:
  void pool(const Token& token) const {
    const Index width = rows.width;
    float peaks[kMaxRowWidth], totals[kMaxRowWidth] = {}, pooled[kMaxRowWidth] = {};
    std::fill_n(peaks, kMaxRowWidth, -kInfinity);
    for_each_member(token, [&](Index i, Floats, Floats scores) {
      store(peaks + i, larger(load(peaks + i), scores));
    });
    for_each_member(token, [&](Index i, Floats values, Floats scores) {
      const Floats shares = power_of_two((scores - load(peaks + i)) * kLog2E);
      store(totals + i, load(totals + i) + shares);
      store(pooled + i, multiply_add(shares, values, load(pooled + i)));
    });
    for (Index i = 0; i < width; ++i) pooled[i] /= totals[i];
    normalize(pooled, norm, width, pooled);
    turn(pooled, width, rope, token.position + 1 - ratio);
    token.write(rows, token.position / ratio, pooled);
  }

  // Calls body(feature, values, scores) for each vector of each token that is pooled.
  template <class Body>
  void for_each_member(const Token& token, const Body& body) const {
    const Index width = rows.width, half = tail.width / 2;
    const Index first = token.position + 1 - half / width * ratio;
    for (Index member = std::max<Index>(first, 0); member <= token.position; ++member) {
      const Index skipped = (member - first) / ratio * width;
      const float* values = tail.row<float>(token.batch, token.sequence, 0, member) + skipped;
      const float* offsets = bias + member % ratio * half + skipped;
      for (Index i = 0; i < width; i += kLanes) {
        const Floats scores = load(values + half + i, width - i) + load(offsets + i, width - i);
        body(i, load(values + i, width - i), scores);
      }
    }
  }
};
EXPORT_OPERATION(Compress)

}  // namespace disagg
