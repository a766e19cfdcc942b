// Picking each row's experts, and running them.
#pragma once

#include "linear.h"
#include "rowwise.h"

namespace disagg {

// A row of routes is a number of these.
struct Choice {
  std::int32_t expert;
  float weight;
};

inline Index choices_in(const Rows& routes) {
  return routes.width * sizeof(float) / sizeof(Choice);
}

struct Route {
  enum Score : Index { kSoftmax, kSigmoid, kSqrtSoftplus };

  Rows scores;  // They come as logits.
  Score score;
  const float* bias;  // May be null, as may `by_token`.
  const std::int32_t* by_token;
  Index groups, kept_groups, normalize;
  float scale;
  Rows routes;

  void operator()(const Step& step) const {
    const Index rows = scores.count(step.batch), chosen = choices_in(routes);
    const Index row_floats = scores.width + groups;
    float* const scratch = step.scratch.reserve<float>(rows * row_floats);
    step.for_each_row(rows, [&](Index row) {
      Choice* choices = reinterpret_cast<Choice*>(routes[row]);
      to_scores(scores[row]);
      if (by_token) {
        const std::int32_t* experts = by_token + step.batch.tokens[row] * chosen;
        for (Index i = 0; i < chosen; ++i) choices[i].expert = experts[i];
      } else {
        choose(scores[row], scratch + row * row_floats, choices);
      }
      weigh(scores[row], choices);
    });
  }

 private:
  // In a ranking, NaN marks what cannot be picked.
  static Index take_best(float* ranking, Index count) {
    Index best = 0;
    while (best < count - 1 && std::isnan(ranking[best])) ++best;
    for (Index i = best + 1; i < count; ++i) best = ranking[i] > ranking[best] ? i : best;
    ranking[best] = kNan;
    return best;
  }

  // A NaN ranks first, so that it is picked and shows in the row's result.
  static float rank_of(float value) { return std::isnan(value) ? kInfinity : value; }

  void to_scores(float* row) const {
    float* const end = row + scores.width;
    if (score == kSoftmax) {
      const float peak = *std::max_element(row, end);
      float total = 0;
      for (float* x = row; x != end; ++x) total += *x = std::exp(*x - peak);
      for (float* x = row; x != end; ++x) *x /= total;
    } else if (score == kSigmoid) {
      for (float* x = row; x != end; ++x) *x = 1 / (1 + std::exp(-*x));
    } else {
      for (float* x = row; x != end; ++x) *x = std::sqrt(*x > 20 ? *x : std::log1p(std::exp(*x)));
    }
  }

  void choose(const float* row, float* ranking, Choice* choices) const {
    for (Index i = 0; i < scores.width; ++i) ranking[i] = rank_of(row[i] + (bias ? bias[i] : 0));
    if (kept_groups < groups) drop_groups(ranking, ranking + scores.width);
    for (Index i = 0; i < choices_in(routes); ++i) {
      choices[i].expert = take_best(ranking, scores.width);
    }
  }

  void drop_groups(float* ranking, float* group_ranking) const {
    const Index size = scores.width / groups;
    for (Index group = 0; group < groups; ++group) {
      float best = -kInfinity, second = -kInfinity;
      for (Index i = group * size; i < (group + 1) * size; ++i) {
        second = std::max(second, std::min(best, ranking[i]));
        best = std::max(best, ranking[i]);
      }
      group_ranking[group] = rank_of(size > 1 ? best + second : best);
    }
    for (Index i = 0; i < kept_groups; ++i) take_best(group_ranking, groups);
    for (Index group = 0; group < groups; ++group) {
      if (!std::isnan(group_ranking[group])) std::fill_n(ranking + group * size, size, kNan);
    }
  }

  void weigh(const float* row, Choice* choices) const {
    Choice* const end = choices + choices_in(routes);
    float total = 1e-20f;  // Every score may have rounded to 0.
    for (Choice* choice = choices; choice != end; ++choice) total += row[choice->expert];
    for (Choice* choice = choices; choice != end; ++choice) {
      choice->weight = row[choice->expert] / (normalize ? total : 1) * scale;
    }
  }
};
EXPORT_OPERATION(Route)

// Rows are grouped by expert, so that a weight is read once for all that chose it. A row's terms
// are added in the order of its experts, which depends on no other row.
struct Experts {
  Rows x, routes;
  Matrix gate_up, down;
  Index first, count, weigh_input;
  float limit;
  Rows add, out;  // `add.data` may be null, as may the biases.
  const float *gate_up_bias, *down_bias;
  float alpha;

  void operator()(const Step& step) const {
    // Visits are made in waves of this many, which bounds their memory.
    constexpr Index kWave = 512;
    const Index rows = x.count(step.batch);
    step.for_each_row(rows, [&](Index row) {
      if (add.data) {
        std::copy_n(add[row], out.width, out[row]);
      } else {
        std::fill_n(out[row], out.width, 0.0f);
      }
    });
    const std::vector<Visit> visits = by_expert(rows);
    const Index total = visits.size();
    for (Index done = 0; done < total; done += kWave) {
      run(step, visits.data() + done, std::min(kWave, total - done));
    }
  }

 private:
  struct Visit {
    Index expert, row;
    float weight;
  };

  std::vector<Visit> by_expert(Index rows) const {
    const Choice* const choices = reinterpret_cast<const Choice*>(routes.data);
    const Index chosen = choices_in(routes);
    const auto for_each_visit = [&](auto body) {
      for (Index i = 0; i < rows * chosen; ++i) {
        const Index expert = choices[i].expert - first;
        if (0 <= expert && expert < count) body(Visit{expert, i / chosen, choices[i].weight});
      }
    };
    std::vector<Index> starts(count + 1);
    for_each_visit([&](Visit visit) { ++starts[visit.expert + 1]; });
    for (Index expert = 0; expert < count; ++expert) starts[expert + 1] += starts[expert];
    std::vector<Visit> visits(starts[count]);
    for_each_visit([&](Visit visit) { visits[starts[visit.expert]++] = visit; });
    return visits;
  }

  void run(const Step& step, const Visit* visits, Index total) const {
    float* const memory = step.scratch.reserve<float>(total * (x.width + gate_up.rows));
    const Rows outer{memory, x.width, x.kind}, inner{outer[total], gate_up.rows, x.kind};
    step.for_each_row(total, [&](Index i) {
      convert(x[visits[i].row], outer[i], x.width, weigh_input ? visits[i].weight : 1);
    });
    apply(step, {outer, gate_up, 1, gate_up_bias, limit, {}, inner, alpha}, visits, total);
    apply(step, {inner, down, 1, down_bias, limit, {}, outer}, visits, total);
    // A row may have several visits, so threads share out columns.
    const Index strip = total < 64 ? out.width : 256, strips = ceil_div(out.width, strip);
    step.pool.run(strips, {1, strips}, [&](Index begin, Index end, Index) {
      const Index left = begin * strip, width = std::min(end * strip, out.width) - left;
      for (Index i = 0; i < total; ++i) {
        const float weight = weigh_input ? 1 : visits[i].weight;
        add_scaled(outer[i] + left, weight, width, out[visits[i].row] + left);
      }
    });
  }

  static void apply(const Step& step, const Linear& linear, const Visit* visits, Index total) {
    std::vector<Product> products;
    for (Index begin = 0, end = 0; begin < total; begin = end) {
      while (end < total && visits[end].expert == visits[begin].expert) ++end;
      linear.plan({visits[begin].expert, 0, begin, end - begin}, 1, products);
    }
    linear.run(step, products);
  }
};
EXPORT_OPERATION(Experts)

}  // namespace disagg
