// Training's projections: a prologue, then up to three matrices that share its output.
//
// The backward pass redoes the prologue, so nothing but the inputs is kept for it.
#pragma once

#include <vector>

#include "gemm.h"
#include "prologue.h"

constexpr long kTaskTokens = 64;
constexpr long kGainTokens = 16;    // The gain's gradient is summed in parts of this many tokens.
constexpr long kScaleTokens = 256;  // An int8 weight gradient has one scale for each column of this many tokens.

inline long task_tokens(long tokens) { return piece_size(tokens, kTaskTokens, kGainTokens); }

// int8 codes with a scale for each column, or floats with an empty scale. Only the forward pass takes several rows of
// scales, each for a group of inputs.
struct Weights {
  Matrix values, scales;
  long outputs() const { return values.columns(); }
  Row scale() const { return scales.first; }
};

inline std::vector<Weights> read_weights(Call& call) {
  std::vector<Weights> all(static_cast<size_t>(call.attribute("matrices")));
  for (Weights& weights : all) weights.values = call.input(), weights.scales = call.input();
  return all;
}

inline std::vector<Weights> share_of(const Expert& expert, std::vector<Weights> stacks) {
  for (Weights& each : stacks) each = {expert.share_of(each.values), expert.share_of(each.scales)};
  return stacks;
}

inline std::vector<Matrix> rows_of(const Expert& expert, std::vector<Matrix> all) {
  for (Matrix& each : all) each = expert.rows_of(each);
  return all;
}

// Whether a code is too large for the kind `Ternary`. One in [-2, 1] has its top seven bits alike.
inline bool needs_int8(const std::vector<Weights>& all) {
  if (std::is_same_v<Ternary, Int8>) return false;
  Words seen{};
  for (const Weights& weights : all) {
    const int8_t* codes = static_cast<int8_t*>(weights.values.first.data);
    long left = weights.values.rows * weights.outputs();
    for (; left >= 4 * kLanes; left -= 4 * kLanes, codes += 4 * kLanes) {
      seen |= load<Words>(codes) ^ load<Words>(codes) << 1;
    }
    for (; left > 0; --left, ++codes) seen[0] |= *codes < -2 || *codes > 1 ? kPlus128 : 0;
  }
  return max_of(seen & 0xfcfcfcfc) != 0;
}

template <class Kind>
void project_forward(const Prologue& prologue, const std::vector<Weights>& weights,
                     const std::vector<Matrix>& outputs) {
  const long width = prologue.width();
  Workspace shared = Workspace::of_call();
  std::vector<Panels<Kind>> panels;
  for (const Weights& matrix : weights) {
    panels.emplace_back(shared, width, matrix.outputs());
    pack(panels.back(), matrix.values);
  }
  parallel_ranges(prologue.tokens(), task_tokens(prologue.tokens()), [&](long begin, long end) {
    Workspace space = Workspace::of_task();
    const Rows<Kind> left(space, kTaskTokens, width);
    float* values = space.take<float>(width);
    const Block group_sums(space, kTaskTokens, kPanel);
    float scales[kTaskTokens];
    for (long row = 0; row < end - begin; ++row) {
      const Token token = prologue.run(begin + row, values, values);
      const float factor = Kind::kInteger ? token.to_codes() : 1;
      FOR_VECTORS(at, width) left.put(row, at, load<Floats>(values + at) * factor);
      scales[row] = token.scale();
    }
    for (size_t index = 0; index < weights.size(); ++index) {
      const Matrix y = outputs[index];
      if (Kind::kInteger && weights[index].scales.rows > 1) {
        multiply_groups(left, end - begin, panels[index], width, weights[index].scales, group_sums,
                        [=, &scales](long row, long at, Floats sums) { y[begin + row].set(at, sums * scales[row]); });
        continue;
      }
      const Row scale = weights[index].scale();
      multiply(
          left, {0, end - begin}, panels[index], {0, y.columns()}, {0, width}, 0,
          [=, &scales](long row, long at, Floats sums) {
            y[begin + row].set(at, Kind::kInteger ? sums * (scale.get(at) * scales[row]) : sums);
          },
          [=](Span rows, Span columns) {
            for (long row = rows.begin; row < rows.end; ++row)
              y[begin + row].part(columns.begin, columns.size()).prefetch();
          });
    }
  });
}

// Inputs: the prologue's, then values and scale for each matrix. Outputs: one for each matrix.
inline void projection(Call& call) {
  const Experts experts(call);
  const Prologue prologue(call);
  const std::vector<Weights> stacks = read_weights(call);
  std::vector<Matrix> outputs;
  while (call.has_output()) outputs.emplace_back(call.output());
  experts.each(prologue.tokens(), [&](const Expert& expert) {
    const std::vector<Weights> weights = share_of(expert, stacks);
    const auto run = [&](auto kind) {
      project_forward<decltype(kind)>(prologue.of(expert), weights, rows_of(expert, outputs));
    };
    if (weights[0].scale().length) return needs_int8(weights) ? run(Int8{}) : run(Ternary{});
    with_float_kind(outputs[0].first.dtype, run);
  });
}

struct ProjectionGradients {
  std::vector<Matrix> d_outputs, d_weights;
  Matrix d_x, d_up, d_gain;

  ProjectionGradients of(const Expert& expert) const {
    ProjectionGradients own{rows_of(expert, d_outputs), d_weights, expert.rows_of(d_x), expert.rows_of(d_up),
                            expert.share_of(d_gain)};
    for (Matrix& each : own.d_weights) each = expert.share_of(each);
    return own;
  }
};

constexpr float kMinGradient = 1e-30f;

// Lays out one token's output gradient, times the weights' scale. Returns the scale of its codes, if it is rounded.
template <class Kind>
INLINE float put_output_gradient(const Rows<Kind>& left, long row, Row d_y, Row scale, float* values) {
  if constexpr (Kind::kInteger) {
    Ints peaks = (Ints)splat(kMinGradient);
    FOR_VECTORS(at, d_y.length) {
      d_y.prefetch_ahead(at);
      const Floats scaled = d_y.get(at) * scale.get(at);
      store(values + at, scaled);
      peaks = maximum(peaks, magnitude_bits(scaled));
    }
    const float peak = peak_of(peaks);
    FOR_VECTORS(at, d_y.length) left.put(row, at, load<Floats>(values + at) * (127 / peak));
    return peak / 127;
  } else {
    FOR_VECTORS(at, d_y.length) left.put(row, at, scale.length ? d_y.get(at) * scale.get(at) : d_y.get(at));
    return 1;
  }
}

// The factors that turn each column of output gradients into codes, and back. `tokens` are whole words,
// and `largest` is each column's largest magnitude.
template <class Kind, size_t Vectors>
INLINE void column_scales(Block gradients, long tokens, const Ints (&largest)[Vectors], Floats (&to_codes)[Vectors],
                          Floats (&scales)[Vectors]) {
  constexpr long kRunTokens = 4 * Kind::kShortRun;
  constexpr float kTop = kRunTokens ? 120 : 127;  // Rounding adds up to a half to each of a sum's sixteen codes.
  for (size_t v = 0; v < Vectors; ++v) {
    Ints peaks = maximum((Ints)splat(kMinGradient), kRunTokens ? Ints{} : largest[v]);
    if constexpr (kRunTokens > 0) {
      for (long first = 0; first < tokens; first += kRunTokens) {
        Floats sums[2] = {}, magnitudes[2] = {};
        for (long token = first; token < std::min(first + kRunTokens, tokens); token += 4) {
          UNROLL for (long half = 0; half < 2; ++half) {
            const Floats a = gradients.get(token + 2 * half, v * kLanes);
            const Floats b = gradients.get(token + 2 * half + 1, v * kLanes);
            sums[half] += a + b, magnitudes[half] += (Floats)magnitude_bits(a) + (Floats)magnitude_bits(b);
          }
        }
        // This is the sum of the positive values or that of the negative ones, whichever is larger.
        UNROLL for (long half = 0; half < 2; ++half) {
          peaks = maximum(peaks, magnitude_bits((magnitudes[half] + (Floats)magnitude_bits(sums[half])) / 2));
        }
      }
    }
    to_codes[v] = kTop / (Floats)peaks, scales[v] = (Floats)peaks / kTop;
  }
}

// `InputKind` multiplies output gradients by weights; `WeightKind` multiplies inputs by output gradients.
template <class InputKind, class WeightKind>
class ProjectionBackward {
 public:
  ProjectionBackward(const Prologue& prologue, const std::vector<Weights>& weights,
                     const ProjectionGradients& gradients)
      : prologue_(prologue),
        weights_(weights),
        gradients_(gradients),
        tokens_(prologue.tokens()),
        width_(prologue.width()),
        ternary_(weights[0].scale().length),
        shared_(Workspace::of_call()),
        inputs_(shared_, tokens_, width_),
        token_scales_(shared_.take<float>(round_up(tokens_, kTaskTokens))),
        d_gain_parts_(shared_, ceil_div(tokens_, kGainTokens), width_) {}

  void run() {
    for (const Weights& matrix : weights_) {
      transposed_.emplace_back(shared_, matrix.outputs(), width_);
      pack_transposed(transposed_.back(), matrix.values);
    }
    parallel_ranges(tokens_, task_tokens(tokens_), [this](long begin, long end) { input_gradients({begin, end}); });
    parallel_ranges(gradients_.d_gain.columns(), 256, [this](long begin, long end) {
      for (long at = begin; at < end; at += kLanes) {
        Floats sum{};
        for (long part = 0; part < ceil_div(tokens_, kGainTokens); ++part) sum += d_gain_parts_.get(part, at);
        gradients_.d_gain.first.set(at, sum);
      }
    });

    struct Patch {
      size_t matrix;
      Span rows, columns;
    };
    std::vector<Patch> patches;
    long strips = 0;
    for (const Weights& matrix : weights_) strips += ceil_div(matrix.outputs(), kPatchColumns);
    const long cuts = std::max(ceil_div(width_, kPatchRows), ceil_div(Pool::instance().threads, strips));
    const long height = round_up(ceil_div(width_, cuts), kPanel);
    for (size_t matrix = 0; matrix < gradients_.d_weights.size(); ++matrix) {
      const long outputs = weights_[matrix].outputs();
      for (long column = 0; column < outputs; column += kPatchColumns) {
        for (long row = 0; row < width_; row += height) {
          patches.push_back(
              {matrix, {row, std::min(row + height, width_)}, {column, std::min(column + kPatchColumns, outputs)}});
        }
      }
    }
    parallel_in_order(patches.size(), [&](long index) {
      weight_gradient(patches[index].matrix, patches[index].rows, patches[index].columns);
    });
  }

 private:
  static constexpr long kPatchRows = 640, kPatchColumns = 128;

  // The gradient of the prologue's output, and on through the prologue. Also lays out these tokens' inputs.
  void input_gradients(Span tokens) const {
    Workspace space = Workspace::of_task();
    const Block d_normed(space, kTaskTokens, width_), raw(space, 1, width_), normed(space, WeightKind::kGroup, width_);
    for (size_t matrix = 0; matrix < weights_.size(); ++matrix) add_through_matrix(matrix, tokens, space, d_normed);

    std::fill(d_gain_parts_[tokens.begin / kGainTokens], d_gain_parts_[ceil_div(tokens.end, kGainTokens)], 0.f);
    for (long first = tokens.begin; first < tokens.end; first += WeightKind::kGroup) {
      float* d_gain = d_gain_parts_[first / kGainTokens];
      float factors[WeightKind::kGroup];
      for (long index = 0; index < WeightKind::kGroup; ++index) {
        const long token = first + index;
        const Token stats = prologue_.run(token, raw[0], normed[index]);
        factors[index] = stats.to_codes(), token_scales_[token] = ternary_ ? stats.scale() : 1;
        if (token >= tokens.end) continue;
        prologue_.run_backward(token, stats, raw[0], d_normed[token - tokens.begin], d_gain, gradients_.d_x[token],
                               gradients_.d_up[token]);
      }
      if (gradients_.d_weights.empty()) continue;
      const bool ternary = ternary_;
      const long width = width_;
      inputs_.template fill<true>(first, first + 1, width, [=, &factors](long token, long at) {
        const Floats values = at < width ? normed.get(token - first, at) : Floats{};
        if (WeightKind::kInteger) return values * factors[token - first];
        return ternary ? to_floats(round_to_ints(values * factors[token - first])) : values;
      });
    }
  }

  void add_through_matrix(size_t matrix, Span tokens, Workspace space, Block d_normed) const {
    const long outputs = weights_[matrix].outputs();
    const Row scale = weights_[matrix].scale();
    const Rows<InputKind> left(space, kTaskTokens, outputs);
    float* values = space.take<float>(outputs);
    float scales[kTaskTokens];
    for (long row = 0; row < tokens.size(); ++row) {
      const Row d_y = gradients_.d_outputs[matrix][tokens.begin + row];
      scales[row] = put_output_gradient(left, row, d_y, scale, values);
    }
    for_runs<InputKind>(outputs, [&](Span run) {
      const bool overwrite = matrix == 0 && run.begin == 0;
      multiply(left, {0, tokens.size()}, transposed_[matrix], {0, width_}, run, run.begin,
               [=, &scales](long row, long at, Floats sums) {
                 d_normed.add(row, at, InputKind::kInteger ? sums * scales[row] : sums, overwrite);
               });
    });
  }

  void weight_gradient(size_t matrix, Span rows, Span columns) const {
    Workspace space = Workspace::of_task();
    const Block sums(space, rows.size(), kPatchColumns), scaled(space, kScaleTokens, kPatchColumns);
    const Panels<WeightKind> right(space, kScaleTokens, kPatchColumns);
    const Matrix d_y = gradients_.d_outputs[matrix];
    constexpr long kVectors = kPatchColumns / kLanes;
    const long share =
        ceil_div(kScaleTokens, ceil_div(rows.size(), 6) * ceil_div(columns.size(), kTilePanels * kPanel));
    for (long first = 0; first < tokens_; first += kScaleTokens) {
      const long count = round_up(std::min(kScaleTokens, tokens_ - first), WeightKind::kGroup);
      Ints largest[kVectors] = {};
      for (long token = 0; token < count; ++token) {
        const Row source = d_y[first + token];
        const float token_scale = token_scales_[first + token];
        UNROLL for (long v = 0; v < kVectors; ++v) {
          const Floats values = source.get(columns.begin + v * kLanes) * token_scale;
          scaled.set(token, v * kLanes, values), largest[v] = maximum(largest[v], magnitude_bits(values));
        }
      }
      Floats to_codes[kVectors], scales[kVectors];
      if (WeightKind::kInteger) column_scales<WeightKind>(scaled, count, largest, to_codes, scales);
      right.fill(0, count, columns.size(), [=, &to_codes](long token, long at) {
        return WeightKind::kInteger ? scaled.get(token, at) * to_codes[at / kLanes] : scaled.get(token, at);
      });
      long next = first + kScaleTokens;
      multiply(
          inputs_, rows, right, {0, columns.size()}, {first, first + count}, 0,
          [=, &scales](long row, long at, Floats products) {
            sums.add(row - rows.begin, at, WeightKind::kInteger ? products * scales[at / kLanes] : products,
                     first == 0);
          },
          [&](Span, Span) {
            for (long left = share; left > 0 && next < first + 2 * kScaleTokens; --left)
              d_y[next++].part(columns.begin, kPatchColumns).prefetch();
          });
    }
    for (long row = rows.begin; row < rows.end; ++row) {
      const Row into = gradients_.d_weights[matrix][row];
      gradients_.d_weights[matrix][row + 4].part(columns.begin, kPatchColumns).prefetch();
      FOR_VECTORS(at, columns.size()) into.set(columns.begin + at, sums.get(row - rows.begin, at));
    }
  }

  const Prologue& prologue_;
  const std::vector<Weights>& weights_;
  const ProjectionGradients& gradients_;
  const long tokens_, width_;
  const bool ternary_;
  Workspace shared_;
  const Panels<WeightKind> inputs_;
  float* const token_scales_;
  const Block d_gain_parts_;
  std::vector<Panels<InputKind>> transposed_;
};

// Inputs: those of `projection`, then each output's gradient. Outputs: the gradients of x (and up), the gain, and
// each matrix, unless the weights are frozen. The gain has a gradient for each expert.
inline void projection_backward(Call& call) {
  const Experts experts(call);
  const Prologue prologue(call);
  const std::vector<Weights> stacks = read_weights(call);
  ProjectionGradients gradients;
  for (size_t index = 0; index < stacks.size(); ++index) gradients.d_outputs.emplace_back(call.input());
  gradients.d_x = call.output();
  if (prologue.gate != kNoGate) gradients.d_up = call.output();
  gradients.d_gain = call.output();
  while (call.has_output()) gradients.d_weights.emplace_back(call.output());
  for (const Expert& expert : experts.all(prologue.tokens())) {
    if (expert.rows.size()) continue;
    ProjectionGradients idle = gradients.of(expert);
    idle.d_weights.push_back(idle.d_gain);
    for (const Matrix& each : idle.d_weights) {
      std::fill_n(static_cast<float*>(each.first.data), each.rows * each.columns(), 0.f);
    }
  }
  const bool integer = call.attribute("integer");
  experts.each(prologue.tokens(), [&](const Expert& expert) {
    const std::vector<Weights> weights = share_of(expert, stacks);
    const auto run = [&](auto input_kind, auto weight_kind) {
      ProjectionBackward<decltype(input_kind), decltype(weight_kind)>(prologue.of(expert), weights,
                                                                      gradients.of(expert))
          .run();
    };
    if (integer) return needs_int8(weights) ? run(Int8{}, SmallCodes{}) : run(Ternary{}, SmallCodes{});
    with_float_kind(gradients.d_outputs[0].first.dtype, [&](auto kind) { run(kind, kind); });
  });
}
