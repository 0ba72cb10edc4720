// The passes over all the weights: quantizing them, the gradient's norm, and AdamW.
#pragma once

#include <numeric>
#include <vector>

#include "prologue.h"
#include "threads.h"

constexpr long kPassElements = 1 << 15;

template <class Term>
double parallel_sum(Row values, Term term) {
  std::vector<float> parts(ceil_div(values.length, kPassElements));
  parallel_ranges(values.length, kPassElements, [&](long begin, long end) {
    const Row piece = values.part(begin, end - begin);
    Floats even{}, odd{};
    for (long at = 0; at < piece.length; at += 2 * kLanes) {
      piece.part(at + 512, 2 * kLanes).prefetch();
      even += term(piece.get(at)), odd += term(piece.get(at + kLanes));
    }
    parts[begin / kPassElements] = sum_of(even + odd);
  });
  return std::accumulate(parts.begin(), parts.end(), 0.0);
}

inline Row flat(const Array& array) { return {array.data, array.dtype, array.size()}; }

// Input: float32 matrices [..., I, O]. Outputs: their ternary codes, and one absmean scale for each.
inline void ternarize(Call& call) {
  const Array weights = call.input(), codes = call.output(), scales = call.output();
  const long each = weights.dim(-2) * weights.dim(-1);
  for (long matrix = 0; matrix < scales.size(); ++matrix) {
    const Row from = flat(weights).part(matrix * each, each), to = flat(codes).part(matrix * each, each);
    const float mean = parallel_sum(from, [](Floats values) { return (Floats)magnitude_bits(values); }) / each;
    const float scale = scales.as<float>()[matrix] = mean < kMinScale ? kMinScale : mean;
    parallel_ranges(each, kPassElements, [=](long begin, long end) {
      const float half = scale / 2;
      for (long at = begin; at < end; at += kLanes) {
        const Floats values = from.get(at);
        store(static_cast<int8_t*>(to.data) + at, to_bytes((values < -half) - (values > half)), end - at);
      }
    });
  }
}

inline void sum_of_squares(Call& call) {
  const Row values = flat(call.input());
  *call.output().as<float>() = parallel_sum(values, [](Floats value) { return value * value; });
}

// Inputs: weights, first and second moments (all updated in place), gradients, and the numbers below.
inline void adamw(Call& call) {
  struct Numbers {
    float apply, gradient_factor, rate, decay, beta1, beta2, first_correction, second_correction, eps;
  };
  float* const weights = call.input().as<float>();
  float* const first = call.input().as<float>();
  float* const second = call.input().as<float>();
  const Row gradients = flat(call.input());
  const Numbers n = *call.input().as<Numbers>();
  if (!n.apply) return;
  parallel_ranges(gradients.length, kPassElements, [=](long begin, long end) {
    const float first_factor = 1 / n.first_correction, second_factor = 1 / n.second_correction;
    for (long at = begin; at < end; at += kLanes) {
      gradients.prefetch_ahead(at);
      for (float* stream : {weights, first, second}) row_of(stream, 0).prefetch_ahead(at);
      const Floats gradient = gradients.get(at) * n.gradient_factor, weight = load<Floats>(weights + at, end - at);
      const Floats mean = n.beta1 * load<Floats>(first + at, end - at) + (1 - n.beta1) * gradient;
      const Floats square = n.beta2 * load<Floats>(second + at, end - at) + (1 - n.beta2) * gradient * gradient;
      const Floats direction = mean * first_factor / (square_root(square * second_factor) + n.eps);
      store(first + at, mean, end - at), store(second + at, square, end - at);
      store(weights + at, weight - n.rate * (direction + n.decay * weight), end - at);
    }
  });
}
