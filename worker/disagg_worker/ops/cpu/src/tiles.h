// The left-hand matrix of a product, laid out for the loop that reads it.
//
// Rows are shared evenly among tiles of up to kTileRows. A tile holds kRun values of each of its
// rows, then the next kRun of each, and so on. One pointer thus reaches every row at a constant
// offset, and rows whose width is a power of two do not fall into one set of the cache.
#pragma once

#include "simd.h"

namespace disagg {

constexpr Index kRun = 32;
// Quantized weights are read this many columns at a time, so rows end in zeros up to a multiple.
constexpr Index kChunk = 16;

// Where a value of its first row is, in a tile of that height. Each further row is kRun later.
constexpr Index place_in_tile(Index height, std::size_t column) {
  return column + column / kRun * kRun * (height - 1);
}

template <class T>
class Tiles {
 public:
  static Index size_of(Index rows, Index columns) { return rows * round_up(columns, kRun); }

  Tiles() = default;
  Tiles(void* memory, Index rows, Index columns, Index most_rows = kTileRows)
      : data_(static_cast<T*>(memory)),
        rows_(rows),
        columns_(columns),
        count_(ceil_div(rows, most_rows)),
        height_(count_ == 1 ? rows : ceil_div(rows, count_)) {}

  Index rows() const { return rows_; }
  Index count() const { return count_; }
  const T* first() const { return data_; }

  // Calls body(first row, height, values) for each tile.
  template <class Body>
  ALWAYS_INLINE void for_each(const Body& body) const {
    for (Index top = 0; top < rows_; top += height_) {
      body(top, std::min(height_, rows_ - top), data_ + size_of(top, columns_));
    }
  }

  // `source(row)` gives each row's floats.
  template <class Source>
  void fill(const Source& source, float scale = 1) const {
    for_each([&, columns = columns_](Index top, Index height, T* tile) {
      for (Index row = 0; row < height; ++row) {
        const float* from = source(top + row);
        for (Index k = 0; k < round_up(columns, kChunk); k += kLanes) {
          store(tile + place_in_tile(height, k) + row * kRun, load(from + k, columns - k) * scale);
        }
      }
    });
  }

 private:
  T* data_;
  Index rows_, columns_, count_, height_;
};

}  // namespace disagg
