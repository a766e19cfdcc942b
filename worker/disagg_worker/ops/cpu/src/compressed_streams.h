// DeepSeek-V4's hyper-connections: each row's gates, and reading and writing its streams.
#pragma once

#include "rowwise.h"

namespace disagg {

// The products of `x` with `count` rows that lie one after another.
inline void dot_rows(const float* x, const float* rows, Index count, Index width, float* out) {
  constexpr Index kAtOnce = 4;
  for (Index first = 0; first < count; first += kAtOnce) {
    const float* row[kAtOnce];
    Floats sums[kAtOnce] = {};
    // The last row stands in for those that are missing.
    for (Index r = 0; r < kAtOnce; ++r) row[r] = rows + std::min(first + r, count - 1) * width;
    for (Index i = 0; i < width; i += kLanes) {
      const Floats values = load(x + i, width - i);
      UNROLL for (Index r = 0; r < kAtOnce; ++r) {
        sums[r] = multiply_add(values, load(row[r] + i, width - i), sums[r]);
      }
    }
    UNROLL for (Index r = 0; r < kAtOnce; ++r) out[std::min(first + r, count - 1)] = sum(sums[r]);
  }
}

inline float inverse_rms(const float* x, Index width, float epsilon) {
  float squares;
  dot_rows(x, x, 1, width, &squares);
  return 1 / std::sqrt(squares / width + epsilon);
}

struct StreamGates {
  Rows x;
  const float *weight, *scales, *bias;
  Index streams, rounds;
  float norm_epsilon, epsilon;
  Rows out;

  void operator()(const Step& step) const {
    step.for_each_row(x.count(step.batch), [&](Index row) { run(x[row], out[row]); });
  }

 private:
  static float sigmoid(float gate) { return 1 / (1 + std::exp(-gate)); }

  void run(const float* row, float* gates) const {
    dot_rows(row, weight, out.width, x.width, gates);
    const float factor = inverse_rms(row, x.width, norm_epsilon);
    for (Index i = 0; i < out.width; ++i) {
      gates[i] = gates[i] * factor * scales[std::min<Index>(i / streams, 2)] + bias[i];
    }
    for (Index i = 0; i < streams; ++i) gates[i] = sigmoid(gates[i]) + epsilon;
    if (out.width == streams) return;
    for (Index i = streams; i < 2 * streams; ++i) gates[i] = 2 * sigmoid(gates[i]);
    float* mix = gates + 2 * streams;
    for (Index from = 0; from < streams; ++from) softmax(mix + from * streams);
    for (Index round = 0; round < rounds; ++round) {
      if (round) divide_lines(mix, streams, 1);
      divide_lines(mix, 1, streams);
    }
  }

  void softmax(float* line) const {
    const float peak = *std::max_element(line, line + streams);
    float total = 0;
    for (Index i = 0; i < streams; ++i) total += line[i] = std::exp(line[i] - peak);
    for (Index i = 0; i < streams; ++i) line[i] = line[i] / total + epsilon;
  }

  void divide_lines(float* line, Index between, Index within) const {
    for (Index done = 0; done < streams; ++done, line += between) {
      float total = 0;
      for (Index i = 0; i < streams; ++i) total += line[i * within];
      for (Index i = 0; i < streams; ++i) line[i * within] /= total + epsilon;
    }
  }
};
EXPORT_OPERATION(StreamGates)

struct ReadStreams {
  Rows x, gates, out;

  void operator()(const Step& step) const {
    step.for_each_row(x.count(step.batch), [&](Index row) {
      std::fill_n(out[row], out.width, 0.0f);
      for (Index from = 0; from < x.width / out.width; ++from) {
        add_scaled(x[row] + from * out.width, gates[row][from], out.width, out[row]);
      }
    });
  }
};
EXPORT_OPERATION(ReadStreams)

struct WriteStreams {
  Rows x, gates, result, out;

  void operator()(const Step& step) const {
    const Index width = result.width, streams = x.width / width;
    step.for_each_row(x.count(step.batch), [&](Index row) {
      const float *shares = gates[row] + streams, *mix = shares + streams;
      for (Index to = 0; to < streams; ++to) {
        float* stream = out[row] + to * width;
        convert(result[row], stream, width, shares[to]);
        for (Index from = 0; from < streams; ++from) {
          add_scaled(x[row] + from * width, mix[from * streams + to], width, stream);
        }
      }
    });
  }
};
EXPORT_OPERATION(WriteStreams)

}  // namespace disagg
