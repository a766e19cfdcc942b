// The dot products and byte shuffles that generic vectors cannot express.
#pragma once

#include "simd.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace disagg {

// The same four bytes in every lane.
ALWAYS_INLINE Words broadcast(const void* from) {
  Word word;
  std::memcpy(&word, from, sizeof word);
  return word + Words{};
}

#if defined(DISAGG_BF16)
constexpr bool kHasPairDot = true;

// Adds the products of both bfloat16s of each word to that lane's sum.
ALWAYS_INLINE Floats pair_dot(Words a, Words b, Floats sums) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

// Each byte's entry in a table of 128. Its top bit is ignored.
ALWAYS_INLINE Words look_up_128(Words bytes, const std::uint8_t* table) {
  const Words first = load<Words>(table), second = load<Words>(table + sizeof first);
  return (Words)_mm512_permutex2var_epi8((__m512i)first, (__m512i)bytes, (__m512i)second);
}

// Of each 16 bytes, the first eight of `low` and `high` alternate in one result, and the rest in
// the other.
ALWAYS_INLINE void zip_bytes(Words low, Words high, Words (&zipped)[2]) {
  zipped[0] = (Words)_mm512_unpacklo_epi8((__m512i)low, (__m512i)high);
  zipped[1] = (Words)_mm512_unpackhi_epi8((__m512i)low, (__m512i)high);
}
#else
constexpr bool kHasPairDot = false;
Floats pair_dot(Words a, Words b, Floats sums);
#endif

#if defined(DISAGG_AVX512) || defined(DISAGG_AVX2)
constexpr bool kHasByteDot = true;
#else
constexpr bool kHasByteDot = false;
#endif

// Without VNNI, two products are added in 16 bits, which codes above 128 would overflow.
#if defined(DISAGG_VNNI)
constexpr bool kHasFullByteDot = true;
#else
constexpr bool kHasFullByteDot = false;
#endif

// Adds the products of each word's four unsigned codes and four signed inputs to that lane's sum.
// With Centred, each code counts as 128 less.
template <bool Centred>
Words byte_dot(Words codes, Words inputs, Words sums);

#if defined(DISAGG_VNNI)
template <>
ALWAYS_INLINE Words byte_dot<false>(Words codes, Words inputs, Words sums) {
#if defined(__AVX512VNNI__)
  // With the intrinsic, GCC 12 copies each sum to another register and back.
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
#else
  sums = (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
#endif
  return sums;
}
#elif defined(DISAGG_AVX512)
template <bool Centred>
ALWAYS_INLINE Words byte_dot(Words codes, Words inputs, Words sums) {
  __m512i a = (__m512i)codes, b = (__m512i)inputs;
  if constexpr (Centred) {  // The inputs take the values' signs.
    const __m512i values = (__m512i)(codes ^ 0x80808080u);
    a = _mm512_abs_epi8(values);
    b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(values), __m512i{}, b);
  }
  sums += (Words)_mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1));
  asm volatile("" : "+v"(sums));  // Keeps GCC from putting the additions off, and spilling.
  return sums;
}
#elif defined(DISAGG_AVX2)
template <bool Centred>
ALWAYS_INLINE Words byte_dot(Words codes, Words inputs, Words sums) {
  __m256i a = (__m256i)codes, b = (__m256i)inputs;
  if constexpr (Centred) {  // The inputs take the values' signs.
    const __m256i values = (__m256i)(codes ^ 0x80808080u);
    a = _mm256_abs_epi8(values);
    b = _mm256_sign_epi8(b, values);
  }
  sums += (Words)_mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1));
  asm volatile("" : "+x"(sums));  // Keeps GCC from putting the additions off, and spilling.
  return sums;
}
#endif

typedef std::uint8_t Table __attribute__((vector_size(16)));

// Each byte's entry in the table. Bytes are below 16.
ALWAYS_INLINE Words look_up(Words bytes, Table table) {
#if defined(DISAGG_AVX512) || defined(DISAGG_AVX2)
  typedef Word Quarter __attribute__((vector_size(16)));
  Words tables;
  UNROLL for (Index lane = 0; lane < kLanes; ++lane) tables[lane] = ((Quarter)table)[lane % 4];
#endif
#if defined(DISAGG_AVX512)
  return (Words)_mm512_shuffle_epi8((__m512i)tables, (__m512i)bytes);
#elif defined(DISAGG_AVX2)
  return (Words)_mm256_shuffle_epi8((__m256i)tables, (__m256i)bytes);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)bytes);
#else
  Table entries{};
  UNROLL for (std::uint8_t i = 0; i < 16; ++i) entries |= (Table)((Table)bytes == i) & table[i];
  return (Words)entries;
#endif
}

// Each lane's lowest byte.
ALWAYS_INLINE Bytes low_bytes(Words words) {
#if defined(DISAGG_AVX2)  // GCC 12 would move them one by one.
  const __m256i four = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0c080400));
  const __m128i low = _mm256_castsi256_si128(four), high = _mm256_extracti128_si256(four, 1);
  return (Bytes)_mm_cvtsi128_si64(_mm_unpacklo_epi32(low, high));
#else
  return __builtin_convertvector(words, Bytes);
#endif
}

}  // namespace disagg
