// The one matrix product, which linear layers and both halves of attention share.
//
// The right-hand matrix is packed in panels of kPanel outputs. Step k of a panel is two vectors
// that hold word k of each output. An output thus has a lane to itself and is summed from k = 0
// upward, whatever the shape of the tile around it: this is why results do not depend on the batch.
#pragma once

#include <array>

#include "simd.h"

namespace disagg {

constexpr Index kPanel = 2 * kLanes;
constexpr Index kStepBytes = kPanel * sizeof(Word);
constexpr Index kStepLines = ceil_div(kStepBytes, kCacheLineBytes);

// The type of the left-hand matrix, when the panels hold T.
template <class T>
using Input = std::conditional_t<kHasPairDot, T, float>;

struct Panels {
  const Word* words;
  Index steps;
  Index stride;  // Words from one panel to the next.
  bool cold;     // They come from memory, so the next ones are worth fetching early.
};

ALWAYS_INLINE void pack_square(const Word* const* rows, Index k, Index steps, Word* half) {
  Words square[kLanes];
  UNROLL for (Index i = 0; i < kLanes; ++i) square[i] = load<Words>(rows[i] + k, steps);
  transpose(square);
  UNROLL for (Index i = 0; i < kLanes; ++i) {
    if (i < steps) store_lanes(half + (k + i) * kPanel, square[i]);
  }
}

// Packs kLanes rows of `steps` words as one of a panel's two vectors.
inline void pack_half_panel(const Word* const* rows, Index steps, Word* half) {
  Index k = 0;
  for (; k + kLanes <= steps; k += kLanes) pack_square(rows, k, kLanes, half);
  if (k < steps) pack_square(rows, k, steps - k, half);
}

// sums += a * b
ALWAYS_INLINE void accumulate(Floats a, Floats b, Floats& sums) {
#if defined(DISAGG_AVX2)
  // A full tile needs all 16 registers. Left to choose the order and the form of these, GCC moves
  // sums from one register to another, and spills some.
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#else
  sums = multiply_add(a, b, sums);
#endif
}

// The weights that go with the first or the second input of a step.
template <class T>
ALWAYS_INLINE Floats weights_at(const Word* vector, Index half) {
  const Words words = load<Words>(vector);
  return !kIsBf16<T> ? (Floats)words : half ? high_halves(words) : low_halves(words);
}

// Adds one step of Width panels, which are `stride` words apart.
template <class T, Index Rows, Index Width>
ALWAYS_INLINE void accumulate_step(const Input<T>* x, Index x_stride, const Word*& step,
                                   Index stride, Floats (&sums)[Width][Rows][2]) {
  if constexpr (kIsBf16<Input<T>>) {
    UNROLL for (Index p = 0; p < Width; ++p) {
      const Word* words = step + p * stride;
      const Words first = load<Words>(words), second = load<Words>(words + kLanes);
      UNROLL for (Index row = 0; row < Rows; ++row) {
        Word pair;
        std::memcpy(&pair, x + row * x_stride, sizeof pair);
        sums[p][row][0] = pair_dot(first, pair + Words{}, sums[p][row][0]);
        sums[p][row][1] = pair_dot(second, pair + Words{}, sums[p][row][1]);
      }
    }
  } else {
    UNROLL for (Index half = 0; half < kPerWord<T>; ++half) {
      UNROLL for (Index p = 0; p < Width; ++p) {
        const Floats first = weights_at<T>(step + p * stride, half);
        const Floats second = weights_at<T>(step + p * stride + kLanes, half);
        UNROLL for (Index row = 0; row < Rows; ++row) {
          const Floats value = splat(x[row * x_stride + half]);
          accumulate(first, value, sums[p][row][0]);
          accumulate(second, value, sums[p][row][1]);
        }
      }
      // Makes the compiler load weights again for the other half, instead of spilling a sum.
      asm volatile("" : "+r"(step));
    }
  }
}

// Memory to fetch while a tile runs: `stride_bytes` more for each cache line that the tile reads.
struct Prefetch {
  const char* next;
  Index stride_bytes;
};

// Multiplies Rows rows by Width panels, into out[panel][row][2]. With Resume, the sums go on from
// what is there.
template <class T, Index Rows, Index Width, bool Resume = false>
void multiply_tile(const Input<T>* x, Index x_stride, Panels panels, Prefetch prefetch,
                   Floats* out) {
  Floats sums[Width][Rows][2] = {};
  if constexpr (Resume) {
    static_assert(Width == 1);
    UNROLL for (Index i = 0; i < 2 * Rows; ++i) sums[0][i / 2][i % 2] = out[i];
  }
  const Word* const end = panels.words + panels.steps * kPanel;
  for (const Word* step = panels.words; step != end; step += kPanel, x += kPerWord<T>) {
    UNROLL for (Index line = 0; line < kStepLines; ++line) {
      UNROLL for (Index p = 0; p < Width; ++p) {
        __builtin_prefetch(prefetch.next + p * panels.stride * sizeof(Word), 0, 3);
      }
      prefetch.next += prefetch.stride_bytes;
    }
    accumulate_step<T>(x, x_stride, step, panels.stride, sums);
  }
  UNROLL for (Index p = 0; p < Width; ++p) {
    UNROLL for (Index row = 0; row < Rows; ++row) {
      *out++ = sums[p][row][0];
      *out++ = sums[p][row][1];
    }
  }
}

// Few rows take several panels at once, for more independent sums and more streams from memory.
constexpr Index widest_tile(Index rows) { return rows == 1 ? 4 : rows <= kPairedRows ? 2 : 1; }

template <class T, Index... Row>
constexpr auto list_tiles(std::integer_sequence<Index, Row...>) {
  return std::array{std::array{&multiply_tile<T, Row + 1, 1>,
                               &multiply_tile<T, Row + 1, std::min<Index>(2, widest_tile(Row + 1))>,
                               &multiply_tile<T, Row + 1, widest_tile(Row + 1)>}...};
}

// The tile of each shape, as [rows - 1][width / 2].
template <class T>
constexpr auto kTiles = list_tiles<T>(std::make_integer_sequence<Index, kTileRows>{});

// Calls finish(row, panel, first, second) with the sums of each row and each panel in [begin, end).
template <class T, class Finish>
ALWAYS_INLINE void multiply(const Input<T>* x, Index x_stride, Index rows, Panels panels,
                            Index begin, Index end, Finish finish) {
  const Index tiles = ceil_div(rows, kTileRows), tile_rows = ceil_div(rows, tiles);
  const Index panel_bytes = panels.stride * sizeof(Word);
  // The tiles that share a panel each fetch a part of the next one, so memory is never idle. A
  // single tile is bound by memory, and does best with only a little in flight.
  constexpr Index kInFlightBytes = 32 * kStepBytes;
  const Index stride_bytes = panels.cold * ceil_div(std::min(kStepBytes, kCacheLineBytes), tiles);
  const Index share_bytes = panels.cold * panel_bytes / tiles;
  for (Index panel = begin, width = widest_tile(rows); panel < end; panel += width) {
    while (panel + width > end) width /= 2;
    const Panels part{panels.words + panel * panels.stride, panels.steps, panels.stride, false};
    const char* ahead = reinterpret_cast<const char*>(part.words);
    if (panels.cold) ahead += tiles > 1 ? panel_bytes : kInFlightBytes / width;
    for (Index row = 0; row < rows; row += tile_rows, ahead += share_bytes) {
      const Index count = std::min(tile_rows, rows - row);
      Floats sums[2 * kTileRows];
      const auto tile = kTiles<T>[count - 1][width / 2];
      tile(x + row * x_stride, x_stride, part, {ahead, stride_bytes}, sums);
      const Floats* next = sums;
      for (Index p = 0; p < width; ++p) {
        for (Index r = 0; r < count; ++r, next += 2) finish(row + r, panel + p, next[0], next[1]);
      }
    }
  }
}

}  // namespace disagg
