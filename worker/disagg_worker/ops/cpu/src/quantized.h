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
static_assert(kSlabColumns % kRun == 0);

// Reads one panel from start to end.
template <Element Code>
class Unpacker {
 public:
  static constexpr Index kStepColumns = 16 / bits_of(Code);

  ALWAYS_INLINE void open(const char* panel) { next_ = panel + kPanel * sizeof(float); }
  const char* next() const { return next_; }

  ALWAYS_INLINE void start_group(Element scale) {
    if constexpr (Code == Element::kInt8) return;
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
    if constexpr (Code != Element::kInt8) std::memcpy(&codes_, next_, sizeof codes_);
    next_ += sizeof codes_;
  }

  // One column of the step.
  ALWAYS_INLINE void unpack(Index column, Floats (&weights)[2]) const {
    if constexpr (Code == Element::kInt8) {  // It has no group scales.
      const auto* codes = (const std::int8_t*)next_ - sizeof codes_ + column * kPanel;
      UNROLL for (Index i = 0; i < 2; ++i) weights[i] = widen(codes + i * kLanes);
    } else {
      const Codes both = as_float16(column);
      Halves halves[2];
      std::memcpy(halves, &both, sizeof both);
      UNROLL for (Index i = 0; i < 2; ++i) weights[i] = scaled(halves[i], factors_[i]);
    }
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
void multiply_in_registers(const float* tile, const Matrix& matrix, const char* panel,
                           Floats* out) {
  constexpr Index kStepColumns = Unpacker<Code>::kStepColumns;
  Unpacker<Code> unpackers[Width];
  UNROLL for (Index p = 0; p < Width; ++p) unpackers[p].open(panel + p * matrix.panel_bytes());
  Floats sums[Width][Rows][2] = {};
  for (Index k = 0; k != matrix.columns;) {
    UNROLL for (auto& unpacker : unpackers) unpacker.start_group(matrix.scale_element);
    const Index end = std::min(k + matrix.group, matrix.columns);
    for (; k != end; k += kStepColumns) {
      const float* const x = tile + place_in_tile(Rows, k);
      UNROLL for (auto& unpacker : unpackers) unpacker.start_step();
      UNROLL for (Index column = 0; column < kStepColumns; ++column) {
        UNROLL for (Index p = 0; p < Width; ++p) {
          Floats weights[2];
          unpackers[p].unpack(column, weights);
          UNROLL for (Index row = 0; row < Rows; ++row) {
            const Floats value = splat(x[row * kRun + column]);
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
  return std::array{&multiply_tile<float, Row + 1, 1, Prefetch, true>...};
}

// Multiplies up to kSlabRows rows by one panel, into out[row][2].
template <Element Code>
void multiply_in_slabs(const Tiles<float>& x, const Matrix& matrix, const char* panel,
                       Floats* out) {
  static constexpr auto kResuming =
      list_resuming_tiles(std::make_integer_sequence<Index, kTileRows>{});
  constexpr Index kStepColumns = Unpacker<Code>::kStepColumns;
  Unpacker<Code> unpacker;
  unpacker.open(panel);
  std::fill_n(out, 2 * x.rows(), Floats{});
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
    const Panels unpacked{reinterpret_cast<const Word*>(slab), columns, 0};
    // Meanwhile the tiles fetch the codes of the next slab.
    const Index stride_bytes = ceil_div(kPanel * bits_of(Code) / 8, kStepLines * x.count());
    Prefetch prefetch{unpacker.next(), stride_bytes};
    x.for_each([&](Index top, Index height, const float* tile) {
      kResuming[height - 1](tile + start * height, unpacked, prefetch, out + 2 * top);
    });
  }
}

// Multiplies by the next panel, or the next few if they are `available`. Returns how many.
template <Element Code>
Index multiply_next(const Tiles<float>& x, const Matrix& matrix, const char* panel, Index available,
                    Floats* out) {
  static constexpr decltype(&multiply_in_registers<Code, 1, 1>) kByRows[kRegisterRows] = {
      multiply_in_registers<Code, 1, 1>, multiply_in_registers<Code, 2, 1>,
      multiply_in_registers<Code, 3, 1>, multiply_in_registers<Code, 4, 1>};
  // Only int8 leaves registers for the widest, as it keeps neither codes nor scales in them.
  constexpr Index kWidest = Code == Element::kInt8 ? widest_tile(1) : 2;
  if (x.rows() > kRegisterRows || matrix.columns % Unpacker<Code>::kStepColumns) {
    multiply_in_slabs<Code>(x, matrix, panel, out);
  } else if (x.rows() == 1 && available >= kWidest) {
    multiply_in_registers<Code, 1, kWidest>(x.first(), matrix, panel, out);
    return kWidest;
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
ALWAYS_INLINE void multiply_quantized(const Tiles<float>& x, const Matrix& matrix, Index weight,
                                      Index begin, Index end, Finish finish) {
  const auto next = matrix.element == Element::kE4m3   ? multiply_next<Element::kE4m3>
                    : matrix.element == Element::kE2m1 ? multiply_next<Element::kE2m1>
                    : matrix.element == Element::kInt8 ? multiply_next<Element::kInt8>
                                                       : multiply_next<Element::kInt4>;
  const Index panel_bytes = matrix.panel_bytes(), rows = x.rows();
  for (const char* panel = matrix.panel(weight, begin); begin < end;) {
    Floats sums[2 * kSlabRows];
    const Floats* pair = sums;
    const Index stop = begin + next(x, matrix, panel, end - begin, sums);
    for (; begin < stop; ++begin, panel += panel_bytes) {
      const Floats first = load(panel), second = load(panel + sizeof(Floats));
      for (Index row = 0; row < rows; ++row, pair += 2) {
        finish(row, begin, pair[0] * first, pair[1] * second);
      }
    }
  }
}

}  // namespace disagg
