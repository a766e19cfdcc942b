// LoRA: each row gains scale * B A x, with the A and B of its own adapter.
//
// A decode step has a row or two for each adapter, so its time is that of reading them. The rows
// of one adapter go together, and each A and B is read once, from front to back. A row's sums have
// one order, whichever rows go with it.
#pragma once

#include "program.h"

namespace disagg {

struct AdapterBound {
  Index slots;

  const char* check(const Batch& batch) const {
    for (Index row = 0; batch.adapters && row < batch.rows; ++row) {
      if (batch.adapters[row] >= slots) return "a token's adapter is in no slot";
    }
    return nullptr;
  }
};
EXPORT_OPERATION(AdapterBound)

// ops/lora.py describes the weights.
struct AddLora {
  Rows x, out;
  const void *a, *b;
  const std::int32_t* ranks;
  const float* scales;
  const std::int32_t* starts;
  Index slots, parts, max_rank;
  Element element;

  void operator()(const Step& step) const {
    if (!step.batch.adapters) return;
    Group* const groups = step.scratch.reserve<Group>(x.count(step.batch) + slots);
    const Index count = group_rows(step.batch, groups);
    step.pool.run(count * parts, {1, count * parts}, [&](Index begin, Index end, Index) {
      for (Index item = begin; item < end; ++item) {
        const Index after = std::min(item + 1, count * parts - 1);
        const Index next = groups[after / parts].slot * parts + after % parts;
        if (element == Element::kFloat) {
          add<float>(groups[item / parts], item % parts, next);
        } else {
          add<Bf16>(groups[item / parts], item % parts, next);
        }
      }
    });
  }

 private:
  // kRanks is RANK_STEP in core/adapters.py.
  static constexpr Index kRanks = 4, kGroupRows = kLanes == 16 ? 4 : 2, kMaxRank = 512;

  struct Group {
    Index slot, count, rows[kGroupRows];
  };

  // Fills `groups` with the rows that have an adapter, and returns their number. The entries after
  // those for the rows hold each slot's latest group.
  Index group_rows(const Batch& batch, Group* groups) const {
    const Index rows = x.count(batch);
    Index* const latest = reinterpret_cast<Index*>(groups + rows);
    std::fill_n(latest, slots, -1);
    Index count = 0;
    for (Index row = 0; row < rows; ++row) {
      const Index slot = batch.adapters[x.token_of(batch, row)];
      if (slot < 0) continue;
      if (latest[slot] < 0 || groups[latest[slot]].count == kGroupRows) {
        groups[latest[slot] = count++] = Group{slot, 0, {}};
      }
      Group& group = groups[latest[slot]];
      group.rows[group.count++] = row;
    }
    return count;
  }

  // `next` is the slot and part that this thread will probably read afterwards.
  template <class T, Index Count = kGroupRows>
  void add(const Group& group, Index part, Index next) const {
    if constexpr (Count > 1) {
      if (group.count < Count) return add<T, Count - 1>(group, part, next);
    }
    const Index index = group.slot * parts + part, rank = std::min<Index>(ranks[index], kMaxRank);
    const Index start = starts[part], width = starts[part + 1] - start;
    const T* const down = static_cast<const T*>(a) + index * max_rank * x.width;
    const T* const up = static_cast<const T*>(b) + (group.slot * out.width + start) * max_rank;
    const T* const following = static_cast<const T*>(a) + next * max_rank * x.width;
    const float* inputs[Count];
    float* outputs[Count];
    UNROLL for (Index i = 0; i < Count; ++i) {
      inputs[i] = x[group.rows[i]];
      outputs[i] = out[group.rows[i]] + start;
    }
    float low[kMaxRank][Count];
    for (Index r = 0; r < rank; r += kRanks) {
      const T* const rows = down + r * x.width;
      const T* const ahead = r + kRanks < rank ? rows + kRanks * x.width : up;
      shrink(inputs, rows, x.width, scales[index], ahead, low + r);
    }
    for (Index r = 0; r < rank; r += kRanks) {
      const T* const rows = up + r * width;
      expand(low + r, rows, width, r + kRanks < rank ? rows + kRanks * width : following, outputs);
    }
  }

  // Calls `body(column, count)` for each vector of kRanks rows, and fetches as much from `ahead`.
  template <class T, class Body>
  static ALWAYS_INLINE void stream(Index width, const T* ahead, const Body& body) {
    Index column = 0;
    for (; column + kLanes <= width; column += kLanes) {
      UNROLL for (Index i = 0; i < kRanks * kLanes; i += kCacheLineBytes / sizeof(T)) {
        __builtin_prefetch(ahead + kRanks * column + i, 0, 2);
      }
      body(column, kLanes);
    }
    if (column < width) body(column, width - column);
  }

  template <class T, Index Count>
  static ALWAYS_INLINE void shrink(const float* (&inputs)[Count], const T* rows, Index width,
                                   float scale, const T* ahead, float (*low)[Count]) {
    Floats sums[kRanks][Count] = {};
    stream(width, ahead, [&](Index column, Index count) INLINED {
      Floats values[Count];
      UNROLL for (Index i = 0; i < Count; ++i) values[i] = load(inputs[i] + column, count);
      UNROLL for (Index r = 0; r < kRanks; ++r) {
        const Floats weights = widen(rows + r * width + column, count);
        UNROLL for (Index i = 0; i < Count; ++i) {
          sums[r][i] = multiply_add(values[i], weights, sums[r][i]);
        }
      }
    });
    UNROLL for (Index r = 0; r < kRanks; ++r) {
      UNROLL for (Index i = 0; i < Count; ++i) low[r][i] = sum(sums[r][i]) * scale;
    }
  }

  template <class T, Index Count>
  static ALWAYS_INLINE void expand(const float (*low)[Count], const T* rows, Index width,
                                   const T* ahead, float* (&outputs)[Count]) {
    Floats factors[kRanks][Count];
    UNROLL for (Index r = 0; r < kRanks; ++r) {
      UNROLL for (Index i = 0; i < Count; ++i) factors[r][i] = splat(low[r][i]);
    }
    stream(width, ahead, [&](Index column, Index count) INLINED {
      Floats totals[Count];
      UNROLL for (Index i = 0; i < Count; ++i) totals[i] = load(outputs[i] + column, count);
      UNROLL for (Index r = 0; r < kRanks; ++r) {
        const Floats weights = widen(rows + r * width + column, count);
        UNROLL for (Index i = 0; i < Count; ++i) {
          totals[i] = multiply_add(factors[r][i], weights, totals[i]);
        }
      }
      UNROLL for (Index i = 0; i < Count; ++i) store(outputs[i] + column, totals[i], count);
    });
  }
};
EXPORT_OPERATION(AddLora)

// SwiGLU of rows of [gate | up], rounded as a gated linear layer rounds it.
struct SiluAndMul {
  Rows x, out;
  float limit;

  void operator()(const Step& step) const {
    const Index rows = x.count(step.batch);
    step.pool.run(rows, {4, rows}, [&](Index begin, Index end, Index) {
      for (Index row = begin; row < end; ++row) activate(x[row], out[row]);
    });
  }

 private:
  void activate(const float* from, float* to) const {
    for (Index i = 0; i < out.width; i += kLanes) {
      const Index count = out.width - i;
      const Floats gate = at_most(load(from + i, count), limit);
      const Floats up = at_least(at_most(load(from + out.width + i, count), limit), -limit);
      store(to + i, silu(gate) * up, count);
    }
  }
};
EXPORT_OPERATION(SiluAndMul)

}  // namespace disagg
