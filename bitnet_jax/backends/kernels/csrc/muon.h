// Muon. In each Newton-Schulz iteration a tall X becomes aX + X (bA + cAA), with A = X' X. A wide X is transposed
// first.
#pragma once

#include "gemm.h"
#include "update.h"

constexpr long kMuonBlock = 64;
constexpr long kSmallMatrix = 1 << 18;  // Elements. A larger one runs faster shared, in several cores' caches.

// Sets the upper triangle of `result` to finish(row, column, products) of P' P, and mirrors that.
template <class Kind, class Finish>
void multiply_symmetric(const Panels<Kind>& panels, long side, long depth, Block result, Finish finish) {
  const long size = ceil_div(side * side, kMuonBlock * kMuonBlock) < 4 * Pool::instance().threads ? kPanel : kMuonBlock;
  const long blocks = ceil_div(side, size);
  parallel_for(blocks * blocks, [&](long task) {
    const long top = task % blocks * size, left = task / blocks * size;
    if (top > left) return;
    Workspace space = Workspace::of_task();
    const Block sums(space, kMuonBlock, kMuonBlock);
    const long right = std::min(left + size, side), step = top == left ? kPanel : size;
    for_runs<Kind>(depth, [&](Span run) {
      for (long column = left; column < right; column += step) {
        const long end = std::min(column + step, side);
        multiply(panels, {top, std::min(top + size, end)}, panels, {column, end}, run, run.begin,
                 [=](long row, long at, Floats products) {
                   if (run.begin) products += sums.get(row - top, at - left);
                   run.end < depth ? sums.set(row - top, at - left, products)
                                   : result.set(row, at, finish(row, at, products));
                 });
      }
    });
    for (long at = left; at < right; at += kLanes) {
      for (long row = top; row < std::min(top + size, at / kPanel * kPanel); row += kLanes) {
        Words square[kLanes];
        UNROLL for (long lane = 0; lane < kLanes; ++lane) square[lane] = (Words)result.get(row + lane, at);
        transpose(square);
        for (long lane = 0; lane < std::min(kLanes, side - at); ++lane)
          result.set(at + lane, row, (Floats)square[lane]);
      }
    }
  });
}

template <class Task>
void parallel_rows(long rows, const Task& task) {
  parallel_ranges(rows, piece_size(rows, kMuonBlock, 16), task);
}

// Holds one matrix, transposed if it is wide, while it is orthogonalized.
class NewtonSchulz {
 public:
  NewtonSchulz(const Call& call, long inputs, long outputs)
      : a_(call.attribute("a")),
        b_(call.attribute("b")),
        c_(call.attribute("c")),
        steps_(call.attribute("steps")),
        sixteen_bits_(call.attribute("sixteen_bits")),
        dtype_(call.attribute("bfloat16") ? kBfloat16 : kFloat32),
        inputs_(inputs),
        outputs_(outputs),
        rows_(std::max(inputs, outputs)),
        side_(std::min(inputs, outputs)),
        shared_(Workspace::of_call()),
        x_(shared_, round_up(rows_, kLanes), side_) {}

  // get(input, output) gives a vector of the matrix, with zeros past its last output.
  template <class Get>
  FLATTEN void orthogonalize(Get get) const {
    std::vector<float> squares(ceil_div(inputs_, kLanes));
    for_strips([&](long first, long count) {
      Floats sums{};
      FOR_VECTORS(at, outputs_) {
        Words square[kLanes] = {};
        for (long lane = 0; lane < count; ++lane) {
          const Floats values = get(first + lane, at);
          square[lane] = (Words)values, sums += values * values;
        }
        if (is_wide()) transpose(square);
        UNROLL for (long lane = 0; lane < kLanes; ++lane) store(place(first, at, lane), square[lane]);
      }
      squares[first / kLanes] = sum_of(sums);
    });
    run(1 / (std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0)) + 1e-8f));
  }

  // Calls put(input, output, values) for each vector of the result.
  template <class Put>
  FLATTEN void for_vectors(Put put) const {
    for_strips([&](long first, long count) {
      FOR_VECTORS(at, outputs_) {
        Words square[kLanes];
        UNROLL for (long lane = 0; lane < kLanes; ++lane) square[lane] = load<Words>(place(first, at, lane));
        if (is_wide()) transpose(square);
        for (long lane = 0; lane < count; ++lane) put(first + lane, at, (Floats)square[lane]);
      }
    });
  }

  // The mean square of each output's values.
  std::vector<float> mean_squares() const {
    std::vector<float> found(round_up(outputs_, kLanes));
    parallel_rows(outputs_, [&](long begin, long end) {
      for (long at = begin; at < end; at += is_wide() ? 1 : kLanes) {
        Floats sums{};
        for (long input = 0; input < inputs_; input += is_wide() ? kLanes : 1) {
          const Floats values = is_wide() ? row(at).get(input) : row(input).get(at);
          sums += values * values;
        }
        is_wide() ? void(found[at] = sum_of(sums) / inputs_) : store(&found[at], sums / static_cast<float>(inputs_));
      }
    });
    return found;
  }

 private:
  bool is_wide() const { return inputs_ < outputs_; }
  Row row(long index) const { return row_of(x_[index], side_); }
  float* place(long input, long output, long lane) const {
    return is_wide() ? x_[output + lane] + input : x_[input + lane] + output;
  }
  template <class Action>
  void for_strips(Action action) const {
    parallel_rows(inputs_, [&](long begin, long end) {
      for (long first = begin; first < end; first += kLanes) action(first, std::min(kLanes, end - first));
    });
  }

  __attribute__((noinline)) void run(float scale) const {
#ifdef HAS_INT16_KIND
    if (sixteen_bits_) return iterate<Int16>(scale);
#endif
    with_float_kind(dtype_, [&](auto kind) { iterate<decltype(kind)>(scale); });
  }

  // X is `scale` times what `x_` holds.
  template <class Kind>
  void iterate(float scale) const {
    const long rows = rows_, side = side_;
    Workspace shared = shared_;
    const Block x = x_, gram(shared, side, side);
    const Panels<Kind> x_panels(shared, rows, side), gram_panels(shared, side, side);
    auto lay_out = [side](Block values, long begin, long end, float factor, const Panels<Kind>& panels) {
      panels.fill(begin, end, side,
                  [=](long row, long at) { return row_of(values[row], row < end ? side : 0).get(at) * factor; });
    };
    auto lay_out_all = [&](Block values, long height, float factor, const Panels<Kind>& panels) {
      parallel_rows(height, [&](long begin, long end) { lay_out(values, begin, end, factor, panels); });
    };
    // No row or column is longer than the largest singular value. At a length of 30,000, no integer sum overflows.
    auto to_codes = [](float longest) { return Kind::kInteger ? 30000 / longest : 1; };

    float largest = 1;
    lay_out_all(x, rows, to_codes(largest) * scale, x_panels);
    for (long step = 0; step < steps_; ++step, scale = 1) {
      const auto [largest_change, next_largest] = bounds(largest);
      const float x_codes = to_codes(largest), gram_codes = to_codes(largest * largest);
      const float change_codes = to_codes(largest_change), next_codes = to_codes(next_largest);
      const float to_gram = 1 / (x_codes * x_codes), to_square = c_ / (gram_codes * gram_codes);
      const float second = b_, to_change = 1 / (x_codes * change_codes);
      multiply_symmetric(x_panels, side, rows, gram, [=](long, long, Floats sums) { return sums * to_gram; });
      lay_out_all(gram, side, gram_codes, gram_panels);
      multiply_symmetric(gram_panels, side, side, gram,
                         [=](long row, long at, Floats sums) { return second * gram.get(row, at) + to_square * sums; });
      lay_out_all(gram, side, change_codes, gram_panels);
      parallel_rows(rows, [&](long begin, long end) {
        Workspace space = Workspace::of_task();
        const Rows<Kind> left(space, kMuonBlock, side);
        const float factor = x_codes * scale;
        for (long row = begin; row < end; ++row) {
          FOR_VECTORS(at, side) left.put(row - begin, at, row_of(x[row], side).get(at) * factor);
        }
        for_runs<Kind>(side, [&](Span run) {
          const float kept = run.begin ? 1 : a_ * scale;
          multiply(left, {0, end - begin}, gram_panels, {0, side}, run, run.begin, [=](long row, long at, Floats sums) {
            x.set(begin + row, at, kept * x.get(begin + row, at) + to_change * sums);
          });
        });
        if (step + 1 < steps_) lay_out(x, begin, end, next_codes, x_panels);
      });
      largest = next_largest;
    }
  }

  // From a bound on X's singular values, those on the singular values of bA + cAA and of the next X.
  std::pair<float, float> bounds(float largest) const {
    float change = 1e-3f, next = 1e-3f;
    for (int point = 1; point <= 64; ++point) {
      const float value = largest * point / 64, square = value * value, own = square * (b_ + c_ * square);
      change = std::max(change, std::abs(own)), next = std::max(next, std::abs(value * (a_ + own)));
    }
    return {change, next};
  }

  const float a_, b_, c_;
  const long steps_;
  const bool sixteen_bits_;
  const int dtype_;
  const long inputs_, outputs_, rows_, side_;
  Workspace shared_;
  const Block x_;
};

// Calls action(expert) for each matrix of a stack [..., inputs, outputs].
template <class Action>
void for_matrices(const Array& stack, Action action) {
  const long each = stack.dim(-2) * stack.dim(-1), count = stack.size() / each;
  // Threads that share a small matrix spend much of their time waiting for each other, so they take one each.
  const long unshared = each <= kSmallMatrix ? count - count % Pool::instance().threads : 0;
  parallel_for(unshared, [&](long index) { action(Expert{index, count, {}}); });
  for (long index = unshared; index < count; ++index) action(Expert{index, count, {}});
}

// Input and output: float32 [matrices, inputs, outputs].
inline void orthogonalize(Call& call) {
  const Array all_from = call.input(), all_to = call.output();
  for_matrices(all_from, [&](const Expert& own) {
    const Matrix from = own.share_of(all_from), to = own.share_of(all_to);
    const NewtonSchulz matrix(call, from.rows, from.columns());
    matrix.orthogonalize([=](long input, long at) { return from[input].get(at); });
    matrix.for_vectors([=](long input, long at, Floats values) { to[input].set(at, values); });
  });
}

// NorMuon's factor for each output, which evens out their steps and keeps the size of the whole matrix's.
inline std::vector<float> evening_factors(std::vector<float> squares, Row running, float beta) {
  constexpr float kTiny = 1e-20f;
  float* const means = static_cast<float*>(running.data);
  double before = 0, after = 0;
  for (long output = 0; output < running.length; ++output) {
    means[output] = beta * means[output] + (1 - beta) * squares[output];
    before += squares[output], after += squares[output] / (means[output] + kTiny);
  }
  for (long output = 0; output < running.length; ++output)
    squares[output] = std::sqrt(before / (after + kTiny) / (means[output] + kTiny));
  return squares;
}

// Inputs: weights [..., inputs, outputs], their momentum, and NorMuon's running mean squares [..., outputs] or an empty
// array (all updated in place); gradients, and the numbers below.
inline void muon(Call& call) {
  struct Numbers {
    float apply, gradient_factor, rate, decay, momentum, beta2;
  };
  const Array all_weights = call.input(), all_momenta = call.input(), running = call.input(),
              all_gradients = call.input();
  const Numbers n = *call.input().as<Numbers>();
  if (!n.apply) return;
  for_matrices(all_weights, [&](const Expert& own) {
    const Matrix weights = own.share_of(all_weights), momenta = own.share_of(all_momenta);
    const Matrix gradients = own.share_of(all_gradients);
    const NewtonSchulz matrix(call, weights.rows, weights.columns());
    // Rows are read a vector's worth side by side, so the next of those are fetched in order.
    const auto prefetch = [](const Matrix& stream, long input, long at) {
      __builtin_prefetch(stream[input / kLanes * kLanes + kLanes].part(at * kLanes + input % kLanes * kLanes, 0).data,
                         0, 2);
    };
    matrix.orthogonalize([=](long input, long at) {
      prefetch(gradients, input, at), prefetch(momenta, input, at);
      const Floats gradient = gradients[input].get(at) * n.gradient_factor;
      const Floats momentum = gradient + n.momentum * momenta[input].get(at);
      momenta[input].set(at, momentum);
      return gradient + n.momentum * momentum;
    });
    const float size = std::sqrt(std::max(1.f, static_cast<float>(weights.columns()) / weights.rows));
    std::vector<float> factors(round_up(weights.columns(), kLanes), 1);
    if (running.size()) {
      factors = matrix.mean_squares();
      for (float& square : factors) square *= size * size;
      factors = evening_factors(std::move(factors), Matrix(running)[own.index], n.beta2);
    }
    matrix.for_vectors([=, each = factors.data()](long input, long at, Floats direction) {
      prefetch(weights, input, at);
      const Floats weight = weights[input].get(at);
      weights[input].set(at, weight - n.rate * (direction * size * load<Floats>(each + at) + n.decay * weight));
    });
  });
}
