// Inference's matmuls: ternary weights at two bits, and dense weights stored a row for each output.
#pragma once

#include <vector>

#include "gemm.h"
#include "prologue.h"

// Packed weights are words [outputs / 32][inputs / 16][32]. Bits 2p and 2p + 1 of a word's byte b hold code + 1 for
// input 4p + b, so one shift and one mask give four inputs of 32 outputs, ready for a dot-product instruction.
constexpr long kPackedOutputs = 32, kPackedInputs = 16;
constexpr long kPromptTokens = 128;

// Sums of (code + 1) x activation, for `Tokens` tokens and the `Vectors` vectors of outputs at `words`.
template <long Tokens, long Vectors>
INLINE void packed_tile(const uint32_t* words, long steps, const uint32_t* tokens, long stride,
                        Ints (&out)[Tokens][Vectors]) {
  // With one token, a sum for each plane keeps the multipliers busy, and the shift can wait until the end.
  constexpr long kChains = Tokens == 1 && kLanes == 16 ? 4 : 1;
  Ints sums[Tokens][Vectors][kChains] = {};
  for (long step = 0; step < steps; ++step, words += kPackedOutputs) {
    __builtin_prefetch(words + 512), __builtin_prefetch(words + 528);
    UNROLL for (long plane = 0; plane < 4; ++plane) {
      Words codes[Vectors];
      UNROLL for (long v = 0; v < Vectors; ++v) {
        const Words packed = load<Words>(words + v * kLanes);
        codes[v] = kChains == 1 ? packed >> 2 * plane & 0x03030303 : packed & 0x03030303u << 2 * plane;
      }
      UNROLL for (long token = 0; token < Tokens; ++token) {
        const Words activations = Words{} + tokens[token * stride + 4 * step + plane];
        UNROLL for (long v = 0; v < Vectors; ++v) {
          Ints& sum = sums[token][v][plane % kChains];
          sum = dot_bytes(sum, codes[v], activations);
        }
      }
    }
  }
  UNROLL for (long token = 0; token < Tokens; ++token) {
    UNROLL for (long v = 0; v < Vectors; ++v) {
      out[token][v] = Ints{};
      UNROLL for (long chain = 0; chain < kChains; ++chain) out[token][v] += sums[token][v][chain] >> 2 * chain;
    }
  }
}

class PackedProjection {
 public:
  explicit PackedProjection(Call& call)
      : prologue_(call),
        matrices_(read_matrices(call)),
        steps_(ceil_div(prologue_.width(), kPackedInputs)),
        groups_(matrices_[0].scales.rows),
        group_steps_(steps_ / groups_),
        shared_(Workspace::of_call()),
        codes_(shared_, prologue_.tokens(), steps_ * kPackedInputs),
        scales_(shared_.take<float>(prologue_.tokens())),
        code_sums_(shared_.take<int32_t>(prologue_.tokens() * groups_)) {}

  void run() const {
    const long tokens = prologue_.tokens();
    parallel_ranges(tokens, 8, [this](long begin, long end) { quantize({begin, end}); });
    // Long unbroken reads suit the memory system; enough tasks keep the threads level.
    const long task_outputs = kPackedOutputs * (tokens > 4 ? 1 : std::max(1L, 640 / steps_));
    long tasks = 0;
    for (const Packed& matrix : matrices_) tasks += ceil_div(matrix.y.columns(), task_outputs);
    parallel_for(tasks * ceil_div(tokens, kPromptTokens), [&](long task) {
      const long first = task / tasks * kPromptTokens;
      long begin = task % tasks * task_outputs;
      const Packed* matrix = matrices_.data();
      for (; begin >= matrix->y.columns(); ++matrix) begin -= round_up(matrix->y.columns(), task_outputs);
      for (long output = begin; output < std::min(begin + task_outputs, matrix->y.columns());
           output += kPackedOutputs) {
        const Span own{first, std::min(first + kPromptTokens, tokens)};
        groups_ > 1 ? panel<kTileRows, true>(*matrix, output, own) : panel<kTileRows, false>(*matrix, output, own);
      }
    });
  }

 private:
  struct Packed {
    const uint32_t* words;
    Matrix scales, y;
  };

  static std::vector<Packed> read_matrices(Call& call) {
    std::vector<Packed> all;
    while (call.has_output()) all.push_back({call.input().as<uint32_t>(), call.input(), call.output()});
    return all;
  }

  void quantize(Span tokens) const {
    const long width = prologue_.width();
    float* values = Workspace::of_task().take<float>(width);
    for (long token = tokens.begin; token < tokens.end; ++token) {
      const Token stats = prologue_.run(token, values, values);
      scales_[token] = stats.scale();
      for (long group = 0, at = 0; group < groups_; ++group) {
        Ints sums{};
        for (; at < (group + 1) * group_steps_ * kPackedInputs; at += kLanes) {
          const Floats scaled = at < width ? load<Floats>(values + at) * stats.to_codes() : Floats{};
          codes_.put(token, at, scaled);
          sums += round_to_ints(scaled);
        }
        code_sums_[token * groups_ + group] = sum_of(sums);
      }
    }
  }

  // Takes the tokens `Tokens` at a time, and leaves the rest to smaller tiles.
  template <long Tokens, bool Grouped>
  void panel(const Packed& matrix, long output, Span tokens) const {
    constexpr long kVectors = Tokens == 1 ? kPackedOutputs / kLanes : kTileVectors;
    for (; tokens.size() >= Tokens; tokens.begin += Tokens) {
      for (long offset = 0; offset < kPackedOutputs; offset += kVectors * kLanes) {
        const uint32_t* words = matrix.words + output * steps_ + offset;
        const long first = output + offset;
        Floats totals[Tokens][kVectors];
        if constexpr (!Grouped) {
          scaled_tile<kFloat32, false>(words, matrix.scales, first, tokens.begin, totals);
        } else if (matrix.scales.first.dtype == kBfloat16) {
          scaled_tile<kBfloat16, true>(words, matrix.scales, first, tokens.begin, totals);
        } else {
          scaled_tile<kFloat32, true>(words, matrix.scales, first, tokens.begin, totals);
        }
        for (long index = 0; index < Tokens; ++index) {
          for (long v = 0; v < kVectors; ++v) matrix.y[tokens.begin + index].set(first + v * kLanes, totals[index][v]);
        }
      }
    }
    if constexpr (Tokens > 1) {
      if (tokens.size()) panel<Tokens / 2, Grouped>(matrix, output, tokens);
    }
  }

  // The results for the outputs from `output` on and the tokens from `token` on.
  template <int ScaleType, bool Grouped, long Tokens, long Vectors>
  INLINE void scaled_tile(const uint32_t* words, const Matrix& scales, long output, long token,
                          Floats (&out)[Tokens][Vectors]) const {
    constexpr long kOutputs = Vectors * kLanes;
    const long groups = Grouped ? groups_ : 1, steps = group_steps_, outputs = scales.columns();
    Row row = Row{scales.first.data, ScaleType, outputs}.part(output, kOutputs);
    long row_stride = outputs;
    if (output + kOutputs > outputs) {  // The last panel gets a padded copy, so that the loop has no edge to mind.
      const Matrix padded({Workspace::of_task().take<float>(groups * kOutputs), ScaleType, kOutputs}, groups);
      for (long group = 0; group < groups; ++group) {
        FOR_VECTORS(at, kOutputs) padded[group].set(at, scales[group].get(output + at));
      }
      row.data = padded.first.data, row_stride = kOutputs;
    }
    Floats totals[Tokens][Vectors] = {};
    for (long group = 0; group < groups; ++group, row = row.part(row_stride, kOutputs)) {
      // A panel's scales lie a row apart, which the hardware doesn't follow.
      if (Grouped) row.part(2 * kPackedOutputs, kOutputs).prefetch();
      Ints sums[Tokens][Vectors];
      packed_tile(words + group * steps * kPackedOutputs, steps, codes_.at(token, 4 * group * steps), codes_.stride,
                  sums);
      UNROLL for (long index = 0; index < Tokens; ++index) {
        const int32_t code_sum = code_sums_[(token + index) * groups + group];
        UNROLL for (long v = 0; v < Vectors; ++v) {
          const Floats scale = Grouped ? row.get(v * kLanes) : row.get(v * kLanes) * scales_[token + index];
          totals[index][v] += to_floats(sums[index][v] - code_sum) * scale;
        }
      }
    }
    UNROLL for (long index = 0; index < Tokens; ++index) {
      UNROLL for (long v = 0; v < Vectors; ++v) {
        out[index][v] = Grouped ? totals[index][v] * scales_[token + index] : totals[index][v];
      }
    }
  }

  const Prologue prologue_;
  const std::vector<Packed> matrices_;
  const long steps_, groups_, group_steps_;
  Workspace shared_;
  const Rows<IntegerKind<false>> codes_;
  float* const scales_;
  int32_t* const code_sums_;  // [tokens][groups]
};

// Inputs: the prologue's, then packed words and scales for each matrix. Outputs: one a matrix. The scales are float32
// [outputs], or float32 or bfloat16 [groups, outputs], where all matrices have the same groups of whole words.
inline void packed_projection(Call& call) { PackedProjection(call).run(); }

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

// Inputs: float32 x [T, I], weights [O, I] in float32, bfloat16 or int8, and a scale [O]. Output: float32 [T, O].
inline void dense_matmul(Call& call) {
  const Matrix x = call.input(), weights = call.input(), scale = call.input(), y = call.output();
  const long width = x.columns();
  if (x.rows <= 4) {
    return parallel_ranges(weights.rows, std::max(16L, (1L << 17) / width), [=](long begin, long end) {
      const int type = weights.first.dtype;
      const auto dot = type == kInt8 ? dot_row<kInt8> : type == kBfloat16 ? dot_row<kBfloat16> : dot_row<kFloat32>;
      for (long output = begin; output < end; ++output) {
        for (long token = 0; token < x.rows; ++token) {
          const float product = dot(static_cast<float*>(x[token].data), weights[output].data, width);
          static_cast<float*>(y[token].data)[output] = product * static_cast<float*>(scale.first.data)[output];
        }
      }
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
