// Choosing each row's next token. Top-k and top-p sort only the tokens in one bin of a histogram of the logits.
#pragma once

#include <functional>
#include <limits>
#include <vector>

#include "simd.h"
#include "threads.h"

struct SamplingOptions {
  float temperature, top_k, top_p, min_p;
};

// Tokens rank by their logits, and equal ones by their ids.
struct Rank {
  float logit;
  int32_t token;
  bool operator<(const Rank& other) const {
    return logit > other.logit || (logit == other.logit && token < other.token);
  }
};

class TokenChoice {
 public:
  static constexpr int32_t kNotFinite = -1;

  TokenChoice(Row logits, Workspace space)
      : logits_(static_cast<const float*>(logits.data)),
        size_(logits.length),
        chunks_(ceil_div(size_, kChunk)),
        tops_(space.take<float>(chunks_)),
        weights_(space.take<float>(chunks_ * kChunk)),
        live_(space.take<int32_t>(ceil_div(size_, kLanes))) {}

  int32_t choose(SamplingOptions options, float draw) {
    if (!find_tops()) return kNotFinite;
    const long best_chunk = std::max_element(tops_, tops_ + chunks_) - tops_;
    top_ = tops_[best_chunk];
    if (options.temperature == 0) return std::find(logits_ + best_chunk * kChunk, logits_ + size_, top_) - logits_;
    FOR_VECTORS(at, size_) live_[live_count_++] = at;
    Rank last{std::numeric_limits<float>::lowest(), INT32_MAX};
    if (options.top_k < size_) last = last_of_top_k(options.top_k);
    const float coldness = std::min(1 / options.temperature, 3e38f), top = top_;
    double total = reweigh([=](long at, Floats logits) {
      return is_within(last, at, logits) ? exponential((logits - top) * coldness) : Floats{};
    });
    if (options.top_p < 1) {
      // All the tokens with smaller odds together have less than the nucleus leaves out.
      const float least = (1 - options.top_p) * total / size_;
      drop_vectors_below(weights_, least);
      last = std::min(last, last_to_reach(std::max(options.top_p * total, 1.0)));
    }
    if (options.top_p < 1 || options.min_p > 0) {
      total = reweigh([=, odds = weights_](long at, Floats logits) {
        const Floats own = load<Floats>(odds + at);
        return is_within(last, at, logits) & (own >= options.min_p) ? own : Floats{};
      });
    }
    return drawn(draw * total);
  }

 private:
  static constexpr long kChunk = 256, kBins = 2048;

  INLINE Floats logits_at(long at) const {
    if (at + kLanes <= size_) return load<Floats>(logits_ + at);
    return kLaneNumbers < static_cast<int>(size_ - at) ? load<Floats>(logits_ + at, size_ - at) : splat(-INFINITY);
  }
  static INLINE Ints is_within(Rank last, long at, Floats logits) {
    return (logits > last.logit) | ((logits == last.logit) & (kLaneNumbers + static_cast<int>(at) <= last.token));
  }

  // Each chunk's largest logit. Returns whether all are finite.
  bool find_tops() const {
    Ints magnitudes{};
    for (long chunk = 0; chunk < chunks_; ++chunk) {
      Floats highest = splat(-INFINITY);
      for (long at = chunk * kChunk; at < std::min((chunk + 1) * kChunk, size_); at += kLanes) {
        magnitudes = maximum(magnitudes, magnitude_bits(load<Floats>(logits_ + at, size_ - at)));
        highest = maximum(highest, logits_at(at));
      }
      tops_[chunk] = max_of(highest);
    }
    return std::isfinite(peak_of(magnitudes));
  }

  // Sets the live tokens' weights to weight_of(at, logits), and returns their sum.
  template <class WeightOf>
  FLATTEN double reweigh(WeightOf weight_of) const {
    double total = 0;
    for (long first = 0; first < live_count_; first += 16) {
      Floats sums{};
      for (long index = first; index < std::min(first + 16, live_count_); ++index) {
        const Floats weights = weight_of(live_[index], logits_at(live_[index]));
        store(weights_ + live_[index], weights);
        sums += weights;
      }
      total += sum_of(sums);
    }
    return total;
  }

  void drop_vectors_below(const float* values, float least) {
    const auto is_below = [=, size = size_](long at) { return !any_of(load<Floats>(values + at, size - at) >= least); };
    live_count_ = std::remove_if(live_, live_ + live_count_, is_below) - live_;
  }

  Rank last_of_top_k(long k) {
    float least = std::numeric_limits<float>::lowest();
    if (k <= chunks_) {  // The tops of k chunks reach this.
      std::nth_element(tops_, tops_ + k - 1, tops_ + chunks_, std::greater<>());
      drop_vectors_below(logits_, least = tops_[k - 1]);
    }
    reweigh([=](long, Floats logits) { return logits >= least ? splat(1) : Floats{}; });
    return last_to_reach(k);
  }

  // Going down the ranks, the token with which the weights add up to `goal`.
  Rank last_to_reach(double goal) const {
    Floats depths{};
    const auto depth = [top = top_ / 2](Floats logits) { return top - logits / 2; };  // Halved, or it could overflow.
    for (long index = 0; index < live_count_; ++index) {
      const long at = live_[index];
      depths = maximum(depths, load<Floats>(weights_ + at) > 0 ? depth(logits_at(at)) : Floats{});
    }
    const float deepest = std::max(max_of(depths), 1e-30f), to_bins = (kBins - 1) / deepest;
    const auto bins_at = [&](long at) {
      const Floats own = depth(logits_at(at));
      return round_to_ints((own < deepest ? own : splat(deepest)) * to_bins);
    };
    double sums[kBins] = {};
    for (long index = 0; index < live_count_; ++index) {
      const Ints bins = bins_at(live_[index]);
      const float* weights = weights_ + live_[index];
      UNROLL for (long lane = 0; lane < kLanes; ++lane) sums[bins[lane]] += weights[lane];
    }
    int32_t bin = 0;
    for (; bin < kBins - 1 && sums[bin] < goal; ++bin) goal -= sums[bin];
    std::vector<Rank> ranks;
    for (long index = 0; index < live_count_; ++index) {
      const int32_t at = live_[index];
      const Ints is_in_bin = (bins_at(at) == bin) & (load<Floats>(weights_ + at) > 0);
      if (!any_of(is_in_bin)) continue;
      for (int32_t lane = 0; lane < kLanes; ++lane) {
        if (is_in_bin[lane]) ranks.push_back({logits_[at + lane], at + lane});
      }
    }
    std::sort(ranks.begin(), ranks.end());
    for (const Rank& rank : ranks) {
      if ((goal -= weights_[rank.token]) <= 0) return rank;
    }
    return ranks.empty() ? Rank{top_, INT32_MAX} : ranks.back();
  }

  // The token at which the weights, in the order of the ids, pass `goal`. Rounding may leave that to the last one.
  int32_t drawn(double goal) const {
    long at = 0;
    double left = 0;
    for (long index = 0; index < live_count_ && goal >= 0; ++index) {
      const float sum = sum_of(load<Floats>(weights_ + live_[index]));
      if (sum > 0) at = live_[index], left = goal, goal -= sum;
    }
    int32_t token = at;
    for (long lane = 0; lane < kLanes && left >= 0; ++lane) {
      if (weights_[at + lane] > 0) token = at + lane, left -= weights_[token];
    }
    return token;
  }

  const float* const logits_;
  const long size_, chunks_;
  float *const tops_, *const weights_;
  int32_t* const live_;  // The first tokens of the vectors that may still hold the choice.
  long live_count_ = 0;
  float top_ = 0;
};

// Inputs: float32 logits [B, V], uniform draws [B], and the options. Output: int32 tokens [B].
inline void choose_tokens(Call& call) {
  const Matrix logits = call.input();
  const float* draws = call.input().as<float>();
  const SamplingOptions options = *call.input().as<SamplingOptions>();
  int32_t* tokens = call.output().as<int32_t>();
  parallel_for(logits.rows, [&](long row) {
    tokens[row] = TokenChoice(logits[row], Workspace::of_task()).choose(options, draws[row]);
  });
}
