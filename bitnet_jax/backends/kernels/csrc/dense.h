// Inference's matmul for weights that are stored a row for each output: float layers, and the head.
#pragma once

#include "experts.h"

// With more tokens than this, it pays to transpose the weights into panels first.
constexpr long kFewTokens = 48;

template <int Type>
INLINE float dot_row(const float* x, const void* weights, long length) {
  const Row row{const_cast<void*>(weights), Type, length};
  Floats sums[4] = {};
  long at = 0;
  for (; at + 4 * kLanes <= length; at += 4 * kLanes) {
    const Row whole = row.part(at, 4 * kLanes);
    UNROLL for (long v = 0; v < 4; ++v) {
      if (v * kLanes * element_bytes(Type) % 64 == 0) {
        __builtin_prefetch(static_cast<char*>(whole.part(v * kLanes, 0).data) + 2048);
      }
      sums[v] += whole.get(v * kLanes) * load<Floats>(x + at + v * kLanes);
    }
  }
  for (; at < length; at += kLanes) sums[0] += row.get(at) * load<Floats>(x + at, length - at);
  return sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
}

// `Tokens` rows of x times three rows of the weights, which are widened once for all of those tokens.
template <int Type, long Tokens>
INLINE void dot_tile(const float* x, const void* weights, long length, float (&out)[Tokens][3]) {
  const Row first{const_cast<void*>(weights), Type, 0};
  Floats sums[Tokens][3] = {};
  const char* upcoming = static_cast<char*>(first.part(6 * length, 0).data);
  for (long at = 0; at < length; at += kLanes) {
    __builtin_prefetch(upcoming + 3 * at * element_bytes(Type));
    if (Type == kFloat32) __builtin_prefetch(upcoming + 12 * at + 64);
    Floats values[3];
    UNROLL for (long row = 0; row < 3; ++row) values[row] = first.part(row * length + at, kLanes).get(0);
    UNROLL for (long token = 0; token < Tokens; ++token) {
      const Floats input = load<Floats>(x + token * length + at);
      UNROLL for (long row = 0; row < 3; ++row) sums[token][row] += input * values[row];
    }
  }
  UNROLL for (long token = 0; token < Tokens; ++token) {
    UNROLL for (long row = 0; row < 3; ++row) out[token][row] = sum_of(sums[token][row]);
  }
}

// Takes the tokens `Tokens` at a time, and leaves the rest to smaller tiles.
template <int Type, long Tokens = 4>
void dot_rows(const Matrix& x, const Matrix& weights, const float* scales, const Matrix& y, Span tokens, Span outputs) {
  const long width = x.columns();
  for (; tokens.size() >= Tokens; tokens.begin += Tokens) {
    const float* inputs = static_cast<float*>(x[tokens.begin].data);
    float* results = static_cast<float*>(y[tokens.begin].data);
    long output = outputs.begin;
    for (; Tokens > 1 && width % kLanes == 0 && output + 3 <= outputs.end; output += 3) {
      float sums[Tokens][3];
      dot_tile<Type>(inputs, weights[output].data, width, sums);
      for (long token = 0; token < Tokens; ++token) {
        for (long at = output; at < output + 3; ++at)
          results[token * weights.rows + at] = sums[token][at - output] * scales[at];
      }
    }
    for (; output < outputs.end; ++output) {
      for (long token = 0; token < Tokens; ++token) {
        const float sum = dot_row<Type>(inputs + token * width, weights[output].data, width);
        results[token * weights.rows + output] = sum * scales[output];
      }
    }
  }
  if constexpr (Tokens > 1) dot_rows<Type, Tokens / 2>(x, weights, scales, y, tokens, outputs);
}

inline void multiply_dense(Matrix x, Matrix weights, Matrix scale, Matrix y) {
  const long width = x.columns();
  if (x.rows <= kFewTokens) {
    const int type = weights.first.dtype;
    const auto dot = type == kInt8 ? dot_rows<kInt8> : type == kBfloat16 ? dot_rows<kBfloat16> : dot_rows<kFloat32>;
    // A task's weights stay in cache while the tokens pass over them.
    const long outputs = round_up(std::max(16L, (1L << 15) / width), 3);
    return parallel_in_order(ceil_div(weights.rows, outputs), [=](long task) {
      const long begin = task * outputs, end = std::min(begin + outputs, weights.rows);
      dot(x, weights, static_cast<float*>(scale.first.data), y, {0, x.rows}, {begin, end});
    });
  }
  Workspace shared = Workspace::of_call();
  const Rows<Float32> left(shared, x.rows, width);
  for (long token = 0; token < x.rows; ++token) std::memcpy(left.words + token * left.stride, x[token].data, 4 * width);
  parallel_ranges(weights.rows, 2 * kPanel, [=](long begin, long end) {
    Workspace space = Workspace::of_task();
    const Panels<Float32> right(space, width, 2 * kPanel);
    for (long first = 0; first < end - begin; first += kPanel) {
      right.fill_transposed(first, width, [=](long output) { return weights[begin + output]; });
    }
    multiply(left, {0, x.rows}, right, {0, end - begin}, {0, width}, 0,
             [=](long token, long at, Floats sums) { y[token].set(begin + at, sums * scale.first.get(begin + at)); });
  });
}

// Inputs: float32 x [T, I], weights [O, I] in float32, bfloat16 or int8, and a scale [O]. Output: float32 [T, O].
inline void dense_matmul(Call& call) {
  const Experts experts(call);
  const Matrix x = call.input(), weights = call.input(), scale = call.input(), y = call.output();
  experts.each(x.rows, [&](const Expert& expert) {
    multiply_dense(expert.rows_of(x), expert.share_of(weights), expert.share_of(scale), expert.rows_of(y));
  });
}
