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
      const char* panel = table.panel(0, token / kPanel);
      if (table.element == Element::kInt8) return widen_int8(panel, token % kPanel, out[row]);
      const Word* words = (const Word*)panel + token % kPanel;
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

 private:
  void widen_int8(const char* panel, Index lane, float* to) const {
    const float* scales = reinterpret_cast<const float*>(panel);
    const auto* codes = reinterpret_cast<const std::int8_t*>(scales + kPanel) + lane;
    for (Index k = 0; k < table.columns; ++k) to[k] = codes[k * kPanel] * scales[lane];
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
  const float* bias;  // Of each weight in turn. May be null, as may `add.data`.
  float limit;
  Rows add, out;
  float alpha = 0;  // If set, SwiGLU is gate * sigmoid(alpha * gate) * (up + 1).

  void operator()(const Step& step) const {
    const Index rows = x.count(step.batch);
    std::vector<Product> products;
    for (Index head = 0; head < heads; ++head) plan({head, head, 0, rows}, products);
    run(step, products);
  }

  Stream stream() const { return {weight.data, heads * weight.panels(), weight.panel_bytes()}; }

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

  void run(const Step& step, const std::vector<Product>& products) const {
    Index rows = 1;
    for (const Product& product : products) rows = std::max(rows, product.rows);
    const Index panels = weight.panels(), floats = Tiles<float>::size_of(rows, weight.columns);
    // A thread lays out a product's rows for itself, and keeps them until it claims another's.
    struct alignas(kCacheLineBytes) Heading {
      Index product;
    };
    const Index each = 1 + floats * sizeof(float) / sizeof(Heading), threads = step.pool.threads();
    Heading* const memory = step.tiles.reserve<Heading>(threads * each);
    for (Index thread = 0; thread < threads; ++thread) memory[thread * each].product = -1;
    const Claims claims{widest_tile(rows), panels};
    step.pool.run(products.size() * panels, claims, [&](Index begin, Index end, Index thread) {
      Heading* const own = memory + thread * each;
      while (begin < end) {
        const Index index = begin / panels, left = begin - index * panels;
        const Index right = std::min(panels, left + end - begin);
        const bool is_new = std::exchange(own->product, index) != index;
        run_panels(products[index], own + 1, is_new, left, right);
        begin += right - left;
      }
    });
  }

 private:
  bool narrows() const { return kHasPairDot && weight.element == Element::kBf16; }

  template <class T>
  Tiles<T> tiles_of(Product product, void* memory, bool is_new) const {
    const Tiles<T> tiles(memory, product.rows, weight.columns);
    const Index column = product.head * weight.columns;
    if (is_new) tiles.fill([&](Index row) { return x[product.first_row + row] + column; });
    return tiles;
  }

  void run_panels(Product product, void* memory, bool is_new, Index begin, Index end) const {
    const Index to = product.first_row * out.width + product.head * weight.rows;
    // With a copy of its own, the compiler knows that no store changes the fields.
    Linear own = *this;
    if (bias) own.bias += product.weight * weight.rows * (weight.gated ? 2 : 1);
    const auto done = [own, to](Index row, Index panel, Floats first, Floats second) INLINED {
      own.finish(to + row * own.out.width, panel, first, second);
    };
    const Index steps = weight.row_bytes() / sizeof(Word);
    const Panels panels{(const Word*)weight.panel(product.weight, 0), steps, steps * kPanel};
    if (weight.element == Element::kBf16) {
      const auto tiles = tiles_of<Input<Bf16>>(product, memory, is_new);
      return multiply<Bf16>(tiles, panels, begin, end, done);
    }
    const auto tiles = tiles_of<float>(product, memory, is_new);
    if (!weight.quantized()) return multiply<float>(tiles, panels, begin, end, done);
    multiply_quantized(tiles, weight, product.weight, begin, end, done);
  }

  // `start` is where the product's row begins in `out`.
  ALWAYS_INLINE void finish(Index start, Index panel, Floats first, Floats second) const {
    if (weight.gated) {
      const Index column = panel * kLanes, count = weight.rows - column;
      if (bias) {
        first += load(bias + column, count);
        second += load(bias + weight.rows + column, count);
      }
      const Floats gate = at_most(first, limit), up = at_least(at_most(second, limit), -limit);
      const Floats gated = alpha ? silu(gate * alpha) / alpha * (up + 1.0f) : silu(gate) * up;
      store(out.data + start + column, gated, count);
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
