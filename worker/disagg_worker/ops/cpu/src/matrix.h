// How weights lie in memory, and packing them.
//
// A quantized panel is its outputs' row scales and then, for each group of columns, their group
// scales and their codes. A step of codes is 16 bits of each output, as the checkpoint has them.
// In int8 it is one byte of each output and then the next, which are quicker to widen so.
#pragma once

#include "panels.h"
#include "program.h"

namespace disagg {

constexpr Index bits_of(Element element) {
  switch (element) {
    case Element::kNone: return 0;
    case Element::kFloat: return 32;
    case Element::kBf16: return 16;
    case Element::kE2m1:
    case Element::kInt4: return 4;
    default: return 8;
  }
}

// Weights of one shape, one after another. A gated one has the gate in each panel's first vector
// and up in its second.
struct Matrix {
  char* data;
  Index rows, columns, gated;
  Element element, scale_element;
  Index group;  // All the columns, if there are no group scales.

  bool quantized() const { return bits_of(element) <= 8; }
  Index row_bytes() const { return columns * bits_of(element) / 8; }
  Index groups() const { return ceil_div(columns, group); }
  Index scale_bytes() const { return bits_of(scale_element) / 8; }
  Index panels() const { return ceil_div(rows, gated ? kLanes : kPanel); }

  Index panel_bytes() const {
    if (!quantized()) return kPanel * row_bytes();
    return kPanel * (sizeof(float) + groups() * scale_bytes() + ceil_div(row_bytes(), 2) * 2);
  }

  char* panel(Index weight, Index index) const {
    return data + (weight * panels() + index) * panel_bytes();
  }
};

// A weight as torch holds it.
struct Source {
  const char *data, *group_scales;
  const float* row_scales;
};

inline void pack_quantized_row(const Matrix& matrix, const Source& source, Index row, Index lane,
                               char* panel) {
  const Index row_bytes = matrix.row_bytes(), scale_bytes = matrix.scale_bytes();
  const Index group_bytes = matrix.group * bits_of(matrix.element) / 8;
  const char* codes = source.data + row * row_bytes;
  // Unpacking takes e4m3's NaN for a number, so the row's scale stands in for it.
  const bool has_nan = matrix.element == Element::kE4m3 &&
                       (std::memchr(codes, 0x7f, row_bytes) || std::memchr(codes, 0xff, row_bytes));
  const float row_scale = has_nan ? kNan : source.row_scales[row];
  const auto put = [&](const void* from, Index bytes, Index lane_bytes) {
    std::memcpy(panel + lane * lane_bytes, from, bytes);
    panel += kPanel * lane_bytes;
  };
  put(&row_scale, sizeof row_scale, sizeof row_scale);
  for (Index group = 0, k = 0; group < matrix.groups(); ++group) {
    const Index scale = (row * matrix.groups() + group) * scale_bytes;
    if (scale_bytes) put(source.group_scales + scale, scale_bytes, scale_bytes);
    const Index end = std::min(row_bytes, k + group_bytes);
    for (; k < end && matrix.element == Element::kInt8; ++k) put(codes + k, 1, 1);
    for (; k + 2 <= end; k += 2) put(codes + k, 2, 2);
    if (k < end) put(codes + k, 1, 2);
  }
}

// The last row also fills the rest of its panel. `up` is read only for a gated matrix.
inline void pack(const Matrix& matrix, Index weight, const Source& gate, const Source& up) {
  for (Index index = 0; index < matrix.panels(); ++index) {
    char* const panel = matrix.panel(weight, index);
    for (Index half = 0; half < 2; ++half) {
      const Source& source = matrix.gated && half ? up : gate;
      const Index first = (matrix.gated ? index : 2 * index + half) * kLanes;
      const Word* rows[kLanes];
      for (Index i = 0; i < kLanes; ++i) {
        const Index row = std::min(first + i, matrix.rows - 1);
        rows[i] = reinterpret_cast<const Word*>(source.data + row * matrix.row_bytes());
        if (matrix.quantized()) pack_quantized_row(matrix, source, row, half * kLanes + i, panel);
      }
      if (matrix.quantized()) continue;
      pack_half_panel(rows, matrix.row_bytes() / sizeof(Word), (Word*)panel + half * kLanes);
    }
  }
}

}  // namespace disagg
