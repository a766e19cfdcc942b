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

// Multiplies Rows rows by Width panels, which are `stride` bytes apart, into out[panel][row][2].
template <Index Rows, Index Width>
void multiply_pair_tile(const Bf16* tile, const Matrix& matrix, const char* panel, Index stride,
                        Prefetch ahead, Floats* out) {
  const Index columns = matrix.columns, group = matrix.group;
  PanelReader<Element::kE4m3> readers[Width];
  UNROLL for (Index p = 0; p < Width; ++p) readers[p].open(panel + p * stride);
  const auto totals = reinterpret_cast<Floats(*)[Rows][2]>(out);
  for (Index k = 0; k < columns;) {
    const bool is_first = k == 0;
    Floats scales[Width][2], sums[Width][Rows][2] = {};
    UNROLL for (Index p = 0; p < Width; ++p) {
      readers[p].read_scales(matrix.scale_element, scales[p]);
    }
    if (matrix.scale_bytes()) ahead.step<Width>(stride);
    for (const Index end = std::min(k + group, columns); k < end; k += kChunk) {
      const Bf16* x = tile + place_in_tile(Rows, k);
      for (Index quad = 0; quad < kChunk / 4; ++quad) {
        ahead.step<Width>(stride);
        UNROLL for (Index step = 2 * quad; step < 2 * quad + 2; ++step, x += 2) {
          UNROLL for (Index p = 0; p < Width; ++p) {
            Words pairs[2];
            widen_pairs(readers[p].next() + step * sizeof(Words), pairs);
            accumulate_pairs<Rows>(pairs[0], pairs[1], x, sums[p]);
          }
        }
      }
      UNROLL for (auto& reader : readers) reader.end_chunk();
    }
    for_each_sum<Width, Rows>([&](Index p, Index row, Index half) INLINED {
      Floats& total = totals[p][row][half];
      total = multiply_add(sums[p][row][half], scales[p][half], is_first ? Floats{} : total);
    });
  }
  UNROLL for (Index p = 0; p < Width; ++p) {
    scale_rows(panel + p * stride, 1, Rows, totals[p], out + 2 * Rows * p);
  }
}

constexpr Index widest_pair_tile(Index rows) { return std::min<Index>(2, widest_tile(rows)); }

template <Index... Row>
constexpr auto list_pair_tiles(std::integer_sequence<Index, Row...>) {
  return std::array{std::array{&multiply_pair_tile<Row + 1, 1>,
                               &multiply_pair_tile<Row + 1, widest_pair_tile(Row + 1)>}...};
}

// As `multiply` does.
template <class Finish>
ALWAYS_INLINE void multiply_pairs(const Tiles<Bf16>& x, const Matrix& matrix, Index weight,
                                  Index begin, Index end, Finish finish) {
  static constexpr auto kByShape = list_pair_tiles(std::make_integer_sequence<Index, kTileRows>{});
  const auto run = [&](const Bf16* tile, Index height, const char* panel, Index width, Index stride,
                       Prefetch ahead, Floats* out) INLINED {
    kByShape[height - 1][width / 2](tile, matrix, panel, stride, ahead, out);
  };
  stream_panels(x, stream_of(matrix, weight, widest_pair_tile(x.rows())), begin, end, run, finish);
}

}  // namespace disagg
