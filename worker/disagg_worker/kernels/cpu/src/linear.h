// Multiplying by packed weights, and looking up their rows.
#pragma once

#include "quantized.h"

namespace disagg {

struct Embed {
  Matrix table;
  Index first;
  Rows out;

  void operator()(const Step& step) const {
    const Index steps = table.row_bytes() / sizeof(Word);
    step.for_each_row(step.batch.rows, [&](Index row) {
      const Index token = step.batch.tokens[row] - first;
      if (token < 0 || token >= table.rows) return (void)std::fill_n(out[row], out.width, 0.0f);
      const Word* words = (const Word*)table.panel(0, token / kPanel) + token % kPanel;
      for (Index k = 0; k < steps; ++k) {
        const Word word = words[k * kPanel], halves[] = {word << 16, word & 0xffff0000u};
        if (table.element == Element::kBf16) {
          std::memcpy(out[row] + 2 * k, halves, sizeof halves);
        } else {
          std::memcpy(out[row] + k, &word, sizeof word);
        }
      }
    });
  }
};
EXPORT_OPERATION(Embed)

// Some rows times one of a matrix's weights. `head` says which of their features go in and out.
struct Product {
  Index weight, head, first_row, rows;
};

// Multiplies each of a row's `heads` parts by its own weight.
struct Linear {
  Rows x;
  Matrix weight;
  Index heads;
  const float* bias;  // May be null, as may `add.data`.
  float limit;
  Rows add, out;

  void operator()(const Step& step) const {
    const Index rows = x.count(step.batch);
    std::vector<Product> products;
    for (Index head = 0; head < heads; ++head) plan({head, head, 0, rows}, products);
    run(step, rows, products);
  }

  // A block of rows stays in the second-level cache while the weights stream past it.
  void plan(Product whole, std::vector<Product>& products) const {
    if (whole.rows == 0) return;
    constexpr Index kBlockBytes = 192 << 10;
    const Index row_bytes = weight.columns * (narrows() ? sizeof(Bf16) : sizeof(float));
    Index most = std::max<Index>(kBlockBytes / (kTileRows * row_bytes), 4) * kTileRows;
    if (weight.quantized()) most = std::clamp(most, kSlabRows / 2, kSlabRows);
    const Index height = ceil_div(whole.rows, ceil_div(whole.rows, most) * kTileRows) * kTileRows;
    for (Index top = 0; top < whole.rows; top += height) {
      const Index rows = std::min(height, whole.rows - top);
      products.push_back({whole.weight, whole.head, whole.first_row + top, rows});
    }
  }

  // The products lie within the first `rows` of x.
  void run(const Step& step, Index rows, const std::vector<Product>& products) const {
    const void* input = narrows() ? narrowed(step, rows) : (const void*)x.data;
    const Index panels = weight.panels();
    step.pool.run(products.size() * panels, panels, [&](Index begin, Index end, Index) {
      while (begin < end) {
        const Index left = begin % panels, right = std::min(panels, left + end - begin);
        run_panels(input, products[begin / panels], left, right);
        begin += right - left;
      }
    });
  }

 private:
  bool narrows() const { return kHasPairDot && weight.element == Element::kBf16; }

  const Bf16* narrowed(const Step& step, Index rows) const {
    Bf16* to = step.narrowed.reserve<Bf16>(rows * x.width);
    step.for_each_row(rows, [&](Index row) { convert(x[row], to + row * x.width, x.width); });
    return to;
  }

  void run_panels(const void* input, Product product, Index begin, Index end) const {
    const Index from = product.first_row * x.width + product.head * weight.columns;
    const Index to = product.first_row * out.width + product.head * weight.rows;
    const auto done = [&](Index row, Index panel, Floats first, Floats second) {
      finish(to + row * out.width, panel, first, second);
    };
    if (weight.quantized()) {
      return multiply_quantized(x.data + from, x.width, product.rows, weight, product.weight, begin,
                                end, done);
    }
    const Index steps = weight.row_bytes() / sizeof(Word);
    const Panels panels{(const Word*)weight.panel(product.weight, 0), steps, steps * kPanel, true};
    if (weight.element == Element::kFloat) {
      return multiply<float>(x.data + from, x.width, product.rows, panels, begin, end, done);
    }
    const auto* rows = static_cast<const Input<Bf16>*>(input) + from;
    multiply<Bf16>(rows, x.width, product.rows, panels, begin, end, done);
  }

  // `start` is where the product's row begins in `out`.
  ALWAYS_INLINE void finish(Index start, Index panel, Floats first, Floats second) const {
    if (weight.gated) {
      const Index column = panel * kLanes, count = weight.rows - column;
      if (bias) {
        first += load(bias + column, count);
        second += load(bias + weight.rows + column, count);
      }
      const Floats up = at_least(at_most(second, limit), -limit);
      store(out.data + start + column, silu(at_most(first, limit)) * up, count);
    } else {
      write(start, panel * kPanel, first);
      write(start, panel * kPanel + kLanes, second);
    }
  }

  ALWAYS_INLINE void write(Index start, Index column, Floats sums) const {
    const Index count = weight.rows - column;
    if (bias) sums += load(bias + column, count);
    if (add.data) sums += load(add.data + start + column, count);
    store(out.data + start + column, sums, count);
  }
};
EXPORT_OPERATION(Linear)

}  // namespace disagg
