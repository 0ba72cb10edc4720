// Inference's matmul for ternary weights at two bits, or at five to a byte.
#pragma once

#include <vector>

#include "gemm.h"
#include "prologue.h"
#if defined(__AVX2__) && !defined(__AVX512F__)
#define HAS_LOOKUPS
#include "lookup.h"
#endif

// Packed weights are words [outputs / 32][inputs / 16][32]. Bits 2p and 2p + 1 of a word's byte b hold code + 1 for
// input 4p + b, so one shift and one mask give four inputs of 32 outputs, ready for a dot-product instruction.
constexpr long kPackedOutputs = 32, kPackedInputs = 16;
// In base 3, each half of a word is a fraction of 65536 with ten digits. Half h has the inputs 4p + 2h and 4p + 2h + 1
// as its p-th pair of digits, so a word holds 20 inputs. A plane is four inputs, and unpacked it takes a whole word.
constexpr long kUnpackedPlanes = 1, kTwoBitPlanes = 4, kBase3Planes = 5;
constexpr long kPromptTokens = 128, kTileRows = kLanes == 16 ? 8 : 4;

// How many planes are added up before the sums are widened.
constexpr long kRunPlanes = Ternary::kShortRun ? Ternary::kShortRun : 1 << 14;

// Returns the leading pair of digits of each half, a byte for each digit, and shifts them out of `fractions`.
INLINE Words next_digits(Words& fractions) {
#if defined(__AVX512F__)
  const __m512i nine = _mm512_set1_epi16(9), pairs = _mm512_mulhi_epu16((__m512i)fractions, nine);
  fractions = (Words)_mm512_mullo_epi16((__m512i)fractions, nine);
  return (Words)_mm512_permutexvar_epi16(pairs, (__m512i)Words{0x1000000, 0x10200, 0x2010101, 0x1020002, 0x202});
#else
  Words digits{};
  UNROLL for (long byte = 0; byte < 2; ++byte) {
    const Words low = (fractions & 0xffff) * 3, high = (fractions >> 16) * 3;
    digits |= (low >> 16 | (high & 0xffff0000)) << 8 * byte, fractions = (low & 0xffff) | high << 16;
  }
  return digits;
#endif
}

// Adds sums of (code + 1) x activation to `out`, for `Tokens` tokens and the `Vectors` vectors of outputs at `words`.
// Digits in base 3 are also stored at `unpacked`, if that isn't null.
template <long Planes, long Tokens, long Vectors>
INLINE void packed_tile(const uint32_t* words, long steps, const uint32_t* tokens, long stride,
                        Ints (&out)[Tokens][Vectors], uint32_t* unpacked) {
  // With few tokens, a sum for each plane keeps the multipliers busy, and the shift can wait until the end.
  constexpr bool kBase3 = Planes == kBase3Planes, kHasChains = kIsX86 && !Ternary::kShortRun;
  constexpr long kChains = !kHasChains ? 1 : kLanes == 16 && Tokens <= 2 ? Planes : Tokens == 1 ? 2 : 1;
  Ints sums[Tokens][Vectors][kChains] = {};
  for (long step = 0; step < steps; ++step, words += kPackedOutputs) {
    if (kBase3 && Tokens <= 2) {  // These are read once, and would only push all else out of the caches.
      __builtin_prefetch(words + 1024, 0, 0), __builtin_prefetch(words + 1040, 0, 0);
    } else if (Planes != kUnpackedPlanes) {
      __builtin_prefetch(words + 512), __builtin_prefetch(words + 528);
    }
    Words packed[Vectors];
    UNROLL for (long plane = 0; plane < Planes; ++plane) {
      Words codes[Vectors];
      UNROLL for (long v = 0; v < Vectors; ++v) {
        if (!kBase3 || plane == 0) packed[v] = load<Words>(words + v * kLanes);
        const long chain = plane % kChains;
        const uint32_t mask = Planes == kUnpackedPlanes ? ~0u : 0x03030303u << 2 * chain;
        codes[v] = kBase3 ? next_digits(packed[v]) : packed[v] >> 2 * (plane - chain) & mask;
        if (kBase3 && Tokens == kTileRows && unpacked)
          store(unpacked + (step * Planes + plane) * kPackedOutputs + v * kLanes, codes[v]);
      }
      UNROLL for (long token = 0; token < Tokens; ++token) {
        const Words activations = Words{} + tokens[token * stride + Planes * step + plane];
        UNROLL for (long v = 0; v < Vectors; ++v) {
          Ints& sum = sums[token][v][plane % kChains];
          sum = add_small_products(sum, codes[v], activations);
        }
      }
    }
  }
  UNROLL for (long token = 0; token < Tokens; ++token) {
    UNROLL for (long v = 0; v < Vectors; ++v) {
      UNROLL for (long chain = 0; chain < kChains; ++chain) out[token][v] +=
          widen_sums(sums[token][v][chain]) >> (kBase3 ? 0 : 2 * chain);
    }
  }
}

template <int Type>
INLINE Floats load_scales(const char* from) {
  if constexpr (Type == kFloat32) return load<Floats>(from);
  const Words bits = widen(load<Halves>(from));
  if constexpr (Type == kBfloat16) return (Floats)(bits << 16);
  const Ints size = (Ints)(bits & 0x7fff);  // A float16's exponent counts from 15, and a float32's from 127.
  const Floats magnitude = size < 0x400 ? to_floats(size) * 0x1p-24f : (Floats)((size << 13) + (112 << 23));
  return (Floats)((Words)magnitude | bits >> 15 << 31);
}

INLINE Floats get_scales(Row scales, long at) {
  if (scales.dtype != kFloat16) return scales.get(at);
  const Halves bits = load<Halves>(scales.part(at, 0).data, scales.length - at);
  return load_scales<kFloat16>(reinterpret_cast<const char*>(&bits));
}

// Activations that aren't to be rounded are split in 2 or 4 int8 "parts": the codes, what those leave over, and so on.
// Each part is then a row like any other token's.
class PackedProjection {
 public:
  struct Packed {
    Matrix values, scales, y;
    const uint32_t* words() const { return static_cast<uint32_t*>(values.first.data); }
  };

  PackedProjection(const Prologue& prologue, const std::vector<Packed>& matrices, long parts, long planes)
      : prologue_(prologue),
        matrices_(matrices),
        planes_(planes),
        steps_(ceil_div(prologue_.width(), 4 * planes)),
        groups_(matrices_[0].scales.rows),
        group_steps_(steps_ / groups_),
        parts_(parts),
        rows_(prologue_.tokens() * parts_),
        shared_(Workspace::of_call()),
        codes_(shared_, rows_, steps_ * 4 * planes),
        scales_(shared_.take<float>(rows_)),
        code_sums_(shared_.take<int32_t>(rows_ * groups_)) {}

  void run() const {
    parallel_ranges(prologue_.tokens(), piece_size(prologue_.tokens(), 8, 2),
                    [this](long begin, long end) { quantize({begin, end}); });
    const long looked_up = multiply_by_look_ups();
    long panels = 0;
    for (const Packed& matrix : matrices_) panels += ceil_div(matrix.y.columns(), kPackedOutputs);
    parallel_in_order(panels * ceil_div(rows_ - looked_up, kPromptTokens), [&](long task) {
      const long first = looked_up + task / panels * kPromptTokens;
      long output = task % panels * kPackedOutputs;
      const Packed* matrix = matrices_.data();
      for (; output >= matrix->y.columns(); ++matrix) output -= round_up(matrix->y.columns(), kPackedOutputs);
      const Span own{first, std::min(first + kPromptTokens, rows_)};
      const uint32_t* words = matrix->words() + output * steps_;
      if (groups_ > 1) return panel<kTileRows, kTwoBitPlanes, true>(*matrix, words, output, own);
      planes_ == kBase3Planes ? base_3_panel(*matrix, words, output, own)
                              : panel<kTileRows, kTwoBitPlanes, false>(*matrix, words, output, own);
    });
  }

 private:
  void quantize(Span tokens) const {
    const long width = prologue_.width();
    float* values = Workspace::of_task().take<float>(width);
    for (long token = tokens.begin; token < tokens.end; ++token) {
      const Token stats = prologue_.run(token, values, values);
      float scale = stats.scale(), to_codes = stats.to_codes();
      for (long row = token * parts_; row < (token + 1) * parts_; ++row, scale /= 254, to_codes = 254) {
        scales_[row] = scale;
        for (long group = 0, at = 0; group < groups_; ++group) {
          Ints sums{};
          for (; at < (group + 1) * group_steps_ * 4 * planes_; at += kLanes) {
            const Floats scaled = at < width ? load<Floats>(values + at) * to_codes : Floats{};
            codes_.put(row, at, scaled);
            sums += round_to_ints(scaled);
            if (parts_ > 1 && at < width) store(values + at, scaled - to_floats(round_to_ints(scaled)));
          }
          code_sums_[row * groups_ + group] = sum_of(sums);
        }
      }
    }
  }

#ifndef HAS_LOOKUPS
  long multiply_by_look_ups() const { return 0; }
#else
  // Returns how many rows it has done. A table must serve enough outputs to pay for filling it.
  long multiply_by_look_ups() const {
    const long blocks = rows_ / kLookupRows, inputs = steps_ * kPackedInputs;
    if (!blocks || planes_ != kTwoBitPlanes || matrices_[0].y.columns() < kFewestLookups) return 0;
    Column* columns = Workspace(shared_).take<Column>(blocks * inputs);
    parallel_for(blocks,
                 [&](long block) { to_columns(codes_, block * kLookupRows, inputs, columns + block * inputs); });
    // Each output has its own sums, so this cut may follow the number of threads.
    const long level = ceil_div(Pool::instance().threads, blocks);
    std::vector<std::pair<const Packed*, Span>> pieces;
    for (const Packed& matrix : matrices_) {
      const long outputs = matrix.y.columns(), count = round_up(ceil_div(outputs, kMostLookups), level);
      const long size = round_up(std::max(ceil_div(outputs, count), kFewestLookups / 2), kPackedOutputs);
      for (long at = 0; at < outputs; at += size) pieces.push_back({&matrix, {at, std::min(at + size, outputs)}});
    }
    // A code of 2 leaves the whole call to the tiles. They round otherwise, and the pieces follow the threads.
    std::atomic<bool> has_two{false};
    parallel_for(pieces.size() * blocks, [&](long task) {
      const auto [matrix, outputs] = pieces[task / blocks];
      if (!look_up_piece(*matrix, outputs, task % blocks * kLookupRows, columns + task % blocks * inputs))
        has_two = true;
    });
    return has_two ? 0 : blocks * kLookupRows;
  }

  bool look_up_piece(const Packed& matrix, Span outputs, long first, const Column* columns) const {
    Workspace space = Workspace::of_task();
    const long count = round_up(outputs.size(), kPackedOutputs);
    float* totals = space.take<float>(count * kLookupRows);
    const auto scales = [&](long group, long at) {
      return groups_ > 1 ? get_scales(matrix.scales[group], outputs.begin + at) : splat(1);
    };
    if (!look_up<kPackedOutputs>(matrix.words() + outputs.begin * steps_, count, steps_, group_steps_, columns, scales,
                                 space, totals)) {
      return false;
    }
    FOR_VECTORS(row, kLookupRows) {
      FOR_VECTORS(at, outputs.size()) {
        Words square[kLanes];
        UNROLL for (long lane = 0; lane < kLanes; ++lane) square[lane] =
            load<Words>(totals + (at + lane) * kLookupRows + row);
        transpose(square);
        const Floats scale = groups_ > 1 ? splat(1) : matrix.scales.first.get(outputs.begin + at);
        for (long lane = 0; lane < kLanes; lane += parts_) {
          Floats total{};
          for (long part = lane; part < lane + parts_; ++part)
            total += (Floats)square[part] * (scale * scales_[first + row + part]);
          matrix.y[(first + row + lane) >> __builtin_ctzl(parts_)].set(outputs.begin + at, total);
        }
      }
    }
    return true;
  }
#endif

  // Taking digits apart needs the multipliers too, so the first tile does it for the others.
  void base_3_panel(const Packed& matrix, const uint32_t* words, long output, Span tokens) const {
    if (const long tiles = tokens.size() / kTileRows; tiles > 1) {
      static thread_local Scratch scratch;
      const long size = steps_ * kPackedOutputs, share = round_up(ceil_div(size, tiles - 1), 16);
      uint32_t* unpacked = scratch.get<uint32_t>(size * kBase3Planes);
      const auto next_tile = [&] { return Span{tokens.begin, tokens.begin += kTileRows}; };
      panel<kTileRows, kBase3Planes, false>(matrix, words, output, next_tile(), unpacked);
      for (long tile = 0; tile < tiles - 1; ++tile) {
        for (long at = tile * share; at < (tile + 1) * share; at += 16) __builtin_prefetch(words + size + at, 0, 2);
        panel<kTileRows, kUnpackedPlanes, false>(matrix, unpacked, output, next_tile());
      }
    }
    panel<kTileRows, kBase3Planes, false>(matrix, words, output, tokens);
  }

  // Takes the tokens `Tokens` at a time, and leaves the rest to smaller tiles.
  template <long Tokens, long Planes, bool Grouped>
  void panel(const Packed& matrix, const uint32_t* panel_words, long output, Span tokens,
             uint32_t* unpacked = nullptr) const {
    constexpr long kVectors = Tokens <= 2 ? kPackedOutputs / kLanes : kTileVectors;
    for (; tokens.size() >= Tokens; tokens.begin += Tokens) {
      for (long offset = 0; offset < kPackedOutputs; offset += kVectors * kLanes) {
        const uint32_t* words = panel_words + offset;
        const long first = output + offset;
        Floats totals[Tokens][kVectors];
        if constexpr (!Grouped) {
          scaled_tile<Planes, kFloat32, false>(words, matrix.scales, first, tokens.begin, totals,
                                               unpacked ? unpacked + offset : nullptr);
        } else if (matrix.scales.first.dtype == kBfloat16) {
          scaled_tile<Planes, kBfloat16, true>(words, matrix.scales, first, tokens.begin, totals);
        } else if (matrix.scales.first.dtype == kFloat16) {
          scaled_tile<Planes, kFloat16, true>(words, matrix.scales, first, tokens.begin, totals);
        } else {
          scaled_tile<Planes, kFloat32, true>(words, matrix.scales, first, tokens.begin, totals);
        }
        for (long index = 0; index < Tokens; index += parts_) {
          const Row y = matrix.y[(tokens.begin + index) >> __builtin_ctzl(parts_)];
          for (long v = 0; v < kVectors; ++v) {
            Floats total = totals[index][v];
            for (long part = index + 1; part < std::min(index + parts_, Tokens); ++part) total += totals[part][v];
            y.set(first + v * kLanes, total);
          }
        }
      }
    }
    if constexpr (Tokens > 1 && Planes != kUnpackedPlanes) {
      if (tokens.size()) panel<Tokens / 2, Planes, Grouped>(matrix, panel_words, output, tokens);
    }
  }

  // The results for the outputs from `output` on and the tokens from `token` on.
  template <long Planes, int ScaleType, bool Grouped, long Tokens, long Vectors>
  INLINE void scaled_tile(const uint32_t* words, const Matrix& scales, long output, long token,
                          Floats (&out)[Tokens][Vectors], uint32_t* unpacked = nullptr) const {
    constexpr long kOutputs = Vectors * kLanes, kRunSteps = kRunPlanes / Planes;
    const long groups = Grouped ? groups_ : 1, steps = group_steps_ * planes_ / Planes, outputs = scales.columns();
    constexpr long kBytes = element_bytes(ScaleType);
    const char* row = static_cast<char*>(scales.first.data) + output * kBytes;
    long row_stride = outputs * kBytes;
    if (output + kOutputs > outputs) {  // The last panel gets a padded copy, so that the loop has no edge to mind.
      char* padded = Workspace::of_task().take<char>(groups * kOutputs * kBytes);
      std::memset(padded, 0, groups * kOutputs * kBytes);
      for (long group = 0; group < groups && output < outputs; ++group)
        std::memcpy(padded + group * kOutputs * kBytes, row + group * row_stride, (outputs - output) * kBytes);
      row = padded, row_stride = kOutputs * kBytes;
    }
    Floats totals[Tokens][Vectors] = {};
    for (long group = 0; group < groups; ++group, row += row_stride) {
      // A panel's scales lie a row apart, which the hardware doesn't follow.
      for (long at = 0; Grouped && at < kOutputs * kBytes; at += 64)
        __builtin_prefetch(row + 2 * kPackedOutputs * kBytes + at, 0, 2);
      Ints sums[Tokens][Vectors] = {};
      for (long step = group * steps, end = step + steps; step < end; step += kRunSteps) {
        packed_tile<Planes>(words + step * kPackedOutputs, std::min(kRunSteps, end - step),
                            codes_.at(token, Planes * step), codes_.stride, sums,
                            unpacked ? unpacked + step * Planes * kPackedOutputs : nullptr);
      }
      UNROLL for (long index = 0; index < Tokens; ++index) {
        const int32_t code_sum = code_sums_[(token + index) * groups + group];
        UNROLL for (long v = 0; v < Vectors; ++v) {
          const Floats own = load_scales<ScaleType>(row + v * kLanes * kBytes);
          const Floats scale = Grouped ? own : own * scales_[token + index];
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
  const long planes_, steps_, groups_, group_steps_, parts_, rows_;
  Workspace shared_;
  const Rows<IntegerKind<false>> codes_;
  float* const scales_;
  int32_t* const code_sums_;  // [rows][groups]
};

// Inputs: the prologue's, then packed words and scales for each matrix. Outputs: one a matrix. The scales are float32
// [outputs], or any floats [groups, outputs], where all matrices have the same groups of whole words.
inline void packed_projection(Call& call) {
  const Experts experts(call);
  const Prologue prologue(call);
  std::vector<PackedProjection::Packed> stacks;
  while (call.has_output()) stacks.push_back({call.input(), call.input(), call.output()});
  const long parts = call.attribute("parts"), planes = call.attribute("base_3") ? kBase3Planes : kTwoBitPlanes;
  experts.each(prologue.tokens(), [&](const Expert& expert) {
    auto own = stacks;
    for (auto& each : own) each = {expert.share_of(each.values), expert.share_of(each.scales), expert.rows_of(each.y)};
    PackedProjection(prologue.of(expert), own, parts, planes).run();
  });
}
