// Stands in for the compiler's header, so that the AVX-512 path's own source runs on any processor.
// These are the only intrinsics that it uses, written from the operation of VFMADD231PS, VDPBF16PS
// and VCVTPH2PS in Intel's manual.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

typedef float __m512 __attribute__((vector_size(64)));
typedef std::uint16_t __m512bh __attribute__((vector_size(64)));
typedef std::uint16_t __m256i __attribute__((vector_size(32)));

namespace emulated {

inline float flush_denormal(float value) {
  return std::fabs(value) < 0x1p-126f ? std::copysign(0.0f, value) : value;
}

inline float widen(std::uint16_t half) {
  const std::uint32_t bits = std::uint32_t{half} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return flush_denormal(value);
}

}  // namespace emulated

__attribute__((noinline)) inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

// The upper element of each pair is added first. Denormals count as zero, going in and coming out.
__attribute__((noinline)) inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  using namespace emulated;
  for (int lane = 0; lane < 16; ++lane) {
    float sum = flush_denormal(sums[lane]);
    for (int i = 2 * lane + 1; i >= 2 * lane; --i) {
      sum = flush_denormal(std::fma(widen(a[i]), widen(b[i]), sum));
    }
    sums[lane] = sum;
  }
  return sums;
}

__attribute__((noinline)) inline __m512 _mm512_maskz_cvtph_ps(int mask, __m256i halves) {
  __m512 values{};
  for (int lane = 0; lane < 16; ++lane) {
    const int exponent = halves[lane] >> 10 & 31, fraction = halves[lane] & 1023;
    const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                       : exponent == 0 ? fraction * 0x1p-24f
                                       : (1024 + fraction) * 0x1p-25f * (1 << exponent);
    if (mask >> lane & 1) values[lane] = halves[lane] >> 15 ? -size : size;
  }
  return values;
}
