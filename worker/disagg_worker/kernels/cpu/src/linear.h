// Packed weights: packing them, multiplying by them, and looking up their rows.
#pragma once

#include "panels.h"
#include "step.h"

namespace disagg {

inline Index steps_of(const Matrix& matrix) { return matrix.columns / (matrix.is_bf16 ? 2 : 1); }
inline Index panels_of(const Matrix& matrix) {
  return ceil_div(matrix.rows, matrix.gated ? kLanes : kPanel);
}

// The last row also fills the rest of its panel. `up` is read only for a gated matrix.
inline void pack(const Matrix& matrix, const Word* weight, const Word* up) {
  const Index steps = steps_of(matrix);
  for (Index panel = 0; panel < panels_of(matrix); ++panel) {
    for (Index half = 0; half < 2; ++half) {
      const Word* source = matrix.gated && half ? up : weight;
      const Index first = (matrix.gated ? panel : 2 * panel + half) * kLanes;
      const Word* rows[kLanes];
      for (Index i = 0; i < kLanes; ++i) {
        rows[i] = source + std::min(first + i, matrix.rows - 1) * steps;
      }
      pack_half_panel(rows, steps, matrix.words + panel * steps * kPanel + half * kLanes);
    }
  }
}

struct Embed {
  Matrix table;
  Rows out;

  void operator()(const Step& step) const {
    const Index steps = steps_of(table);
    step.for_each_row(step.batch.rows, [&](Index row) {
      const Index token = step.batch.tokens[row];
      const Word* words = table.words + token / kPanel * steps * kPanel + token % kPanel;
      for (Index k = 0; k < steps; ++k) {
        const Word word = words[k * kPanel], halves[] = {word << 16, word & 0xffff0000u};
        if (table.is_bf16) {
          std::memcpy(out[row] + 2 * k, halves, sizeof halves);
        } else {
          std::memcpy(out[row] + k, &word, sizeof word);
        }
      }
    });
  }
};

struct Linear {
  Rows x;
  Matrix weight;
  const float* bias;  // May be null, as may `add.data`.
  Rows add;
  Rows scratch;  // As large as x.
  Rows out;

  void operator()(const Step& step) const {
    if (x.count(step.batch) == 0) return;
    weight.is_bf16 ? run<Bf16>(step) : run<float>(step);
  }

 private:
  template <class T>
  void run(const Step& step) const {
    // A block of rows stays in the second-level cache while the weights stream past it.
    constexpr Index kBlockBytes = 192 << 10;
    const Input<T>* input = narrowed<Input<T>>(step);
    const Index rows = x.count(step.batch), panel_count = panels_of(weight);
    const Index tiles = std::max<Index>(kBlockBytes / (kTileRows * x.width * sizeof *input), 4);
    const Index blocks = ceil_div(rows, tiles * kTileRows);
    const Index block_rows = ceil_div(rows, blocks * kTileRows) * kTileRows;
    const Panels panels{weight.words, steps_of(weight), steps_of(weight) * kPanel, true};
    step.pool.run(blocks * panel_count, panel_count, [&](Index begin, Index end, Index) {
      while (begin < end) {
        const Index top = begin / panel_count * block_rows, left = begin % panel_count;
        const Index right = std::min(panel_count, left + end - begin);
        multiply<T>(input + top * x.width, x.width, std::min(block_rows, rows - top), panels, left,
                    right, [&](Index row, Index panel, Floats first, Floats second) {
                      finish(top + row, panel, first, second);
                    });
        begin += right - left;
      }
    });
  }

  template <class T>
  const T* narrowed(const Step& step) const {
    if constexpr (kIsBf16<T>) {
      T* rows = reinterpret_cast<T*>(scratch.data);
      step.for_each_row(x.count(step.batch),
                        [&](Index row) { convert(x[row], rows + row * x.width, x.width); });
      return rows;
    } else {
      return x.data;
    }
  }

  ALWAYS_INLINE void finish(Index row, Index panel, Floats first, Floats second) const {
    if (weight.gated) {
      const Index column = panel * kLanes, count = out.width - column;
      if (bias) {
        first += load(bias + column, count);
        second += load(bias + out.width + column, count);
      }
      store(out[row] + column, silu(first) * second, count);
    } else {
      write(row, panel * kPanel, first);
      write(row, panel * kPanel + kLanes, second);
    }
  }

  ALWAYS_INLINE void write(Index row, Index column, Floats sums) const {
    const Index count = out.width - column;
    if (bias) sums += load(bias + column, count);
    if (add.data) sums += load(add[row] + column, count);
    store(out[row] + column, sums, count);
  }
};

}  // namespace disagg
