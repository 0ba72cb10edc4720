// The gradient of a frozen, packed projection's input. The codes are expanded a cache-sized patch at a time.
#pragma once

#include <vector>

#include "packed.h"
#include "projection.h"

template <class Kind>
void packed_backward(const Prologue& prologue, const std::vector<Weights>& weights, const std::vector<Matrix>& factors,
                     const ProjectionGradients& gradients) {
  constexpr long kPatchInputs = 128, kPatchTokens = 512;
  const long tokens = prologue.tokens(), width = prologue.width(), steps = ceil_div(width, kPackedInputs);
  Workspace shared = Workspace::of_call();
  const Block d_normed(shared, tokens, width);
  float* const scales = shared.take<float>(tokens);

  for (size_t matrix = 0; matrix < weights.size(); ++matrix) {
    const Row scale = weights[matrix].scale();
    const float* factor = factors.empty() ? nullptr : static_cast<float*>(factors[matrix].first.data);
    const long group_inputs = factor ? width / factors[matrix].rows : width;
    const uint32_t* words = static_cast<const uint32_t*>(weights[matrix].values.first.data);
    Workspace reused = shared;
    const Rows<Kind> left(reused, tokens, scale.length);
    parallel_ranges(tokens, 8, [&](long begin, long end) {
      float* values = Workspace::of_task().take<float>(scale.length);
      for (long token = begin; token < end; ++token) {
        scales[token] = put_output_gradient(left, token, gradients.d_outputs[matrix][token], scale, values);
      }
    });

    const long patches = ceil_div(width, kPatchInputs);
    parallel_for(patches * ceil_div(tokens, kPatchTokens), [&](long task) {
      const long input = task % patches * kPatchInputs, inputs = std::min(kPatchInputs, width - input);
      const long first = task / patches * kPatchTokens, last = std::min(first + kPatchTokens, tokens);
      Workspace space = Workspace::of_task();
      const Panels<Kind> right(space, Kind::kLongestRun * Kind::kGroup, kPatchInputs);
      long factor_rows[kPatchInputs / kLanes];
      FOR_VECTORS(at, inputs) factor_rows[at / kLanes] = (input + at) / group_inputs * scale.length;
      for_runs<Kind>(scale.length, [&](Span run) {
        right.fill(0, run.size(), inputs, [=, &factor_rows](long depth, long at) {
          const size_t output = run.begin + depth, column = input + at;
          if (at >= inputs) return Floats{};
          const uint32_t* word = words + (output / kPackedOutputs * steps + column / kPackedInputs) * kPackedOutputs;
          const Words place = (Words)kLaneNumbers + static_cast<uint32_t>(column % kPackedInputs);
          const Words codes = (Words{} + word[output % kPackedOutputs]) >> (place / 4 * 2 + place % 4 * 8) & 3;
          const Floats values = to_floats((Ints)codes - 1);
          return factor && depth < run.size() ? values * factor[factor_rows[at / kLanes] + output] : values;
        });
        const bool overwrite = matrix == 0 && run.begin == 0;
        for (long token = first; token < last; token += kTaskTokens) {
          multiply(left, {token, std::min(token + kTaskTokens, last)}, right, {0, inputs}, run, 0,
                   [=](long row, long at, Floats sums) {
                     d_normed.add(row, input + at, Kind::kInteger ? sums * scales[row] : sums, overwrite);
                   });
        }
      });
    });
  }

  parallel_ranges(tokens, 8, [&](long begin, long end) {
    Workspace space = Workspace::of_task();
    const Block raw(space, 1, width), normed(space, 1, width), unused_d_gain(space, 1, width);
    for (long token = begin; token < end; ++token) {
      prologue.run_backward(token, prologue.run(token, raw[0], normed[0]), raw[0], d_normed[token], unused_d_gain[0],
                            gradients.d_x[token], gradients.d_up[token]);
    }
  });
}

// Inputs: those of `packed_projection` with one scale for each output, then each output's gradient. If "grouped", then
// also each matrix's float32 factors [groups, outputs] for its codes. Outputs: the gradients of x (and up).
inline void packed_projection_backward(Call& call) {
  const Experts experts(call);
  const Prologue prologue(call);
  const std::vector<Weights> stacks = read_weights(call);
  ProjectionGradients gradients;
  for (size_t index = 0; index < stacks.size(); ++index) gradients.d_outputs.emplace_back(call.input());
  std::vector<Matrix> factors(call.attribute("grouped") ? stacks.size() : 0);
  for (Matrix& each : factors) each = call.input();
  gradients.d_x = call.output();
  if (prologue.gate != kNoGate) gradients.d_up = call.output();
  const bool integer = call.attribute("integer");
  experts.each(prologue.tokens(), [&](const Expert& expert) {
    std::vector<Matrix> own = factors;
    for (Matrix& each : own) each = expert.share_of(each);
    const auto run = [&](auto kind) {
      packed_backward<decltype(kind)>(prologue.of(expert), share_of(expert, stacks), own, gradients.of(expert));
    };
    if (integer) return factors.empty() ? run(Ternary{}) : run(Int8{});
    with_float_kind(gradients.d_outputs[0].first.dtype, run);
  });
}
