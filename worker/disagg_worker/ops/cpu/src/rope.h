// Rotating queries and keys, and writing to a cache.
#pragma once

#include "rowwise.h"

namespace disagg {

// Of 2 * rope.half features. `out` may be `x`.
inline void rotate(const float* x, const Rope& rope, Index position, float* out) {
  const Index half = rope.half;
  for (Index i = 0; i < half; i += kLanes) {
    const Index count = half - i, angle = position * half + i;
    const Floats c = load(rope.cos + angle, count), s = load(rope.sin + angle, count);
    const Floats low = load(x + i, count), high = load(x + half + i, count);
    store(out + i, low * c - high * s, count);
    store(out + half + i, high * c + low * s, count);
  }
}

// Writes the key (part 0) or the value (part 1) of one of the batch's own rows.
inline void write_to_cache(const float* x, const Cache& cache, const Batch& batch, Index row,
                           Index head, Index part) {
  const float scale = part ? cache.value_scale : cache.key_scale;
  with_type(cache.element, [&](auto zero) {
    auto* to = cache.row<decltype(zero)>(batch, batch.sequence_of(row), head, batch.positions[row]);
    to += part * cache.part_stride();
    for (Index i = 0; i < cache.width; i += kLanes) {
      store(to + i, load(x + i, cache.width - i) / scale, cache.width - i);
    }
  });
}

struct RopeAndCache {
  Rows qkv;
  Rope rope;
  Norm query_norm, key_norm;
  const float* query_scales;  // May be null.
  Cache cache;
  Rows queries;

  void operator()(const Step& step) const {
    const Batch& batch = step.batch;
    step.for_each_row(batch.own_rows, [&](Index row) {
      const Index position = batch.positions[row], dim = cache.width;
      float* const out = queries[row];
      for (Index head = 0; head < cache.heads; ++head) {
        const float* key = qkv[row] + queries.width + head * dim;
        prepare(key, key_norm, position, out);  // The queries' place is still free.
        write_to_cache(out, cache, batch, row, head, 0);
        write_to_cache(key + cache.heads * dim, cache, batch, row, head, 1);
      }
      for (Index i = 0; i < queries.width; i += dim) {
        prepare(qkv[row] + i, query_norm, position, out + i);
      }
      if (query_scales) convert(out, out, queries.width, query_scales[position]);
    });
  }

 private:
  void prepare(const float* head, const Norm& norm, Index position, float* out) const {
    if (norm.weight) normalize(head, norm, cache.width, out);
    if (rope.cos) rotate(norm.weight ? out : head, rope, position, out);
    const Index turned = 2 * rope.half;
    if (!norm.weight) std::copy(head + turned, head + cache.width, out + turned);
  }
};
EXPORT_OPERATION(RopeAndCache)

struct LatentRopeAndCache {
  Rows latent_queries, rope_queries, kv;
  Norm norm;
  Rope rope;
  Cache cache;
  Rows queries;

  void operator()(const Step& step) const {
    const Batch& batch = step.batch;
    const Index turned = 2 * rope.half, latent = cache.width - turned;
    step.for_each_row(batch.own_rows, [&](Index row) {
      const Index position = batch.positions[row];
      float* out = queries[row];
      normalize(kv[row], norm, latent, out);  // The queries' place is still free.
      rotate(kv[row] + latent, rope, position, out + latent);
      write_to_cache(out, cache, batch, row, 0, 0);
      for (Index head = 0; head < queries.width / cache.width; ++head, out += cache.width) {
        std::copy_n(latent_queries[row] + head * latent, latent, out);
        rotate(rope_queries[row] + head * turned, rope, position, out + latent);
      }
    });
  }
};
EXPORT_OPERATION(LatentRopeAndCache)

}  // namespace disagg
