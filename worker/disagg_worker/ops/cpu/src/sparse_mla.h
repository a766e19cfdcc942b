// MLA over the tokens that an indexer has picked. They are read in the picks' order, so a token's
// sums depend on neither the batch, the chunks, the blocks nor the threads.
#pragma once

#include "compressed.h"

namespace disagg {

struct SparseMlaAttention {
  Rows queries, picks;
  Cache cache;
  Index latent;
  float scale;
  Rows out;

  void operator()(const Step& step) const {
    for_each_head_tile(step, queries.width / cache.width,
                       [&](auto&&... tile) { attend(tile...); });
  }

 private:
  void attend(const Token& token, Index row, Index first_head, Index heads, HeadTile& task) const {
    const Index width = cache.width;
    for (Index h = 0; h < heads; ++h) {
      OnlineSoftmax& head = task.heads[h];
      const float* query = queries[row] + (first_head + h) * width;
      convert(query, head.query, width, scale * cache.key_scale * kLog2E);
      std::fill_n(head.result, latent, 0.0f);
      head.peak = std::numeric_limits<float>::lowest();
      head.total = 0;
    }
    const auto* positions = reinterpret_cast<std::int32_t*>(picks[row]);
    const Index entries = std::min(token.position + 1, picks.width);
    for (Index start = 0; start < entries; start += kGatheredRows) {
      const Index count = std::min(kGatheredRows, entries - start);
      for (Index i = 0; i < count; ++i) {
        token.read(cache, positions[start + i], task.rows + i * width);
      }
      for (Index h = 0; h < heads; ++h) task.heads[h].absorb(task.rows, count, width, latent);
    }
    for (Index h = 0; h < heads; ++h) {
      const OnlineSoftmax& head = task.heads[h];
      float* result = out[row] + (first_head + h) * latent;
      convert(head.result, result, latent, cache.key_scale / head.total);
    }
  }
};
EXPORT_OPERATION(SparseMlaAttention)

}  // namespace disagg
