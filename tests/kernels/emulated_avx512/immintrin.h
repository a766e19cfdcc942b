// Stands in for the compiler's header, so that the BF16 path's own source runs on any processor.
// These are the only intrinsics that it uses, written from the operation of VFMADD231PS, VDPBF16PS
// and VCVTPH2PS in Intel's manual. With AVX-512 F, all but the dot product are the real ones.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>

#if defined(__AVX512F__)
#include_next <immintrin.h>
#else
typedef float __m512 __attribute__((vector_size(64)));
typedef std::uint16_t __m512bh __attribute__((vector_size(64)));
typedef std::uint16_t __m256i __attribute__((vector_size(32)));

__attribute__((noinline)) inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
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
#endif

namespace emulated {

typedef std::uint32_t Words __attribute__((vector_size(64)));

inline __m512 flush_denormals(Words bits) {
  return (__m512)((bits & 0x7f800000u) == 0 ? bits & 0x80000000u : bits);
}

// The upper element of each pair is added first. Denormals count as zero, going in and coming out.
__attribute__((noinline)) inline __m512 dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  for (const int shift : {0, 16}) {
    const auto half = [&](__m512bh pairs) {
      return flush_denormals((Words)pairs << shift & 0xffff0000u);
    };
    sums = _mm512_fmadd_ps(half(a), half(b), flush_denormals((Words)sums));
  }
  return flush_denormals((Words)sums);
}

}  // namespace emulated

#define _mm512_dpbf16_ps emulated::dpbf16_ps
