// Multiplying quantized panels by float32 inputs, which rounds nothing.
//
// A weight is unpacked to its value times its group's scale, and the row's scale multiplies the
// finished sum. A few rows use each weight straight from its register; more rows share a slab of
// them in the first-level cache. The arithmetic is the same, and so are the bits.
#pragma once

#include "codes.h"

namespace disagg {

constexpr Index kRegisterRows = 4;
constexpr Index kSlabColumns = (12 << 10) / kStepBytes;
constexpr Index kSlabRows = 16 * kTileRows;
static_assert(kSlabColumns % kRun == 0);

template <Element Code>
class Dequantizer : public PanelReader<Code> {
 public:
  ALWAYS_INLINE void start_group(const Matrix& matrix) {
    this->read_scales(matrix.scale_element, factors_);
    UNROLL for (Floats& factors : factors_) factors *= this->kUnit;
    zeros_[0] = zeros_[1] = splat(this->kZero);
    if (matrix.has_zero_points) this->read_zero_points(zeros_);
  }

  ALWAYS_INLINE void prefetch() const {
    constexpr Index kInFlightBytes = 1024;
    UNROLL for (Index i = 0; i < this->kChunkBytes; i += kCacheLineBytes) {
      __builtin_prefetch(this->next() + kInFlightBytes + i, 0, 3);
    }
  }

  ALWAYS_INLINE void unpack(Index quad, Index column, Floats (&weights)[2]) const {
    this->floats(quad, column, weights);
    UNROLL for (Index i = 0; i < 2; ++i) {
      weights[i] = (Code == Element::kE4m3 ? weights[i] : weights[i] - zeros_[i]) * factors_[i];
    }
  }

 private:
  Floats factors_[2] = {}, zeros_[2] = {};
};

// Multiplies Rows rows by Width panels, into out[panel][row][2].
template <Element Code, Index Rows, Index Width>
void multiply_in_registers(const float* tile, const Matrix& matrix, const char* panel,
                           Floats* out) {
  Dequantizer<Code> readers[Width];
  UNROLL for (Index p = 0; p < Width; ++p) readers[p].open(panel + p * matrix.panel_bytes());
  Floats sums[Width][Rows][2] = {};
  for (Index k = 0; k < matrix.columns;) {
    UNROLL for (auto& reader : readers) reader.start_group(matrix);
    for (const Index end = std::min(k + matrix.group, matrix.columns); k < end; k += kChunk) {
      const float* x = tile + place_in_tile(Rows, k);
      UNROLL for (auto& reader : readers) reader.prefetch();
      for (Index quad = 0; quad < kChunk / 4; ++quad) {
        UNROLL for (Index column = 0; column < 4; ++column, ++x) {
          UNROLL for (Index p = 0; p < Width; ++p) {
            Floats weights[2];
            readers[p].unpack(quad, column, weights);
            UNROLL for (Index row = 0; row < Rows; ++row) {
              accumulate(weights[0], weights[1], x[row * kRun], sums[p][row], false);
            }
          }
        }
      }
      UNROLL for (auto& reader : readers) reader.end_chunk();
    }
  }
  for_each_sum<Width * Rows>([&](Index i, Index half) INLINED {
    const Index p = i / Rows;
    *out++ = sums[p][i % Rows][half] * row_scales(panel + p * matrix.panel_bytes(), half);
  });
}

template <Index... Row>
constexpr auto list_resuming_tiles(std::integer_sequence<Index, Row...>) {
  return std::array{&multiply_tile<float, Row + 1, 1, Prefetch, true>...};
}

// Multiplies up to kSlabRows rows by one panel, into out[row][2].
template <Element Code>
void multiply_in_slabs(const Tiles<float>& x, const Matrix& matrix, const char* panel,
                       Floats* out) {
  static constexpr auto kResuming =
      list_resuming_tiles(std::make_integer_sequence<Index, kTileRows>{});
  Dequantizer<Code> reader;
  reader.open(panel);
  std::fill_n(out, 2 * x.rows(), Floats{});
  for (Index start = 0, next_group = 0; start < matrix.columns; start += kSlabColumns) {
    const Index columns = std::min(kSlabColumns, matrix.padded_columns() - start);
    Floats slab[kSlabColumns][2];
    for (Index k = 0; k < columns; reader.end_chunk()) {
      if (start + k == next_group) {
        reader.start_group(matrix);
        next_group += matrix.group;
      }
      reader.prefetch();
      for (Index quad = 0; quad < kChunk / 4; ++quad) {
        UNROLL for (Index i = 0; i < 4; ++i) reader.unpack(quad, i, slab[k++]);
      }
    }
    const Panels unpacked{reinterpret_cast<const Word*>(slab), columns, 0};
    // Meanwhile the tiles fetch the codes of the next slab.
    const Index stride_bytes = ceil_div(kPanel * bits_of(Code) / 8, kStepLines * x.count());
    Prefetch prefetch{reader.next(), stride_bytes};
    x.for_each([&](Index top, Index height, const float* tile) {
      kResuming[height - 1](tile + start * height, unpacked, prefetch, out + 2 * top);
    });
  }
  for (Index i = 0; i < 2 * x.rows(); ++i) out[i] *= row_scales(panel, i % 2);
}

// Multiplies by the next panel, or the next two if they are `available`. Returns how many.
template <Element Code>
Index multiply_next(const Tiles<float>& x, const Matrix& matrix, const char* panel, Index available,
                    Floats* out) {
  static constexpr decltype(&multiply_in_registers<Code, 1, 1>) kByRows[kRegisterRows] = {
      multiply_in_registers<Code, 1, 1>, multiply_in_registers<Code, 2, 1>,
      multiply_in_registers<Code, 3, 1>, multiply_in_registers<Code, 4, 1>};
  if (x.rows() > kRegisterRows) {
    multiply_in_slabs<Code>(x, matrix, panel, out);
  } else if (x.rows() == 1 && available >= 2) {
    multiply_in_registers<Code, 1, 2>(x.first(), matrix, panel, out);
    return 2;
  } else {
    kByRows[x.rows() - 1](x.first(), matrix, panel, out);
  }
  return 1;
}

// As `multiply` does, for up to kSlabRows rows.
template <class Finish>
ALWAYS_INLINE void multiply_dequantized(const Tiles<float>& x, const Matrix& matrix, Index weight,
                                        Index begin, Index end, Finish finish) {
  const auto next = with_code(matrix.element, [](auto code) { return &multiply_next<code()>; });
  while (begin < end) {
    Floats sums[2 * kSlabRows];
    const Floats* pair = sums;
    const Index stop = begin + next(x, matrix, matrix.panel(weight, begin), end - begin, sums);
    for (; begin < stop; ++begin) {
      for (Index row = 0; row < x.rows(); ++row, pair += 2) finish(row, begin, pair[0], pair[1]);
    }
  }
}

}  // namespace disagg
