// Stands in for the compiler's header, so that the BF16 path's own source runs on any processor.
// These are the only intrinsics that it uses, written from their operation in Intel's manual. With
// AVX-512 F and BW, all but the dot products and the permutation of bytes are the real ones.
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
typedef std::uint8_t __m512i __attribute__((vector_size(64)));

__attribute__((noinline)) inline __m512i _mm512_shuffle_epi8(__m512i table, __m512i bytes) {
  for (int i = 0; i < 64; ++i) bytes[i] = bytes[i] & 128 ? 0 : table[i / 16 * 16 + bytes[i] % 16];
  return bytes;
}

__attribute__((noinline)) inline __m512i unpack_bytes(__m512i a, __m512i b, int first) {
  __m512i both{};
  for (int i = 0; i < 64; ++i) both[i] = (i % 2 ? b : a)[i / 16 * 16 + first + i % 16 / 2];
  return both;
}

#define _mm512_unpacklo_epi8(a, b) unpack_bytes(a, b, 0)
#define _mm512_unpackhi_epi8(a, b) unpack_bytes(a, b, 8)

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

typedef std::uint8_t Bytes __attribute__((vector_size(64)));

__attribute__((noinline)) inline __m512i dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  Words totals = (Words)sums;
  for (const int shift : {0, 8, 16, 24}) {
    totals += ((Words)a >> shift & 255) * ((((Words)b >> shift & 255) ^ 128) - 128);
  }
  return (__m512i)totals;
}

__attribute__((noinline)) inline __m512i permutex2var_epi8(__m512i a, __m512i index, __m512i b) {
  Bytes bytes = (Bytes)index;
  for (int i = 0; i < 64; ++i) bytes[i] = ((Bytes)(bytes[i] & 64 ? b : a))[bytes[i] % 64];
  return (__m512i)bytes;
}

}  // namespace emulated

#define _mm512_dpbf16_ps emulated::dpbf16_ps
#define _mm512_dpbusd_epi32 emulated::dpbusd_epi32
#define _mm512_permutex2var_epi8 emulated::permutex2var_epi8
