// Gated DeltaNet, and the gates that its models put around other layers. See ops/recurrent.py.
//
// Tokens are taken one at a time, from the last full block's state. A token's result therefore has
// the same bits whether its predecessors are new or replayed.
#pragma once

#include "rowwise.h"

namespace disagg {

ALWAYS_INLINE Floats sigmoid(Floats x) {
  return 1.0f / (1.0f + power_of_two(at_most(x * -kLog2E, 126.0f)));
}

struct GatedDeltaRule {
  Rows qkv, gates, out;
  Index key_heads, group, key_dim, value_dim, taps;
  const float *filters, *log_rates, *step_biases;  // The filters are [key head, tap, channel].
  float *inputs, *states;
  Index input_stride, state_stride, blocks, block_tokens, cache_group;
  float epsilon;

  const char* check(const Batch& batch) const {
    if (cache_group >= batch.groups) return "the batch has no block table for a group of caches";
    for (Index number = 0; number < batch.sequences; ++number) {
      const Sequence sequence = sequence_at(batch, number);
      const Index end = ceil_div(sequence.end, block_tokens);
      if (end > batch.table_width) return "a block table is too short";
      for (Index i = std::max<Index>(0, sequence.start / block_tokens - 1); i < end; ++i) {
        const Index least = i * block_tokens < sequence.start ? 0 : kNoBlock;
        if (sequence.table[i] < least || sequence.table[i] >= blocks) {
          return "a block table lacks a state, or names a block outside the pool";
        }
      }
    }
    return nullptr;
  }

  void operator()(const Step& step) const {
    const Batch& batch = step.batch;
    // Each thread's state, and its token's query, key and value.
    const Index own = round_up(key_dim * value_dim + 2 * key_dim + value_dim, kLanes);
    const Index new_floats = round_up(batch.own_rows * key_heads * width(), kLanes);
    float* fresh = step.scratch.reserve<float>(new_floats + step.pool.threads() * own);
    step.for_each_row(batch.own_rows, [&](Index row) { keep(batch, row, fresh); });
    const Index heads = key_heads * group;
    step.pool.run(batch.sequences * heads, {1, 1}, [&](Index begin, Index end, Index thread) {
      for (Index item = begin; item < end; ++item) {
        const Sequence sequence = sequence_at(batch, item / heads);
        scan(sequence, item % heads, fresh, fresh + new_floats + thread * own);
      }
    });
  }

 private:
  static constexpr Index kNoBlock = -1, kStripVectors = 4;

  struct Sequence {
    Index first_row, start, end;
    const std::int32_t* table;
  };

  Sequence sequence_at(const Batch& batch, Index number) const {
    const Index first = batch.row_starts[number], start = batch.positions[first];
    const Index end = start + batch.row_starts[number + 1] - first;
    return {first, start, end, batch.table(cache_group, number)};
  }

  // Of one key head's input.
  Index channels() const { return 2 * key_dim + group * value_dim; }
  Index width() const { return channels() + 2 * group; }

  float* cached(Index block, Index key_head, Index position) const {
    const Index row = key_head * block_tokens + position % block_tokens;
    return inputs + block * input_stride + row * width();
  }

  // Orders a token's inputs by key head, and caches them.
  void keep(const Batch& batch, Index row, float* fresh) const {
    const Index position = batch.positions[row], keys = key_heads * key_dim;
    const Index block = batch.table(cache_group, batch.sequence_of(row))[position / block_tokens];
    for (Index head = 0; head < key_heads; ++head) {
      float* const input = fresh + (row * key_heads + head) * width();
      float* to = std::copy_n(qkv[row] + head * key_dim, key_dim, input);
      to = std::copy_n(qkv[row] + keys + head * key_dim, key_dim, to);
      to = std::copy_n(qkv[row] + 2 * keys + head * group * value_dim, group * value_dim, to);
      to = std::copy_n(gates[row] + head * group, group, to);
      std::copy_n(gates[row] + (key_heads + head) * group, group, to);
      if (block != kNoBlock) std::copy_n(input, width(), cached(block, head, position));
    }
  }

  void scan(const Sequence& sequence, Index head, const float* fresh, float* state) const {
    const Index key_head = head / group, member = head % group, size = key_dim * value_dim;
    float *query = state + size, *key = query + key_dim, *value = key + key_dim;
    const auto state_in = [&](Index block) { return states + block * state_stride + head * size; };
    const auto input = [&](Index position) -> const float* {
      const Index row = sequence.first_row + position - sequence.start;
      if (position >= sequence.start) return fresh + (row * key_heads + key_head) * width();
      return cached(sequence.table[position / block_tokens], key_head, position);
    };
    const Index full = sequence.start / block_tokens;
    if (full) {
      std::copy_n(state_in(sequence.table[full - 1]), size, state);
    } else {
      std::fill_n(state, size, 0.0f);
    }
    for (Index position = full * block_tokens; position < sequence.end; ++position) {
      convolve(input, position, key_head, 0, 2 * key_dim, query);
      convolve(input, position, key_head, 2 * key_dim + member * value_dim, value_dim, value);
      to_length(query, 1 / std::sqrt(float(key_dim)));
      to_length(key, 1);
      const float* gate = input(position) + channels() + member;
      const float time_step = gate[group] + step_biases[head];
      const float softplus = time_step > 20 ? time_step : std::log1p(std::exp(time_step));
      const float decay = std::exp(-std::exp(log_rates[head]) * softplus);
      const float strength = 1 / (1 + std::exp(-gate[0]));
      // The outputs take the values' place.
      Index column = 0;
      for (; column + kStripVectors * kLanes <= value_dim; column += kStripVectors * kLanes) {
        update<kStripVectors>(query, key, decay, strength, kLanes, state + column, value + column);
      }
      for (; column < value_dim; column += kLanes) {
        update<1>(query, key, decay, strength, value_dim - column, state + column, value + column);
      }
      if (position < sequence.start) continue;
      const Index row = sequence.first_row + position - sequence.start;
      std::copy_n(value, value_dim, out[row] + head * value_dim);
      const Index block = sequence.table[position / block_tokens];
      if ((position + 1) % block_tokens == 0 && block != kNoBlock) {
        std::copy_n(state, size, state_in(block));
      }
    }
  }

  template <class Input>
  void convolve(const Input& input, Index position, Index key_head, Index first, Index count,
                float* to) const {
    std::fill_n(to, count, 0.0f);
    for (Index tap = std::max<Index>(0, taps - 1 - position); tap < taps; ++tap) {
      const float* x = input(position - (taps - 1) + tap) + first;
      const float* filter = filters + (key_head * taps + tap) * channels() + first;
      for (Index i = 0; i < count; i += kLanes) {
        const Index left = count - i;
        const Floats sums = load(to + i, left);
        store(to + i, multiply_add(load(x + i, left), load(filter + i, left), sums), left);
      }
    }
    for (Index i = 0; i < count; i += kLanes) {
      store(to + i, silu(load(to + i, count - i)), count - i);
    }
  }

  void to_length(float* x, float length) const {
    Floats squares{};
    for (Index i = 0; i < key_dim; i += kLanes) {
      const Floats values = load(x + i, key_dim - i);
      squares = multiply_add(values, values, squares);
    }
    convert(x, x, key_dim, length / std::sqrt(sum(squares) + epsilon));
  }

  // A state's columns are independent, and a strip of them stays in the first-level cache.
  template <Index Vectors>
  ALWAYS_INLINE void update(const float* query, const float* key, float decay, float strength,
                            Index lanes, float* state, float* value) const {
    Floats delta[Vectors] = {}, output[Vectors] = {};
    for (Index i = 0; i < key_dim; ++i) {
      UNROLL for (Index v = 0; v < Vectors; ++v) {
        const Floats old = load(state + i * value_dim + v * kLanes, lanes);
        delta[v] = multiply_add(old, splat(key[i]), delta[v]);
      }
    }
    UNROLL for (Index v = 0; v < Vectors; ++v) {
      delta[v] = (load(value + v * kLanes, lanes) - delta[v] * decay) * strength;
    }
    for (Index i = 0; i < key_dim; ++i) {
      const Floats query_part = splat(query[i]), key_part = splat(key[i]);
      UNROLL for (Index v = 0; v < Vectors; ++v) {
        float* at = state + i * value_dim + v * kLanes;
        const Floats updated = multiply_add(delta[v], key_part, load(at, lanes) * decay);
        store(at, updated, lanes);
        output[v] = multiply_add(updated, query_part, output[v]);
      }
    }
    UNROLL for (Index v = 0; v < Vectors; ++v) store(value + v * kLanes, output[v], lanes);
  }
};
EXPORT_OPERATION(GatedDeltaRule)

struct GatedHeadNorm {
  Rows x, gate;
  Norm norm;
  Index head_dim;
  Rows out;

  void operator()(const Step& step) const {
    step.for_each_row(x.count(step.batch), [&](Index row) {
      float* to = out[row];
      for (Index i = 0; i < x.width; i += head_dim) normalize(x[row] + i, norm, head_dim, to + i);
      for (Index i = 0; i < x.width; i += kLanes) {
        const Index left = x.width - i;
        store(to + i, load(to + i, left) * silu(load(gate[row] + i, left)), left);
      }
    });
  }
};
EXPORT_OPERATION(GatedHeadNorm)

struct SigmoidGate {
  Rows x, gate, add, out;  // `add` may have no data.

  void operator()(const Step& step) const {
    step.for_each_row(x.count(step.batch), [&](Index row) {
      for (Index i = 0; i < x.width; i += kLanes) {
        const Index left = x.width - i;
        const Floats opening = gate.width == 1 ? splat(*gate[row]) : load(gate[row] + i, left);
        const Floats sums = add.data ? load(add[row] + i, left) : Floats{};
        store(out[row] + i, multiply_add(load(x[row] + i, left), sigmoid(opening), sums), left);
      }
    });
  }
};
EXPORT_OPERATION(SigmoidGate)

}  // namespace disagg
