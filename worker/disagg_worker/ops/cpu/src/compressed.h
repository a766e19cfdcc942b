// The lightning indexer of DeepSeek-V3.2 and V4, and V4's attention.
//
// Each token reads rows of its own, in an order that follows from its position and its picks alone.
// So its sums depend on neither the batch, the chunks, the blocks nor the threads.
#pragma once

#include "compressed_rows.h"
#include "compressed_streams.h"

namespace disagg {

// Its result holds int32 numbers of pooled rows, rising, and as many as are seen if that is fewer.
struct SelectPooled {
  Rows queries, weights;
  Rope rope;
  Cache keys;
  Index ratio;
  Rows out;

  void operator()(const Step& step) const {
    const Batch& batch = step.batch;
    if (batch.own_rows == 0) return;
    const Index last = *std::max_element(batch.positions, batch.positions + batch.own_rows);
    const Index longest = (last + 1) / ratio;
    const Index each = longest + ceil_div(queries.width + weights.width, 2);
    Rank* const memory = step.scratch.reserve<Rank>(step.pool.threads() * each);
    step.pool.run(batch.own_rows, {1, 1}, [&](Index begin, Index end, Index thread) {
      Rank* ranks = memory + thread * each;
      for (Index row = begin; row < end; ++row) {
        select(Token(batch, row), row, ranks, reinterpret_cast<float*>(ranks + longest));
      }
    });
  }

 private:
  // Orders scores, NaN included, and puts the earlier of two equal rows above the later.
  using Rank = std::uint64_t;

  static Rank rank(float score, Index entry) {
    Word bits;
    score += 0.0f;  // Minus zero ties with zero.
    std::memcpy(&bits, &score, sizeof bits);
    return Rank(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | Word(~entry);
  }

  void select(const Token& token, Index row, Rank* ranks, float* heads) const {
    const Index seen = token.seen(ratio), count = out.width;
    auto* picks = reinterpret_cast<std::int32_t*>(out[row]);
    if (seen <= count) {
      for (Index entry = 0; entry < seen; ++entry) picks[entry] = entry;
      return;
    }
    std::copy_n(queries[row], queries.width, heads);
    for (Index i = 0; i < queries.width; i += keys.width) {
      turn(heads + i, keys.width, rope, token.position);
    }
    float key[kMaxRowWidth], *matches = heads + queries.width;
    for (Index entry = 0; entry < seen; ++entry) {
      token.read(keys, entry, key);
      dot_rows(key, heads, weights.width, keys.width, matches);
      float score = 0;
      for (Index h = 0; h < weights.width; ++h) {
        score += std::max(matches[h], 0.0f) * weights[row][h];
      }
      ranks[entry] = rank(score, entry);
    }
    std::nth_element(ranks, ranks + count, ranks + seen, std::greater<>());
    for (Index i = 0; i < count; ++i) picks[i] = ~Word(ranks[i]);
    std::sort(picks, picks + count);
  }
};
EXPORT_OPERATION(SelectPooled)

// So many heads share the cost of gathering so many rows.
constexpr Index kTileHeads = 16, kGatheredRows = 16;
constexpr Index kMaxKeyWidth = 576;  // MLA's latent and its RoPE key.

// One head's attention so far. Scores are in powers of two.
struct OnlineSoftmax {
  alignas(kCacheLineBytes) float query[kMaxKeyWidth], result[kMaxKeyWidth];
  float peak, total;

  // A row is a key, and its first features are the value.
  void absorb(const float* rows, Index count, Index width, Index value_width) {
    float shares[kGatheredRows];
    std::fill_n(shares, kGatheredRows, -kInfinity);
    dot_rows(query, rows, count, width, shares);
    const float new_peak = std::max(peak, *std::max_element(shares, shares + kGatheredRows));
    const Floats decay = power_of_two(splat(peak - new_peak));
    Floats added{};
    for (Index i = 0; i < kGatheredRows; i += kLanes) {
      store(shares + i, power_of_two(load(shares + i) - new_peak));
      added += load(shares + i);
    }
    peak = new_peak;
    total = total * decay[0] + sum(added);
    for (Index i = 0; i < value_width; i += kLanes) {
      const Index rest = value_width - i;
      Floats sums = load(result + i, rest) * decay;
      for (Index entry = 0; entry < count; ++entry) {
        sums = multiply_add(splat(shares[entry]), load(rows + entry * width + i, rest), sums);
      }
      store(result + i, sums, rest);
    }
  }
};

struct HeadTile {
  OnlineSoftmax heads[kTileHeads];
  float rows[kGatheredRows * kMaxKeyWidth];
};

// Calls body(token, row, first head, heads, scratch) for each tile of each own row's heads.
template <class Body>
void for_each_head_tile(const Step& step, Index heads, const Body& body) {
  const Index parts = ceil_div(heads, kTileHeads);
  HeadTile* const tiles = step.scratch.reserve<HeadTile>(step.pool.threads());
  step.pool.run(step.batch.own_rows * parts, {1, 1}, [&](Index begin, Index end, Index thread) {
    for (Index item = begin; item < end; ++item) {
      const Index row = item / parts, first = item % parts * kTileHeads;
      const Index count = std::min(kTileHeads, heads - first);
      body(Token(step.batch, row), row, first, count, tiles[thread]);
    }
  });
}

struct SparseAttention {
  Rows queries;
  const float* sinks;
  Rope rope;
  Cache window, pooled;
  Index ratio;     // 0 if there are no pooled rows.
  Rows selection;  // Its data is null if all that are seen are read.
  float epsilon;
  Rows out;

  void operator()(const Step& step) const {
    for_each_head_tile(step, queries.width / window.width,
                       [&](auto&&... tile) { attend(tile...); });
  }

 private:
  void attend(const Token& token, Index row, Index first_head, Index heads, HeadTile& task) const {
    const Index width = window.width, skipped = first_head * width;
    for (Index h = 0; h < heads; ++h) {
      begin(task.heads[h], queries[row] + skipped + h * width, sinks[first_head + h], token);
    }
    const auto* picks = selection.data ? reinterpret_cast<std::int32_t*>(selection[row]) : nullptr;
    const Index oldest = window.retention.first_read(token.position);
    const Index recent = token.position + 1 - oldest, seen = ratio ? token.seen(ratio) : 0;
    const Index entries = recent + (picks ? std::min(seen, selection.width) : seen);
    for (Index start = 0; start < entries; start += kGatheredRows) {
      const Index count = std::min(kGatheredRows, entries - start);
      for (Index i = 0; i < count; ++i) {
        const Index older = start + i - recent;
        if (older < 0) {
          token.read(window, oldest + start + i, task.rows + i * width);
        } else {
          token.read(pooled, picks ? picks[older] : older, task.rows + i * width);
        }
      }
      for (Index h = 0; h < heads; ++h) task.heads[h].absorb(task.rows, count, width, width);
    }
    for (Index h = 0; h < heads; ++h) {
      float* result = out[row] + skipped + h * width;
      convert(task.heads[h].result, result, width, 1 / task.heads[h].total);
      turn(result, width, rope, token.position, -1);
    }
  }

  // The softmax starts as if it had met the sink.
  void begin(OnlineSoftmax& head, const float* query, float sink, const Token& token) const {
    const Index width = window.width;
    const float scale = inverse_rms(query, width, epsilon) * kLog2E / std::sqrt(float(width));
    convert(query, head.query, width, scale);
    turn(head.query, width, rope, token.position);
    std::fill_n(head.result, width, 0.0f);
    head.peak = sink * kLog2E;
    head.total = 1;
  }
};
EXPORT_OPERATION(SparseAttention)

}  // namespace disagg
