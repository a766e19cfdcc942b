// How weights lie in memory, and packing them.
//
// A quantized panel is its outputs' row scales and then, for each group of columns, their group
// scales, their zero points and their codes. Codes come in chunks of kChunk columns, the last one
// padded, and lie as the dot products take them:
// - int8: each step has a word of each output, with four columns. They are unsigned: value + 128.
// - int4 and e2m1: likewise, with four columns in the bytes' low halves and the next in the high.
// - e4m3: each step has two columns of each output.
#pragma once

#include "panels.h"
#include "program.h"

namespace disagg {

constexpr Index bits_of(Element element) {
  switch (element) {
    case Element::kNone: return 0;
    case Element::kFloat: return 32;
    case Element::kBf16:
    case Element::kFloat16: return 16;
    case Element::kE2m1:
    case Element::kInt4: return 4;
    default: return 8;
  }
}

// What a weight is multiplied by.
enum class Operand { kFloats, kBf16Pairs, kBytes };

// Weights of one shape, one after another. A gated one has the gate in each panel's first vector
// and up in its second.
struct Matrix {
  char* data;
  Index rows, columns, gated;
  Index inputs;  // As many as the columns, unless a column order repeats some.
  Element element, scale_element;
  Index group;  // All the columns, if there are no group scales.
  Index has_zero_points;
  Index has_column_order;  // It follows each weight's panels.
  Index may_round_inputs;  // Not in a float32 model.

  bool quantized() const { return bits_of(element) <= 8; }
  Index row_bytes() const { return columns * bits_of(element) / 8; }
  Index padded_columns() const { return round_up(columns, kChunk); }
  Index groups() const { return ceil_div(columns, group); }
  Index scale_bytes() const { return bits_of(scale_element) / 8; }
  Index panels() const { return ceil_div(rows, gated ? kLanes : kPanel); }

  Operand operand() const {
    if (!may_round_inputs) return Operand::kFloats;
    if (element == Element::kBf16 || element == Element::kE4m3) {
      return kHasPairDot ? Operand::kBf16Pairs : Operand::kFloats;
    }
    return kHasByteDot ? Operand::kBytes : Operand::kFloats;
  }

  Index panel_bytes() const {
    if (!quantized()) return kPanel * row_bytes();
    const Index code_bytes = padded_columns() * bits_of(element) / 8;
    return kPanel * (sizeof(float) + groups() * (scale_bytes() + has_zero_points) + code_bytes);
  }

  Index weight_bytes() const {
    return panels() * panel_bytes() + has_column_order * padded_columns() * sizeof(std::int32_t);
  }

  char* panel(Index weight, Index index) const {
    return data + weight * weight_bytes() + index * panel_bytes();
  }

  // Stored column k is multiplied by the input's column order[k].
  std::int32_t* column_order(Index weight) const { return (std::int32_t*)panel(weight, panels()); }
};

// A weight as torch holds it.
struct Source {
  const char *data, *group_scales, *zero_points;
  const float* row_scales;
  const std::int32_t* column_order;
};

// From columns 0 to 7 in a word's nibbles, to the order 0 4 1 5 2 6 3 7.
constexpr Word interleave_nibbles(Word word) {
  word = (word & 0xff0000ffu) | (word & 0x0000ff00u) << 8 | (word & 0x00ff0000u) >> 8;
  return (word & 0xf00ff00fu) | (word & 0x00f000f0u) << 4 | (word & 0x0f000f00u) >> 4;
}

// Widening e4m3 to bfloat16 deals the outputs to a panel's two vectors, four at a time.
constexpr Index dealt_lane(Index lane) {
  return lane % kLanes / 4 * 8 + lane / kLanes * 4 + lane % 4;
}

inline void pack_quantized_row(const Matrix& matrix, const Source& source, Index row, Index lane,
                               char* panel) {
  const Index bits = bits_of(matrix.element), scale_bytes = matrix.scale_bytes();
  const Index row_bytes = matrix.row_bytes(), padded_bytes = matrix.padded_columns() * bits / 8;
  const Index group_bytes = round_up(matrix.group, kChunk) * bits / 8;
  const char* codes = source.data + row * row_bytes;
  const bool is_e4m3 = matrix.element == Element::kE4m3;
  // Unpacking takes e4m3's NaN for a number, so the row's scale stands in for it.
  const bool has_nan =
      is_e4m3 && (std::memchr(codes, 0x7f, row_bytes) || std::memchr(codes, 0xff, row_bytes));
  const float row_scale = has_nan ? kNan : source.row_scales[row];
  const Index code_lane = matrix.operand() == Operand::kBf16Pairs ? dealt_lane(lane) : lane;
  const auto put = [&](const void* from, Index bytes, Index place) INLINED {
    std::memcpy(panel + place * bytes, from, bytes);
    panel += kPanel * bytes;
  };
  put(&row_scale, sizeof row_scale, lane);
  for (Index group = 0, k = 0; group < matrix.groups(); ++group) {
    const Index index = row * matrix.groups() + group;
    if (scale_bytes) put(source.group_scales + index * scale_bytes, scale_bytes, lane);
    if (matrix.has_zero_points) put(source.zero_points + index, 1, lane);
    for (const Index end = std::min(padded_bytes, k + group_bytes); k < end; k += sizeof(Word)) {
      Word word = 0;
      if (k + Index(sizeof word) <= row_bytes) {
        std::memcpy(&word, codes + k, sizeof word);
      } else if (k < row_bytes) {
        std::memcpy(&word, codes + k, row_bytes - k);
      }
      if (is_e4m3) {
        for (const std::uint16_t pair : {word & 0xffffu, word >> 16}) put(&pair, 2, code_lane);
      } else {
        word = bits == 8 ? word ^ 0x80808080u : interleave_nibbles(word);
        put(&word, sizeof word, lane);
      }
    }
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
  if (matrix.has_column_order) {
    std::copy_n(gate.column_order, matrix.columns, matrix.column_order(weight));
  }
}

}  // namespace disagg
