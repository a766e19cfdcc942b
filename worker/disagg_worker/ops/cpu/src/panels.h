// The one matrix product, which linear layers and both halves of attention share.
//
// The right-hand matrix is packed in panels of kPanel outputs. Step k of a panel is two vectors
// that hold word k of each output. An output thus has a lane to itself and is summed from k = 0
// upward, whatever the shape of the tile around it: this is why results do not depend on the batch.
#pragma once

#include <array>

#include "dots.h"
#include "tiles.h"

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
#if defined(DISAGG_AVX2) || defined(__AVX512F__)
  // A full tile needs most registers. Left to choose the order and the form of these, GCC moves
  // sums from one register to another, and spills some.
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
  sums = multiply_add(a, b, sums);
#endif
}

// The same for both of a panel's vectors. With `embedded`, AVX-512 reads the value within each
// instruction, which spares the processor's front end and burdens its load ports.
ALWAYS_INLINE void accumulate(Floats first, Floats second, const float& value, Floats (&sums)[2],
                              [[maybe_unused]] bool embedded) {
#if defined(DISAGG_AVX2)
  Floats lanes;  // Within one statement, it cannot push a sum out of the registers.
  asm volatile("vbroadcastss %5, %2; vfmadd231ps %2, %3, %0; vfmadd231ps %2, %4, %1"
               : "+&x"(sums[0]), "+x"(sums[1]), "=&x"(lanes)
               : "x"(first), "x"(second), "m"(value));
#else
#if defined(__AVX512F__)
  if (embedded) {
    asm volatile("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums[0]) : "v"(first), "m"(value));
    asm volatile("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums[1]) : "v"(second), "m"(value));
    return;
  }
#endif
  const Floats lanes = splat(value);
  accumulate(first, lanes, sums[0]);
  accumulate(second, lanes, sums[1]);
#endif
}

// The same for two bfloat16 columns of every row of a tile.
template <Index Rows>
ALWAYS_INLINE void accumulate_pairs(Words first, Words second, const Bf16* x,
                                    Floats (&sums)[Rows][2]) {
  UNROLL for (Index row = 0; row < Rows; ++row) {
    const Words pair = broadcast(x + row * kRun);
    sums[row][0] = pair_dot(first, pair, sums[row][0]);
    sums[row][1] = pair_dot(second, pair, sums[row][1]);
  }
}

// Calls body(row, half) for each of a tile's sums. UNROLL comes too late in GCC's passes to keep
// an array in registers across nested loops.
template <class Body, Index... Sum>
ALWAYS_INLINE void for_each_sum(const Body& body, std::integer_sequence<Index, Sum...>) {
  (body(Sum / 2, Sum % 2), ...);
}

template <Index Rows, class Body>
ALWAYS_INLINE void for_each_sum(const Body& body) {
  for_each_sum(body, std::make_integer_sequence<Index, 2 * Rows>{});
}

// The weights that go with the first or the second input of a step.
template <class T>
ALWAYS_INLINE Floats weights_at(const Word* vector, Index half) {
  const Words words = load<Words>(vector);
  return !kIsBf16<T> ? (Floats)words : half ? high_halves(words) : low_halves(words);
}

// Adds one step of Width panels, which are `stride` words apart.
template <class T, Index Rows, Index Width>
ALWAYS_INLINE void accumulate_step(const Input<T>* x, const Word*& step, Index stride,
                                   Floats (&sums)[Width][Rows][2]) {
  if constexpr (kIsBf16<Input<T>>) {
    UNROLL for (Index p = 0; p < Width; ++p) {
      const Word* words = step + p * stride;
      accumulate_pairs<Rows>(load<Words>(words), load<Words>(words + kLanes), x, sums[p]);
    }
  } else {
    UNROLL for (Index half = 0; half < kPerWord<T>; ++half) {
      UNROLL for (Index p = 0; p < Width; ++p) {
        const Floats first = weights_at<T>(step + p * stride, half);
        const Floats second = weights_at<T>(step + p * stride + kLanes, half);
        UNROLL for (Index row = 0; row < Rows; ++row) {
          accumulate(first, second, x[row * kRun + half], sums[p][row], Width == 1 && row % 2);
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

  template <Index Width = 1>
  ALWAYS_INLINE void step(Index panel_bytes = 0) {
    UNROLL for (Index line = 0; line < kStepLines; ++line, next += stride_bytes) {
      UNROLL for (Index p = 0; p < Width; ++p) __builtin_prefetch(next + p * panel_bytes, 0, 2);
    }
  }
};

// Multiplies a tile of Rows rows by Width panels, into out[panel][row][2]. With Resume, the sums go
// on from what is there.
template <class T, Index Rows, Index Width, class Ahead, bool Resume = false>
void multiply_tile(const Input<T>* tile, const Panels& panels, Ahead& prefetch, Floats* out) {
  Ahead ahead = prefetch;  // In registers.
  Floats sums[Width][Rows][2];
  for_each_sum<Width * Rows>([&](Index i, Index half) INLINED {
    sums[i / Rows][i % Rows][half] = Resume ? out[2 * i + half] : Floats{};
  });
  const Index stride = panels.stride;
  const Word *step = panels.words, *const end = step + panels.steps * kPanel;
  for (; step != end; tile += Rows * kRun) {
    const Word* const stop = step + std::min<Index>(end - step, kRun / kPerWord<T> * kPanel);
    const Input<T>* x = tile;
    do {
      ahead.template step<Width>(stride * sizeof(Word));
      accumulate_step<T>(x, step, stride, sums);
      step += kPanel, x += kPerWord<T>;
    } while (step != stop);
  }
  prefetch = ahead;
  for_each_sum<Width * Rows>(
      [&](Index i, Index half) INLINED { *out++ = sums[i / Rows][i % Rows][half]; });
}

// Few rows take several panels at once, for more independent sums and more streams from memory.
constexpr Index widest_tile(Index rows) { return rows == 1 ? 4 : rows <= kPairedRows ? 2 : 1; }

template <class T, class Ahead, Index... Row>
constexpr auto list_tiles(std::integer_sequence<Index, Row...>) {
  return std::array{
      std::array{&multiply_tile<T, Row + 1, 1, Ahead>,
                 &multiply_tile<T, Row + 1, std::min<Index>(2, widest_tile(Row + 1)), Ahead>,
                 &multiply_tile<T, Row + 1, widest_tile(Row + 1), Ahead>}...};
}

// The tile of each shape, as [rows - 1][width / 2].
template <class T, class Ahead = Prefetch, Index MostRows = kTileRows>
constexpr auto kTiles = list_tiles<T, Ahead>(std::make_integer_sequence<Index, MostRows>{});

// Multiplies one tile by `count` panels that are in the cache, into out[panel][row][2].
template <class T, Index MostRows, class Ahead>
ALWAYS_INLINE void multiply_cached(const Input<T>* tile, Index height, Panels panels, Index count,
                                   Ahead& ahead, Floats* out) {
  for (Index width = widest_tile(height); count > 0; count -= width) {
    while (width > count) width /= 2;
    kTiles<T, Ahead, MostRows>[height - 1][width / 2](tile, panels, ahead, out);
    panels.words += width * panels.stride;
    out += 2 * width * height;
  }
}

// Panels in memory, and how a kernel goes through them.
struct PanelStream {
  const char* first;
  Index panel_bytes;
  Index fetches;  // Calls of Prefetch::step for each panel.
  Index widest;   // Panels at once.
};

// Has `run` multiply each tile by the panels in [begin, end), and calls
// finish(row, panel, first, second) with the sums of each row and each panel. Rows' results lie too
// far apart for the processor to guess, so finish.prefetch(row, panel) comes first.
template <class T, class Run, class Finish>
ALWAYS_INLINE void stream_panels(const Tiles<T>& x, PanelStream stream, Index begin, Index end,
                                 Run run, Finish finish) {
  // The tiles that share a panel each fetch a part of the next one, so memory is never idle. A
  // single tile is bound by memory, and does best with only a little in flight.
  constexpr Index kInFlightBytes = 32 * kStepBytes;
  const Index share_bytes = stream.panel_bytes / x.count();
  const Index stride_bytes = ceil_div(share_bytes, stream.fetches * kStepLines);
  for (Index width = stream.widest; begin < end; width /= 2) {
    // Panels that are read at once lie far apart, so that each runs on into the one after it.
    const Index apart = (end - begin) / width;
    const Index lead_bytes = x.count() > 1 ? stream.panel_bytes : kInFlightBytes / width;
    for (Index panel = begin; panel < begin + apart; ++panel) {
      const char* const start = stream.first + panel * stream.panel_bytes;
      const char* ahead = start + lead_bytes;
      x.for_each([&](Index top, Index height, const T* tile) INLINED {
        Floats sums[2 * kTileRows];
        for (Index r = 0; r < height && width == 1; ++r) finish.prefetch(top + r, panel);
        run(tile, height, start, width, apart * stream.panel_bytes, {ahead, stride_bytes}, sums);
        ahead += share_bytes;
        const Floats* next = sums;
        for (Index p = panel; p < begin + width * apart; p += apart) {
          for (Index r = 0; r < height; ++r, next += 2) finish(top + r, p, next[0], next[1]);
        }
      });
    }
    begin += width * apart;
  }
}

// That, for panels of T with `steps` steps.
template <class T, class Finish>
ALWAYS_INLINE void multiply(const Tiles<Input<T>>& x, const char* panels, Index steps, Index begin,
                            Index end, Finish finish) {
  const auto run = [steps](const Input<T>* tile, Index height, const char* panel, Index width,
                           Index stride, Prefetch ahead, Floats* out) INLINED {
    const Panels part{(const Word*)panel, steps, stride / Index(sizeof(Word))};
    kTiles<T>[height - 1][width / 2](tile, part, ahead, out);
  };
  const PanelStream stream{panels, steps * kStepBytes, steps, widest_tile(x.rows())};
  stream_panels(x, stream, begin, end, run, finish);
}

}  // namespace disagg
