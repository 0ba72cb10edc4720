// Inference's matmul for weights that are stored a row for each output: float layers, and the head.
#pragma once

#include "prologue.h"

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

// For int8 weights in whole vectors. Each token is two rows of int8: its codes, and what those leave over.
inline void multiply_in_parts(Matrix x, Matrix weights, const float* scales, Matrix y) {
  constexpr long kOutputs = kLanes / 4;  // A tile of them and two tokens has a sum for each lane.
  constexpr uint32_t kToUnsigned = Int8::kUnsignedLeft ? kPlus128 : 0;
  const long width = x.columns(), tokens = round_up(x.rows, 2);
  Workspace shared = Workspace::of_call();
  const Rows<IntegerKind<false>> parts(shared, 2 * tokens, width);
  float* const steps = shared.take<float>(tokens);
  int32_t* const offsets = shared.take<int32_t>(2 * tokens * kOutputs);
  for (long token = 0; token < tokens; ++token) {
    Ints peaks = (Ints)splat(kMinScale), sums[2] = {};
    FOR_VECTORS(at, width) peaks = maximum(peaks, magnitude_bits(x[token].get(at)));
    steps[token] = peak_of(peaks) / 127;
    FOR_VECTORS(at, width) {
      Floats rest = x[token].get(at) * (1 / steps[token]);
      UNROLL for (long part = 0; part < 2; ++part) {
        parts.put(2 * token + part, at, rest), sums[part] += round_to_ints(rest);
        rest = (rest - to_floats(round_to_ints(rest))) * 254;
      }
    }
    for (long part = 0; part < 2; ++part)
      std::fill_n(offsets + (2 * token + part) * kOutputs, kOutputs, kToUnsigned ? 128 * sum_of(sums[part]) : 0);
  }
  const long each = round_up(ceil_div(1 << 14, width), kOutputs);
  parallel_in_order(ceil_div(weights.rows, each), [=](long task) {
    for (long output = task * each; output < std::min((task + 1) * each, weights.rows); output += kOutputs) {
      const long count = std::min(kOutputs, weights.rows - output);
      const uint32_t* rows[kOutputs];
      for (long row = 0; row < kOutputs; ++row)
        rows[row] = static_cast<uint32_t*>(weights[output + std::min(row, count - 1)].data);
      for (long token = 0; token < tokens; token += 2) {
        Ints sums[kLanes] = {};
        FOR_VECTORS(word, width / 4) {
          UNROLL for (long row = 0; row < kOutputs; ++row) {
            __builtin_prefetch(rows[0] + kOutputs * (width / 4 + word) + row * kLanes + 512);
            const Words own = load<Words>(rows[row] + word) ^ kToUnsigned;
            UNROLL for (long part = 0; part < 4; ++part) {
              Ints& sum = sums[part * kOutputs + row];
              sum = dot_bytes(sum, own, load<Words>(parts.at(2 * token + part, word)));
            }
          }
        }
        const Floats totals = to_floats(sums_of(sums) - load<Ints>(offsets + 2 * token * kOutputs));
        for (long own = token; own < std::min(token + 2, x.rows); ++own) {
          float* into = static_cast<float*>(y[own].data) + output;
          for (long row = 0, lane = own % 2 * 2 * kOutputs; row < count; ++row, ++lane)
            into[row] = (totals[lane] + totals[lane + kOutputs] * (1.f / 254)) * (scales[output + row] * steps[own]);
        }
      }
    }
  });
}

inline void multiply_dense(Matrix x, Matrix weights, Matrix scale, Matrix y, bool sixteen_bits) {
  const long width = x.columns();
  // Without an int8 dot product, two parts are no faster than floats. A wider row could overflow the sums.
  if (sixteen_bits && kHasInt8Dot && weights.first.dtype == kInt8 && width % (4 * kLanes) == 0 && width <= 1 << 16) {
    return multiply_in_parts(x, weights, static_cast<float*>(scale.first.data), y);
  }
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
  const bool sixteen_bits = call.attribute("sixteen_bits");
  experts.each(x.rows, [&](const Expert& expert) {
    multiply_dense(expert.rows_of(x), expert.share_of(weights), expert.share_of(scale), expert.rows_of(y),
                   sixteen_bits);
  });
}
