// Multiplying int8 and 4-bit panels by inputs that are rounded to int8, with integer dot products.
//
// Each block of up to kBlock columns of a row has its own scale, so an outlier costs only its
// neighbours their precision. A block's sum is exact, and blocks are added from the first to the
// last in float32. So a result depends on no other row, and not on the tile's shape.
#pragma once

#include <numeric>

#include "codes.h"

namespace disagg {

constexpr Index kBlock = 64;
// Each of these rows has both its integer sums and its float totals in registers.
constexpr Index kByteTileRows = kTileRows / 2;

// A block lies within one of the weight's groups.
inline Index block_of(const Matrix& matrix) {
  return matrix.groups() == 1 ? kBlock : std::gcd(matrix.group, kBlock);
}

// In a tile, a block is one of these for each row, and then each chunk's bytes for each row.
struct BlockHeader {
  float scale;
  std::int32_t start;  // Of the sums. It takes away what the codes' kZero adds to them.
};

inline Tiles<char> byte_tiles(void* memory, Index rows, const Matrix& matrix) {
  const Index blocks = ceil_div(matrix.columns, block_of(matrix));
  const Index row_bytes = matrix.padded_columns() + blocks * sizeof(BlockHeader);
  return {memory, rows, row_bytes, kByteTileRows};
}

// Calls body(values, count, headers) for each block of one of a tile's rows.
template <Index Columns, class Body>
ALWAYS_INLINE void for_each_block(const float* from, Index columns, char* tile, Index height,
                                  const Body& body) {
  Index k = 0;
  for (; k + Columns <= columns; k += Columns, tile += height * (sizeof(BlockHeader) + Columns)) {
    body(from + k, Columns, (BlockHeader*)tile);
  }
  if (k < columns) body(from + k, columns - k, (BlockHeader*)tile);
}

// It takes two passes, since each has a long chain of dependent steps that blocks can overlap.
template <Index Columns>
void round_row(const float* from, Index columns, int zero, char* tile, Index height, Index row) {
  const auto find_scale = [=](const float* values, Index count, BlockHeader* headers) INLINED {
    Integers largest{};  // By their bits, so that NaN wins and the row's results show it.
    UNROLL for (Index k = 0; k < Columns; k += kLanes) {
      largest = larger(largest, load<Integers>(values + k, count - k) & 0x7fffffff);
    }
    largest = reduce(largest, [](Integers a, Integers b) { return larger(a, b); });
    headers[row].scale = std::max(((Floats)largest)[0], 0x1p-100f) * (1 / 127.0f);
  };
  const auto round = [=](const float* values, Index count, BlockHeader* headers) INLINED {
    const Floats rounder = splat(0x1.8p23f);  // Leaves the nearest integer in the low bits.
    const Floats inverse = splat(1 / headers[row].scale);
    char* const to = reinterpret_cast<char*>(headers + height) + row * kChunk;
    Words total{};
    UNROLL for (Index k = 0; k < Columns; k += kLanes) {
      if (k >= round_up(count, kChunk)) break;
      const Words codes = (Words)multiply_add(load(values + k, count - k), inverse, rounder);
      store_lanes(to + k / kChunk * height * kChunk + k % kChunk, low_bytes(codes));
      total += codes - (Words)rounder;
    }
    headers[row].start = -zero * reduce(total, [](Words a, Words b) { return a + b; })[0];
  };
  for_each_block<Columns>(from, columns, tile, height, find_scale);
  for_each_block<Columns>(from, columns, tile, height, round);
}

// `source(row)` gives each row's floats.
template <class Source>
void fill_bytes(const Tiles<char>& tiles, const Matrix& matrix, const Source& source) {
  const Index block = block_of(matrix);
  const auto round = block == 64 ? round_row<64> : block == 32 ? round_row<32> : round_row<16>;
  const int zero = with_code(matrix.element, [](auto code) { return PanelReader<code()>::kZero; });
  tiles.for_each([&](Index top, Index height, char* tile) {
    for (Index row = 0; row < height; ++row) {
      round(source(top + row), matrix.columns, zero, tile, height, row);
    }
  });
}

// Multiplies Rows rows by a panel, into out[row][2].
template <Element Code, Index Rows>
void multiply_byte_tile(const char* x, const Matrix& matrix, Index block, const char* panel,
                        Prefetch ahead, Floats* out) {
  using Reader = PanelReader<Code>;
  constexpr bool kIsCentred = Code == Element::kInt8 && !kHasFullByteDot;
  const Index columns = matrix.columns, group = matrix.group;
  const Element scale_element = matrix.scale_element;
  const bool has_zero_points = matrix.has_zero_points;
  Reader reader;
  reader.open(panel);
  Floats totals[Rows][2] = {}, scales[2] = {}, zeros[2] = {};
  for (Index k = 0, group_end = 0; k < columns; k += block) {
    if (k == group_end && scale_element != Element::kNone) {
      group_end += group;
      ahead.step();
      reader.read_scales(scale_element, scales);
      if (has_zero_points) reader.read_zero_points(zeros);
    }
    const BlockHeader* const headers = reinterpret_cast<const BlockHeader*>(x);
    x += Rows * sizeof(BlockHeader);
    Words sums[Rows][2];
    for_each_sum<Rows>([&](Index row, Index half) INLINED {
      sums[row][half] = kIsCentred ? Words{} : broadcast(&headers[row].start);
    });
    const char* const end = x + Rows * std::min(block, columns - k);
    do {
      UNROLL for (Index quad = 0; quad < kChunk / 4; ++quad) {
        if (quad * bits_of(Code) % 8 == 0) ahead.step();
        const Words codes[] = {reader.bytes(quad, 0), reader.bytes(quad, 1)};
        for_each_sum<Rows>([&](Index row, Index half) INLINED {
          const Words inputs = broadcast(x + row * kChunk + 4 * quad);
          sums[row][half] = byte_dot<kIsCentred>(codes[half], inputs, sums[row][half]);
        });
      }
      reader.end_chunk();
      x += Rows * kChunk;
      asm volatile("" : "+r"(x));  // Or GCC works out each pointer's last value anew.
    } while (x < end);
    const auto add_block = [&](const auto& scaled) INLINED {
      for_each_sum<Rows>([&](Index row, Index half) INLINED {
        const Floats value = scaled(to_floats((Integers)sums[row][half]), row, half);
        totals[row][half] = multiply_add(value, splat(headers[row].scale), totals[row][half]);
      });
    };
    if (scale_element == Element::kNone) {
      add_block([](Floats sum, Index, Index) INLINED { return sum; });
    } else if (Code == Element::kE2m1 || !has_zero_points) {
      add_block([&](Floats sum, Index, Index half) INLINED { return sum * scales[half]; });
    } else {
      add_block([&](Floats sum, Index row, Index half) INLINED {
        // `start` is -kZero times the inputs' sum, so this takes away the rest of the zero point.
        const Floats excess = zeros[half] * (1.0f / Reader::kZero) - 1.0f;
        return multiply_add(excess, splat(headers[row].start), sum) * scales[half];
      });
    }
  }
  for_each_sum<Rows>([&](Index row, Index half) INLINED {
    *out++ = totals[row][half] * (row_scales(panel, half) * Reader::kUnit);
  });
}

template <Element Code, Index... Row>
constexpr auto list_byte_tiles(std::integer_sequence<Index, Row...>) {
  return std::array{&multiply_byte_tile<Code, Row + 1>...};
}

template <Element Code>
constexpr auto kByteTiles =
    list_byte_tiles<Code>(std::make_integer_sequence<Index, kByteTileRows>{});

// As `multiply` does.
template <class Finish>
ALWAYS_INLINE void multiply_bytes(const Tiles<char>& x, const Matrix& matrix, Index weight,
                                  Index begin, Index end, Finish finish) {
  const auto& tiles = matrix.element == Element::kInt8   ? kByteTiles<Element::kInt8>
                      : matrix.element == Element::kInt4 ? kByteTiles<Element::kInt4>
                                                         : kByteTiles<Element::kE2m1>;
  const Index block = block_of(matrix);
  const auto run = [&](const char* tile, Index height, const char* panel, Index, Index,
                       Prefetch ahead, Floats* out) INLINED {
    tiles[height - 1](tile, matrix, block, panel, ahead, out);
  };
  stream_panels(x, stream_of(matrix, weight), begin, end, run, finish);
}

}  // namespace disagg
