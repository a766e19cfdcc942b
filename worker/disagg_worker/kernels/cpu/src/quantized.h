// Multiplying by quantized panels.
//
// A weight is unpacked to its value times its group's scale, in float32, and the row's scale
// multiplies the finished sum. A few rows use each weight straight from its register; more rows
// share a slab of them in the first-level cache. The arithmetic is the same, and so are the bits.
#pragma once

#include "matrix.h"

namespace disagg {

constexpr Index kRegisterRows = 4;
constexpr Index kSlabColumns = (12 << 10) / kStepBytes;
constexpr Index kSlabRows = 16 * kTileRows;

// Reads one panel from start to end.
template <Element Code>
class Unpacker {
 public:
  static constexpr Index kStepColumns = 16 / bits_of(Code);

  ALWAYS_INLINE void open(const char* panel) { next_ = panel + kPanel * sizeof(float); }

  ALWAYS_INLINE void start_group(Element scale) {
    switch (scale) {
      case Element::kFloat: return read_scales<float>();
      case Element::kBf16: return read_scales<Bf16>();
      case Element::kE4m3: return read_scales<Fp8>();
      case Element::kE8m0: return read_scales<std::uint8_t>();
      default: factors_[0] = factors_[1] = splat(kUnit);
    }
  }

  ALWAYS_INLINE void start_step() {
    constexpr Index kInFlightBytes = 1024;
    __builtin_prefetch(next_ + kInFlightBytes, 0, 3);
    std::memcpy(&codes_, next_, sizeof codes_);
    next_ += sizeof codes_;
  }

  // One column of the step.
  ALWAYS_INLINE void unpack(Index column, Floats (&weights)[2]) const {
    const Codes both = as_float16(column);
    Halves halves[2];
    std::memcpy(halves, &both, sizeof both);
    UNROLL for (Index i = 0; i < 2; ++i) weights[i] = scaled(halves[i], factors_[i]);
  }

 private:
  typedef std::uint16_t Codes __attribute__((vector_size(2 * kPanel)));
  typedef std::int16_t SignedCodes __attribute__((vector_size(2 * kPanel)));

  // A code's bits, moved to their places in a float16, are its value divided by this.
  static constexpr float kUnit =
      Code == Element::kE4m3 ? 0x1p8f : Code == Element::kE2m1 ? 0x1p14f : 0x1p24f;

  ALWAYS_INLINE Codes as_float16(Index column) const {
    if constexpr (Code == Element::kInt4) return codes_ >> int(4 * column) & 15;
    const auto on_top = (SignedCodes)(codes_ << int(16 - bits_of(Code) * (column + 1)));
    return Code == Element::kE4m3 ? (Codes)(on_top >> 1) & 0xbf80 : (Codes)(on_top >> 3) & 0x8e00;
  }

  static ALWAYS_INLINE Floats scaled(Halves halves, Floats factors) {
    const Floats values = from_float16(halves);
    return (Code == Element::kInt4 ? values - 8 / kUnit : values) * factors;
  }

  template <class T>
  ALWAYS_INLINE void read_scales() {
    UNROLL for (Floats& factors : factors_) {
      if constexpr (std::is_same_v<T, std::uint8_t>) {
        const Floats powers = (Floats)(extend<Words>(load<Bytes>(next_)) << 23);
        factors = at_least(powers, 0x1p-127f) * kUnit;
      } else {
        factors = widen(reinterpret_cast<const T*>(next_)) * kUnit;
      }
      next_ += kLanes * sizeof(T);
    }
  }

  const char* next_;
  Codes codes_{};
  Floats factors_[2] = {};
};

// Multiplies Rows rows by Width panels, into out[panel][row][2]. The columns are whole steps.
template <Element Code, Index Rows, Index Width>
void multiply_in_registers(const float* x, Index x_stride, const Matrix& matrix, const char* panel,
                           Floats* out) {
  constexpr Index kStepColumns = Unpacker<Code>::kStepColumns;
  Unpacker<Code> unpackers[Width];
  UNROLL for (Index p = 0; p < Width; ++p) unpackers[p].open(panel + p * matrix.panel_bytes());
  Floats sums[Width][Rows][2] = {};
  for (const float* const end = x + matrix.columns; x != end;) {
    UNROLL for (auto& unpacker : unpackers) unpacker.start_group(matrix.scale_element);
    for (const float* stop = x + std::min(matrix.group, end - x); x != stop; x += kStepColumns) {
      UNROLL for (auto& unpacker : unpackers) unpacker.start_step();
      UNROLL for (Index column = 0; column < kStepColumns; ++column) {
        UNROLL for (Index p = 0; p < Width; ++p) {
          Floats weights[2];
          unpackers[p].unpack(column, weights);
          UNROLL for (Index row = 0; row < Rows; ++row) {
            const Floats value = splat(x[row * x_stride + column]);
            accumulate(weights[0], value, sums[p][row][0]);
            accumulate(weights[1], value, sums[p][row][1]);
          }
        }
      }
    }
  }
  UNROLL for (Index i = 0; i < 2 * Width * Rows; ++i) {
    out[i] = sums[i / 2 / Rows][i / 2 % Rows][i % 2];
  }
}

template <Index... Row>
constexpr auto list_resuming_tiles(std::integer_sequence<Index, Row...>) {
  return std::array{&multiply_tile<float, Row + 1, 1, true>...};
}

// Multiplies up to kSlabRows rows by one panel, into out[row][2].
template <Element Code>
void multiply_in_slabs(const float* x, Index x_stride, Index rows, const Matrix& matrix,
                       const char* panel, Floats* out) {
  static constexpr auto kResuming =
      list_resuming_tiles(std::make_integer_sequence<Index, kTileRows>{});
  constexpr Index kStepColumns = Unpacker<Code>::kStepColumns;
  const Index tile_rows = ceil_div(rows, ceil_div(rows, kTileRows));
  Unpacker<Code> unpacker;
  unpacker.open(panel);
  std::fill_n(out, 2 * rows, Floats{});
  for (Index start = 0, next_group = 0; start < matrix.columns; start += kSlabColumns) {
    const Index columns = std::min(kSlabColumns, matrix.columns - start);
    Floats slab[kSlabColumns][2];
    for (Index k = 0; k < columns; k += kStepColumns) {
      if (start + k == next_group) {
        unpacker.start_group(matrix.scale_element);
        next_group += matrix.group;
      }
      unpacker.start_step();
      UNROLL for (Index i = 0; i < kStepColumns; ++i) unpacker.unpack(i, slab[k + i]);
    }
    const Panels unpacked{reinterpret_cast<const Word*>(slab), columns, 0, false};
    for (Index row = 0; row < rows; row += tile_rows) {
      const auto tile = kResuming[std::min(tile_rows, rows - row) - 1];
      tile(x + row * x_stride + start, x_stride, unpacked, {panel, 0}, out + 2 * row);
    }
  }
}

// Multiplies by the next panel, or the next two if there are `available`. Returns how many.
template <Element Code>
Index multiply_next(const float* x, Index x_stride, Index rows, const Matrix& matrix,
                    const char* panel, Index available, Floats* out) {
  static constexpr decltype(&multiply_in_registers<Code, 1, 1>) kByRows[kRegisterRows] = {
      multiply_in_registers<Code, 1, 1>, multiply_in_registers<Code, 2, 1>,
      multiply_in_registers<Code, 3, 1>, multiply_in_registers<Code, 4, 1>};
  if (rows > kRegisterRows || matrix.columns % Unpacker<Code>::kStepColumns) {
    multiply_in_slabs<Code>(x, x_stride, rows, matrix, panel, out);
  } else if (rows == 1 && available > 1) {
    multiply_in_registers<Code, 1, 2>(x, x_stride, matrix, panel, out);
    return 2;
  } else {
    kByRows[rows - 1](x, x_stride, matrix, panel, out);
  }
  return 1;
}

// As `multiply` does, for up to kSlabRows rows.
template <class Finish>
ALWAYS_INLINE void multiply_quantized(const float* x, Index x_stride, Index rows,
                                      const Matrix& matrix, Index weight, Index begin, Index end,
                                      Finish finish) {
  const auto next = matrix.element == Element::kE4m3   ? multiply_next<Element::kE4m3>
                    : matrix.element == Element::kE2m1 ? multiply_next<Element::kE2m1>
                                                       : multiply_next<Element::kInt4>;
  const Index panel_bytes = matrix.panel_bytes();
  for (const char* panel = matrix.panel(weight, begin); begin < end;) {
    Floats sums[2 * kSlabRows];
    const Floats* pair = sums;
    const Index stop = begin + next(x, x_stride, rows, matrix, panel, end - begin, sums);
    for (; begin < stop; ++begin, panel += panel_bytes) {
      const Floats first = load(panel), second = load(panel + sizeof(Floats));
      for (Index row = 0; row < rows; ++row, pair += 2) {
        finish(row, begin, pair[0] * first, pair[1] * second);
      }
    }
  }
}

}  // namespace disagg
