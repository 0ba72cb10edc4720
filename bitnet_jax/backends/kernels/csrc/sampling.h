// Choosing each row's next token. Top-k selects, and top-p sorts only the tokens near the edge of the nucleus.
#pragma once

#include <functional>
#include <limits>
#include <numeric>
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
        sums_(space.take<float>(chunks_)),
        odds_(space.take<float>(chunks_ * kChunk)) {}

  int32_t choose(SamplingOptions options, float draw) const {
    if (!find_tops()) return kNotFinite;
    const long best_chunk = std::max_element(tops_, tops_ + chunks_) - tops_;
    const float top = tops_[best_chunk], coldness = std::min(1 / options.temperature, 3e38f);
    if (options.temperature == 0) return std::find(logits_ + best_chunk * kChunk, logits_ + size_, top) - logits_;
    const Rank last = options.top_k < size_ ? last_of_top_k(options.top_k) : Rank{kLowest, INT32_MAX};
    for (long chunk = 0; chunk < chunks_; ++chunk) sums_[chunk] = tops_[chunk] >= last.logit;
    set_odds([=](long at) {
      const Floats logits = logits_at(at);
      const Ints is_early = kLaneNumbers + static_cast<int>(at) <= last.token;
      return (logits > last.logit) | ((logits == last.logit) & is_early) ? exponential((logits - top) * coldness)
                                                                         : Floats{};
    });
    if (options.top_p < 1) keep_nucleus(options.top_p);
    if (options.min_p > 0) set_odds([=](long at) { return odds_at(at) >= options.min_p ? odds_at(at) : Floats{}; });
    return drawn(draw * total());
  }

 private:
  static constexpr long kChunk = 256, kRounds = 16, kFewToSort = 128;
  static constexpr float kLowest = std::numeric_limits<float>::lowest(), kStale = -1;

  INLINE Floats logits_at(long at) const {
    if (at + kLanes <= size_) return load<Floats>(logits_ + at);
    return kLaneNumbers < static_cast<int>(size_ - at) ? load<Floats>(logits_ + at, size_ - at) : splat(-INFINITY);
  }
  INLINE Floats odds_at(long at) const { return load<Floats>(odds_ + at); }
  double total() const { return std::accumulate(sums_, sums_ + chunks_, 0.0); }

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

  // A chunk whose sum is 0 is out, and its odds are never read again.
  template <class OddsOf>
  FLATTEN void set_odds(OddsOf odds_of) const {
    for (long chunk = 0; chunk < chunks_; ++chunk) {
      if (sums_[chunk] == 0) continue;
      Floats sums{};
      FOR_VECTORS(offset, kChunk) {
        const Floats odds = odds_of(chunk * kChunk + offset);
        store(odds_ + chunk * kChunk + offset, odds), sums += odds;
      }
      sums_[chunk] = sum_of(sums);
    }
  }

  Rank last_of_top_k(long k) const {
    float least = kLowest;
    if (k <= chunks_) {  // The tops of k chunks reach this.
      std::vector<float> tops(tops_, tops_ + chunks_);
      std::nth_element(tops.begin(), tops.begin() + k - 1, tops.end(), std::greater<>());
      least = tops[k - 1];
    }
    std::vector<Rank> ranks;
    FOR_VECTORS(at, size_) {
      if (tops_[at / kChunk] >= least) collect(ranks, at, logits_at(at) >= least);
    }
    std::nth_element(ranks.begin(), ranks.begin() + k - 1, ranks.end());
    return ranks[k - 1];
  }

  INLINE void collect(std::vector<Rank>& ranks, int32_t at, Ints is_wanted) const {
    if (!any_of(is_wanted)) return;
    for (int32_t lane = 0; lane < kLanes; ++lane) {
      if (is_wanted[lane]) ranks.push_back({logits_[at + lane], at + lane});
    }
  }

  // The sum of the odds that reach `bound`.
  double sum_from(float bound) const {
    double total = 0;
    for (long first = 0; first < chunks_; first += 8) {
      Floats sums[4] = {};
      for (long chunk = first; chunk < std::min(first + 8, chunks_); ++chunk) {
        if (sums_[chunk] < bound) continue;
        UNROLL for (long v = 0; v < kChunk / kLanes; ++v) {
          const Floats odds = odds_at(chunk * kChunk + v * kLanes);
          sums[v % 4] += odds >= bound ? odds : Floats{};
        }
      }
      total += sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
    }
    return total;
  }

  void keep_nucleus(float share) const {
    const double whole = std::max(share * total(), 1.0);
    // The last token's odds lie from `low` up to `high`. Those below this `low` add up to less than is left out.
    float low = (1 - share) * total() / size_, high = 2;
    // The odds between the two add up to at most goal + excess, of which the nucleus takes `goal`.
    double goal = whole, excess = total() - whole;
    for (int round = 0; round < kRounds && goal + excess > kFewToSort * low; ++round) {
      // False position on a log scale, kept off the ends so that both of them move.
      const float middle = low * std::pow(high / low, 0.1 + 0.8 * excess / (goal + excess));
      if (const double sum = sum_from(middle); sum >= whole) {
        low = middle, excess = sum - whole;
      } else {
        high = middle, goal = whole - sum;
      }
    }
    std::vector<Rank> ranks;
    set_odds([&](long at) {
      collect(ranks, at, (odds_at(at) >= low) & (odds_at(at) < high));
      return odds_at(at) >= low ? odds_at(at) : Floats{};
    });
    std::sort(ranks.begin(), ranks.end());
    for (const Rank& rank : ranks) {
      const float odds = odds_[rank.token];
      if (goal <= 0) odds_[rank.token] = 0, sums_[rank.token / kChunk] = kStale;
      goal -= odds;
    }
    for (long chunk = 0; chunk < chunks_; ++chunk) {
      if (sums_[chunk] != kStale) continue;
      Floats sums{};
      FOR_VECTORS(at, kChunk) sums += odds_at(chunk * kChunk + at);
      sums_[chunk] = sum_of(sums);
    }
  }

  // The token at which the odds, in the order of the ids, pass `goal`.
  int32_t drawn(double goal) const {
    // Rounding may leave the goal to the last that has any odds.
    const auto search = [&goal](const float* odds, long count) {
      long found = 0;
      double left = goal;
      for (long index = 0; index < count && left >= 0; left -= odds[index++]) {
        if (odds[index] > 0) found = index, goal = left;
      }
      return found;
    };
    const long first = search(sums_, chunks_) * kChunk;
    return first + search(odds_ + first, kChunk);
  }

  const float* const logits_;
  const long size_, chunks_;
  float *const tops_, *const sums_, *const odds_;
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
