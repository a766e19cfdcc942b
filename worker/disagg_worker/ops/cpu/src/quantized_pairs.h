// Multiplying e4m3 panels by bfloat16 inputs, with the bfloat16 dot product.
//
// Every e4m3 value is a bfloat16 value, so no weight is rounded. A group's scale multiplies the
// group's sum, and groups are added from the first to the last.
#pragma once

#include "codes.h"

namespace disagg {

// The low and then the high byte of the bfloat16 for each positive code.
constexpr auto kE4m3Bytes = [] {
  std::array<std::array<std::uint8_t, 128>, 2> bytes{};
  for (int code = 1; code < 128; ++code) {
    int exponent = std::max(code >> 3, 1), fraction = code < 8 ? code : code % 8 + 8;
    for (; fraction < 8; fraction *= 2) --exponent;
    const int bits = (exponent + 120) << 7 | fraction % 8 << 4;
    bytes[0][code] = bits & 0xff, bytes[1][code] = bits >> 8;
  }
  return bytes;
}();

// One step of codes, as both of a panel's vectors.
ALWAYS_INLINE void widen_pairs(const char* step, Words (&pairs)[2]) {
  const Words codes = load<Words>(step);
  const Words low = look_up_128(codes, kE4m3Bytes[0].data());
  const Words high = look_up_128(codes, kE4m3Bytes[1].data()) | (codes & 0x80808080u);
  zip_bytes(low, high, pairs);
}

// Multiplies Rows rows by a panel, into out[row][2].
template <Index Rows>
void multiply_pair_tile(const Bf16* tile, const Matrix& matrix, const char* panel, Prefetch ahead,
                        Floats* out) {
  const Index columns = matrix.columns, group = matrix.group;
  PanelReader<Element::kE4m3> reader;
  reader.open(panel);
  std::fill_n(out, 2 * Rows, Floats{});
  for (Index k = 0; k < columns;) {
    Floats scales[2], sums[Rows][2] = {};
    reader.read_scales(matrix.scale_element, scales);
    if (matrix.scale_bytes()) ahead.step();
    for (const Index end = std::min(k + group, columns); k < end; k += kChunk) {
      const Bf16* x = tile + place_in_tile(Rows, k);
      for (Index quad = 0; quad < kChunk / 4; ++quad) {
        ahead.step();
        UNROLL for (Index i = 0; i < 2; ++i, x += 2) {
          Words pairs[2];
          widen_pairs(reader.next() + (2 * quad + i) * sizeof(Words), pairs);
          accumulate_pairs<Rows>(pairs[0], pairs[1], x, sums);
        }
      }
      reader.end_chunk();
    }
    UNROLL for (Index half = 0; half < 2; ++half) scales[half] *= row_scales(panel, half);
    for_each_sum<Rows>([&](Index row, Index half) INLINED {
      out[2 * row + half] = multiply_add(sums[row][half], scales[half], out[2 * row + half]);
    });
  }
}

template <Index... Row>
constexpr auto list_pair_tiles(std::integer_sequence<Index, Row...>) {
  return std::array{&multiply_pair_tile<Row + 1>...};
}

// As `multiply` does.
template <class Finish>
ALWAYS_INLINE void multiply_pairs(const Tiles<Bf16>& x, const Matrix& matrix, Index weight,
                                  Index begin, Index end, Finish finish) {
  static constexpr auto kByRows = list_pair_tiles(std::make_integer_sequence<Index, kTileRows>{});
  const auto run = [&](const Bf16* tile, Index height, const char* panel, Index, Index,
                       Prefetch ahead, Floats* out) INLINED {
    kByRows[height - 1](tile, matrix, panel, ahead, out);
  };
  stream_panels(x, stream_of(matrix, weight), begin, end, run, finish);
}

}  // namespace disagg
