// Multiplying by packed weights, and looking up their rows.
#pragma once

#include "quantized_bytes.h"
#include "quantized_floats.h"
#if defined(DISAGG_BF16)
#include "quantized_pairs.h"
#endif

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
    const auto* codes = reinterpret_cast<const std::uint8_t*>(scales + kPanel + lane);
    for (Index k = 0; k < table.columns; ++k) {
      to[k] = (codes[k / 4 * kStepBytes + k % 4] - 128) * scales[lane];
    }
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
    for (Index head = 0; head < heads; ++head) {
      plan({head, head, 0, rows}, ceil_div(step.pool.threads(), heads), products);
    }
    run(step, products);
  }

  Stream stream() const { return {weight.data, heads * weight.panels(), weight.panel_bytes()}; }

  // A block of rows stays in the second-level cache while the weights stream past it. Threads that
  // share a block would each lay it out, so they get their own while those still hide the stream.
  void plan(Product whole, Index threads, std::vector<Product>& products) const {
    if (whole.rows == 0) return;
    constexpr Index kBlockBytes = 192 << 10, kLeastRows = 4 * kTileRows;
    const Operand operand = weight.operand();
    const Index bytes = operand == Operand::kBytes ? 1 : operand == Operand::kBf16Pairs ? 2 : 4;
    Index most = std::max(kBlockBytes / (weight.columns * bytes), kLeastRows);
    if (weight.quantized() && operand == Operand::kFloats) {
      most = std::clamp(most, kSlabRows / 2, kSlabRows);
    }
    Index blocks = ceil_div(whole.rows, most / kTileRows * kTileRows);
    if (whole.rows >= round_up(blocks, threads) * kLeastRows) blocks = round_up(blocks, threads);
    for (Index block = 0; block < blocks; ++block) {
      const Index top = whole.rows * block / blocks, end = whole.rows * (block + 1) / blocks;
      products.push_back({whole.weight, whole.head, whole.first_row + top, end - top});
    }
  }

  void run(const Step& step, const std::vector<Product>& products) const {
    Index rows = 1;
    for (const Product& product : products) rows = std::max(rows, product.rows);
    // The extra row is for putting a row's columns in the weight's order.
    const Index panels = weight.panels(), floats = Tiles<float>::size_of(1 + rows, weight.columns);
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
        run_panels(products[index], (float*)(own + 1), is_new, left, right);
        begin += right - left;
      }
    });
  }

 private:
  // With a copy of the operation, the compiler knows that no store changes its fields.
  template <class Own>
  struct Finisher {
    Own own;
    Index start;  // Of the product in `out`.

    ALWAYS_INLINE void operator()(Index row, Index panel, Floats first, Floats second) const {
      own.finish(start + row * own.out.width, panel, first, second);
    }

    ALWAYS_INLINE void prefetch(Index row, Index panel) const {
      const Index width = own.weight.gated ? kLanes : kPanel;
      const Index first = start + row * own.out.width + panel * width;
      for (Index i = first; i < first + width; i += kCacheLineBytes / sizeof(float)) {
        __builtin_prefetch(own.out.data + i, 1, 3);
        if (own.add.data) __builtin_prefetch(own.add.data + i, 0, 3);
      }
    }
  };

  // Where a product's rows are, with their columns in the weight's order.
  auto source_of(Product product, float* reordered) const {
    const std::int32_t* order = weight.column_order(product.weight);
    return [=](Index row) -> const float* {
      const float* from = x[product.first_row + row] + product.head * weight.inputs;
      if (!weight.has_column_order) return from;
      for (Index k = 0; k < weight.columns; ++k) reordered[k] = from[order[k]];
      return reordered;
    };
  }

  void run_panels(Product product, float* memory, bool is_new, Index begin, Index end) const {
    const Index to = product.first_row * out.width + product.head * weight.rows;
    Finisher<Linear> done{*this, to};
    if (bias) done.own.bias += product.weight * weight.rows * (weight.gated ? 2 : 1);
    const auto source = source_of(product, memory);
    memory += Tiles<float>::size_of(1, weight.columns);
    const auto tiles_of = [&](auto zero) {
      const Tiles<decltype(zero)> tiles(memory, product.rows, weight.columns);
      if (is_new) tiles.fill(source);
      return tiles;
    };
    const char* const panels = weight.panel(product.weight, 0);
    const Index steps = weight.row_bytes() / sizeof(Word);
    if (weight.element == Element::kBf16) {
      return multiply<Bf16>(tiles_of(Input<Bf16>{}), panels, steps, begin, end, done);
    }
    if (weight.element == Element::kFloat) {
      return multiply<float>(tiles_of(0.0f), panels, steps, begin, end, done);
    }
    if constexpr (kHasByteDot) {
      if (weight.operand() == Operand::kBytes) {
        const Tiles<char> tiles = byte_tiles(memory, product.rows, weight);
        if (is_new) fill_bytes(tiles, weight, source);
        return multiply_bytes(tiles, weight, product.weight, begin, end, done);
      }
    }
#if defined(DISAGG_BF16)
    if (weight.operand() == Operand::kBf16Pairs) {
      return multiply_pairs(tiles_of(Bf16{}), weight, product.weight, begin, end, done);
    }
#endif
    multiply_dequantized(tiles_of(0.0f), weight, product.weight, begin, end, done);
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
