// The vector type of the instruction set being built for, and arithmetic on it.
//
// Nearly everything is written in the compiler's generic vectors. The exceptions are the fused
// multiply-add and the float16 conversion below, dots.h, and the assembly in panels.h. The build
// turns off contraction, so the compiler rounds exactly where the source does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(DISAGG_AVX512) || defined(DISAGG_AVX2)
#include <immintrin.h>
#endif

#define INLINED __attribute__((always_inline))
#define ALWAYS_INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 16")

namespace disagg {

using Index = std::int64_t;
using Word = std::uint32_t;  // One float, or two bfloat16s with the first in the low half.
enum class Bf16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};
enum class Fp8 : std::uint8_t {};   // float8_e4m3fn.
enum class E8m0 : std::uint8_t {};  // 2^(byte - 127).

// kTileRows rows of two vectors each are the most sums that stay in registers. Up to
// kPairedRows rows have room for four vectors, and for their own values.
#if defined(DISAGG_AVX512)
constexpr Index kLanes = 16, kTileRows = 12, kPairedRows = 4;
#elif defined(DISAGG_AVX2)
constexpr Index kLanes = 8, kTileRows = 6, kPairedRows = 2;
#else
constexpr Index kLanes = 4, kTileRows = 4, kPairedRows = 2;
#endif
constexpr Index kCacheLineBytes = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef Word Words __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));

template <class T>
constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;
template <class T>
constexpr Index kPerWord = sizeof(Word) / sizeof(T);

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(DISAGG_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(DISAGG_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }
ALWAYS_INLINE Floats low_halves(Words pairs) { return (Floats)(pairs << 16); }
ALWAYS_INLINE Floats high_halves(Words pairs) { return (Floats)(pairs & 0xffff0000u); }
ALWAYS_INLINE Floats to_floats(Integers whole) { return __builtin_convertvector(whole, Floats); }
ALWAYS_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
ALWAYS_INLINE Integers larger(Integers a, Integers b) { return a > b ? a : b; }

// These two leave NaN as it is.
ALWAYS_INLINE Floats at_most(Floats x, float limit) { return x > limit ? splat(limit) : x; }
ALWAYS_INLINE Floats at_least(Floats x, float limit) { return x < limit ? splat(limit) : x; }

// Widens each lane. GCC 12 makes one instruction of this, and four of __builtin_convertvector.
template <class To, class From, Index... Lane>
ALWAYS_INLINE To extend(From lanes, std::integer_sequence<Index, Lane...>) {
  return To{lanes[Lane]...};
}

template <class To, class From>
ALWAYS_INLINE To extend(From lanes) {
  return extend<To>(lanes, std::make_integer_sequence<Index, kLanes>{});
}

// Of finite values. Narrower floats go through this, because it is quick for their denormals too.
ALWAYS_INLINE Floats from_float16(Halves halves) {
#if defined(DISAGG_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);  // GCC 12 warns of the unmasked one.
#elif defined(DISAGG_AVX2)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  const Words bits = __builtin_convertvector(halves, Words);
  const Floats normal = (Floats)(((bits & 0x7fffu) << 13) + (112u << 23));
  const Floats denormal = 2 * normal - 0x1p-14f;
  return (Floats)((Words)(denormal < normal ? denormal : normal) | (bits & 0x8000u) << 16);
#endif
}

// Reads the first `count` lanes; the rest are zero.
template <class Vector = Floats>
ALWAYS_INLINE Vector load(const void* from, Index count = kLanes) {
  if (__builtin_expect(count >= kLanes, 1)) {
    Vector whole;
    std::memcpy(&whole, from, sizeof whole);
    return whole;
  }
  Vector part{};
  if (count > 0) std::memcpy(&part, from, count * (sizeof part / kLanes));
  return part;
}

ALWAYS_INLINE Floats widen(const float* from, Index count = kLanes) { return load(from, count); }

ALWAYS_INLINE Floats widen(const Bf16* from, Index count = kLanes) {
  return low_halves(extend<Words>(load<Halves>(from, count)));
}

ALWAYS_INLINE Floats widen(const Fp8* from, Index count = kLanes) {
  const Halves codes = extend<Halves>(load<Bytes>(from, count));
  const Floats values = from_float16((codes + (codes & 0x80)) << 7) * 256.0f;
  // The code for NaN has come out as 480.
  return (Floats)((Words)values & 0x7fffffffu) > 448.0f ? splat(kNan) : values;
}

ALWAYS_INLINE Floats widen(const Float16* from) { return from_float16(load<Halves>(from)); }

ALWAYS_INLINE Floats widen(const E8m0* from) {
  return at_least((Floats)(extend<Words>(load<Bytes>(from)) << 23), 0x1p-127f);
}

ALWAYS_INLINE Floats widen(const std::uint8_t* from) {
  return to_floats(extend<Integers>(load<Bytes>(from)));
}

template <class Vector>
ALWAYS_INLINE void store_lanes(void* to, Vector lanes, Index count = kLanes) {
  if (__builtin_expect(count >= kLanes, 1)) {
    std::memcpy(to, &lanes, sizeof lanes);
  } else if (count > 0) {
    const Vector part = lanes;
    std::memcpy(to, &part, count * (sizeof part / kLanes));
  }
}

ALWAYS_INLINE void store(float* to, Floats values, Index count = kLanes) {
  store_lanes(to, values, count);
}

// Rounds to nearest, ties to even.
ALWAYS_INLINE void store(Bf16* to, Floats values, Index count = kLanes) {
#if defined(__AVX512BF16__)
  store_lanes(to, (Halves)_mm512_cvtneps_pbh(values), count);  // Denormals become zeros.
#else
  const Words bits = (Words)values;
  const Words rounded = values == values ? bits + 0x7fffu + ((bits >> 16) & 1u) : bits | 0x400000u;
  store_lanes(to, __builtin_convertvector(rounded >> 16, Halves), count);
#endif
}

// Rounds likewise, and saturates.
ALWAYS_INLINE void store(Fp8* to, Floats values, Index count = kLanes) {
  const Floats size = at_most((Floats)((Words)values & 0x7fffffffu), 448.0f);
  const Words bits = (Words)size;
  const Words normal = ((bits + 0x7ffffu + ((bits >> 20) & 1u)) >> 20) - (120u << 3);
  const Words denormal = (Words)(size + 0x1p14f) & 0xfu;  // The sum's last place is 2^-9.
  const Words code = size == size ? size < 0x1p-6f ? denormal : normal : Words{} + 0x7fu;
  store_lanes(to, __builtin_convertvector(code | ((Words)values >> 24 & 0x80u), Bytes), count);
}

template <class From, class To>
ALWAYS_INLINE void convert(const From* from, To* to, Index count, float scale = 1) {
  for (Index i = 0; i < count; i += kLanes) {
    store(to + i, widen(from + i, count - i) * scale, count - i);
  }
}

// Lane i of the result is lane Pick::lane(i) of a and b laid end to end.
template <class Pick, Index... Lane>
ALWAYS_INLINE Words shuffle(Words a, Words b, std::integer_sequence<Index, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(Lane)...);
#else
  return __builtin_shuffle(a, b, Words{Word(Pick::lane(Lane))...});
#endif
}

template <class Pick>
ALWAYS_INLINE Words shuffle(Words a, Words b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<Index, kLanes>{});
}

template <Index Distance>
struct Neighbour {
  static constexpr Index lane(Index i) { return i ^ Distance; }
};

// Combines the lanes as a tree, and leaves the result in all of them.
template <Index Distance = kLanes / 2, class Vector, class Combine>
ALWAYS_INLINE Vector reduce(Vector lanes, Combine combine) {
  lanes = combine(lanes, (Vector)shuffle<Neighbour<Distance>>((Words)lanes, (Words)lanes));
  if constexpr (Distance > 1) return reduce<Distance / 2>(lanes, combine);
  return lanes;
}

ALWAYS_INLINE float sum(Floats lanes) {
  return reduce(lanes, [](Floats a, Floats b) { return a + b; })[0];
}

// Interleaves one half of a and b, in runs of Run lanes, within each group of Group lanes.
template <Index Run, Index Group, Index Half>
struct Zip {
  static constexpr Index lane(Index i) {
    const Index run = i % Group / Run;
    return run % 2 * kLanes + i / Group * Group + Half * Group / 2 + run / 2 * Run + i % Run;
  }
};

template <Index Distance, Index Run, Index Group>
ALWAYS_INLINE void zip_rows(Words (&rows)[kLanes]) {
  UNROLL for (Index i = 0; i < kLanes; ++i) {
    if (i & Distance) continue;
    const Words a = rows[i], b = rows[i | Distance];
    rows[i] = shuffle<Zip<Run, Group, 0>>(a, b);
    rows[i | Distance] = shuffle<Zip<Run, Group, 1>>(a, b);
  }
}

// Transposes each 4 x 4 square, where shuffles are cheap, and then moves whole squares.
ALWAYS_INLINE void transpose(Words (&rows)[kLanes]) {
  zip_rows<2, 1, 4>(rows);
  zip_rows<1, 1, 4>(rows);
  if constexpr (kLanes >= 8) zip_rows<4, 4, 8>(rows);
  if constexpr (kLanes >= 16) zip_rows<8, 8, 16>(rows);
}

constexpr float kLog2E = 1.44269504f;

// 2^x for x up to 126, to within three units in the last place, or 0.011% if it is for bfloat16.
// It is exactly 1 at 0, and exactly 0 below -100, which keeps slow denormals out of later products.
template <class For = float>
ALWAYS_INLINE Floats power_of_two(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Leaves the biased exponent in the low bits.
  const Floats shifted = x + kRounder;
  const Floats fraction = x - (shifted - kRounder);
  constexpr float kTaylor[] = {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f,
                               2.40226507e-1f, 6.93147181e-1f, 1.0f};
  constexpr float kCubic[] = {2.42210959e-1f, 6.93282927e-1f, 1.0f};  // Minimax.
  Floats series = splat(kIsBf16<For> ? 5.50089311e-2f : 1.54035304e-4f);
  if constexpr (kIsBf16<For>) {
    UNROLL for (float term : kCubic) series = multiply_add(series, fraction, splat(term));
  } else {
    UNROLL for (float term : kTaylor) series = multiply_add(series, fraction, splat(term));
  }
  return x < -100.0f ? Floats{} : series * (Floats)((Words)shifted << 23);
}

ALWAYS_INLINE Floats silu(Floats x) {
  const Floats exponent = x * -kLog2E;
  return exponent > 126.0f ? Floats{} : x / (1.0f + power_of_two(exponent));
}

}  // namespace disagg
