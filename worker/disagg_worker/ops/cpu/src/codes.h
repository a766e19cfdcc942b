// Reads a quantized panel from start to end, and unpacks its codes in registers.
#pragma once

#include "matrix.h"

namespace disagg {

template <Element Code>
class PanelReader {
 public:
  static constexpr Index kChunkBytes = kChunk * kPanel * bits_of(Code) / 8;
  // A code comes out as a number whose value is (number - kZero) * kUnit. Those of e2m1 are whole
  // once doubled. Those of e4m3 are read as float16, or as bfloat16 with no unit.
  static constexpr int kZero = Code == Element::kInt8   ? 128
                               : Code == Element::kInt4 ? 8
                               : Code == Element::kE2m1 ? 12
                                                        : 0;
  static constexpr float kUnit = Code == Element::kE2m1 ? 0.5f : Code == Element::kE4m3 ? 256 : 1;

  ALWAYS_INLINE void open(const char* panel) { next_ = panel + kPanel * sizeof(float); }
  ALWAYS_INLINE void end_chunk() { next_ += kChunkBytes; }
  const char* next() const { return next_; }

  ALWAYS_INLINE void read_scales(Element element, Floats (&scales)[2]) {
    switch (element) {
      case Element::kBf16: return read<Bf16>(scales);
      case Element::kFloat16: return read<Float16>(scales);
      case Element::kFloat: return read<float>(scales);
      case Element::kE4m3: return read<Fp8>(scales);
      case Element::kE8m0: return read<E8m0>(scales);
      default: scales[0] = scales[1] = splat(1);
    }
  }

  ALWAYS_INLINE void read_zero_points(Floats (&zeros)[2]) { read<std::uint8_t>(zeros); }

  // Four of the chunk's columns as bytes, for one of the panel's vectors.
  ALWAYS_INLINE Words bytes(Index quad, Index half) const {
    constexpr Index kQuadsInStep = 8 / bits_of(Code);
    const Words step = load<Words>(next_ + quad / kQuadsInStep * kStepBytes + half * sizeof(Words));
    if constexpr (Code == Element::kInt8) return step;
    const Words nibbles = step >> int(quad % 2 * 4) & 0x0f0f0f0fu;
    if constexpr (Code == Element::kInt4) return nibbles;
    return look_up(nibbles, Table{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0});
  }

  // One of those columns as floats, for both vectors.
  ALWAYS_INLINE void floats(Index quad, Index column, Floats (&numbers)[2]) const {
    if constexpr (Code == Element::kE4m3) {
      typedef std::int16_t Pairs __attribute__((vector_size(2 * kPanel)));
      Pairs pairs = load<Pairs>(next_ + (2 * quad + column / 2) * sizeof pairs);
      pairs = (column % 2 ? pairs : pairs << 8) >> 1 & std::int16_t(0xbf80);
      Halves halves[2];
      std::memcpy(halves, &pairs, sizeof pairs);
      UNROLL for (Index i = 0; i < 2; ++i) numbers[i] = from_float16(halves[i]);
    } else {
      UNROLL for (Index i = 0; i < 2; ++i) {
        numbers[i] = to_floats((Integers)(bytes(quad, i) >> int(8 * column) & 0xffu));
      }
    }
  }

 private:
  template <class T>
  ALWAYS_INLINE void read(Floats (&values)[2]) {
    UNROLL for (Floats& vector : values) {
      vector = widen(reinterpret_cast<const T*>(next_));
      next_ += kLanes * sizeof(T);
    }
  }

  const char* next_;
};

// Calls `body` with a quantized matrix's element, as a constant.
template <class Body>
ALWAYS_INLINE auto with_code(Element element, const Body& body) {
  switch (element) {
    case Element::kE4m3: return body(std::integral_constant<Element, Element::kE4m3>{});
    case Element::kE2m1: return body(std::integral_constant<Element, Element::kE2m1>{});
    case Element::kInt4: return body(std::integral_constant<Element, Element::kInt4>{});
    default: return body(std::integral_constant<Element, Element::kInt8>{});
  }
}

// For a kernel that fetches once for each kStepBytes of codes, and once for each group's scales.
inline PanelStream stream_of(const Matrix& matrix, Index weight) {
  const Index steps = matrix.padded_columns() * bits_of(matrix.element) / (8 * sizeof(Word));
  const Index fetches = steps + (matrix.scale_bytes() ? matrix.groups() : 0);
  return {matrix.panel(weight, 0), matrix.panel_bytes(), fetches, 1};
}

// For one of the panel's vectors.
ALWAYS_INLINE Floats row_scales(const char* panel, Index half) {
  return load(panel + half * sizeof(Floats));
}

}  // namespace disagg
