// Muon's Newton-Schulz iterations. A tall X becomes aX + X (bA + cAA), with A = X' X. A wide one is transposed first.
#pragma once

#include "gemm.h"
#include "update.h"

constexpr long kMuonBlock = 64;
constexpr long kSmallMatrix = 1 << 18;  // Elements. A larger one runs faster shared, in several cores' caches.

// Calls emit(row, column, products) for the upper triangle of P' P, which it writes to `result`, and mirrors that.
template <class Kind, class Emit>
void multiply_symmetric(const Panels<Kind>& panels, long side, long depth, Block result, Emit emit) {
  const long blocks = ceil_div(side, kMuonBlock);
  parallel_for(blocks * blocks, [&](long task) {
    const long top = task % blocks * kMuonBlock, left = task / blocks * kMuonBlock;
    if (top > left) return;
    const Block sums = [] {
      Workspace space = Workspace::of_task();
      return Block(space, kMuonBlock, kMuonBlock);
    }();
    const long right = std::min(left + kMuonBlock, side), step = top == left ? kPanel : kMuonBlock;
    for_runs<Kind>(depth, [&](Span run) {
      for (long column = left; column < right; column += step) {
        const long end = std::min(column + step, side);
        multiply(panels, {top, std::min(top + kMuonBlock, end)}, panels, {column, end}, run, run.begin,
                 [=](long row, long at, Floats products) {
                   if (run.begin) products += sums.get(row - top, at - left);
                   run.end < depth ? sums.set(row - top, at - left, products) : emit(row, at, products);
                 });
      }
    });
    for (long at = left; at < right; at += kLanes) {
      for (long row = top; row < std::min(top + kMuonBlock, at / kPanel * kPanel); row += kLanes) {
        Words square[kLanes];
        UNROLL for (long lane = 0; lane < kLanes; ++lane) square[lane] = (Words)result.get(row + lane, at);
        transpose(square);
        for (long lane = 0; lane < std::min(kLanes, side - at); ++lane)
          result.set(at + lane, row, (Floats)square[lane]);
      }
    }
  });
}

// Writes factor x `from` to `to`, or its transpose. Both are read and written through functions that give their rows.
template <class From, class To>
void copy_scaled(From from, long rows, long columns, float factor, bool transposed, To to) {
  parallel_ranges(rows, kMuonBlock, [&](long begin, long end) {
    for (long row = begin; row < end; row += kLanes) {
      const long count = std::min(kLanes, end - row);
      FOR_VECTORS(at, columns) {
        Words square[kLanes] = {};
        for (long lane = 0; lane < count; ++lane) square[lane] = (Words)(from(row + lane).get(at) * factor);
        if (transposed) transpose(square);
        for (long lane = 0; lane < (transposed ? std::min(kLanes, columns - at) : count); ++lane) {
          to(transposed ? at + lane : row + lane).set(transposed ? row : at, (Floats)square[lane]);
        }
      }
    }
  });
}

struct NewtonSchulz {
  float a, b, c;
  long steps;

  template <class Kind>
  void run(Matrix from, Matrix to) const {
    const bool wide = from.rows < from.columns();
    const long rows = std::max(from.rows, from.columns()), side = std::min(from.rows, from.columns());
    Workspace shared = Workspace::of_call();
    const Block x(shared, rows, side), gram(shared, side, side);
    const Panels<Kind> x_panels(shared, rows, side), gram_panels(shared, side, side);
    auto lay_out = [side](Block values, long begin, long end, float factor, const Panels<Kind>& panels) {
      panels.fill(begin, end, side,
                  [=](long row, long at) { return row_of(values[row], row < end ? side : 0).get(at) * factor; });
    };
    auto lay_out_all = [&](Block values, long height, float factor, const Panels<Kind>& panels) {
      parallel_ranges(height, kMuonBlock, [&](long begin, long end) { lay_out(values, begin, end, factor, panels); });
    };
    // No row or column is longer than the largest singular value. At a length of 30,000, no integer sum overflows.
    auto to_codes = [](float longest) { return Kind::kInteger ? 30000 / longest : 1; };

    const Row all = from.first.part(0, rows * side);
    const float norm = std::sqrt(parallel_sum(all, [](Floats value) { return value * value; }));
    const auto x_row = [=](long row) { return row_of(x[row], side); };
    copy_scaled([=](long row) { return from[row]; }, from.rows, from.columns(), 1 / (norm + 1e-8f), wide, x_row);
    float largest = 1;
    lay_out_all(x, rows, to_codes(largest), x_panels);
    for (long step = 0; step < steps; ++step) {
      const auto [largest_change, next_largest] = bounds(largest);
      const float x_codes = to_codes(largest), gram_codes = to_codes(largest * largest);
      const float change_codes = to_codes(largest_change), next_codes = to_codes(next_largest);
      const float to_gram = 1 / (x_codes * x_codes), to_square = c / (gram_codes * gram_codes);
      const float first = a, second = b, to_change = 1 / (x_codes * change_codes);
      multiply_symmetric(x_panels, side, rows, gram,
                         [=](long row, long at, Floats sums) { gram.set(row, at, sums * to_gram); });
      lay_out_all(gram, side, gram_codes, gram_panels);
      multiply_symmetric(gram_panels, side, side, gram, [=](long row, long at, Floats sums) {
        gram.set(row, at, second * gram.get(row, at) + to_square * sums);
      });
      lay_out_all(gram, side, change_codes, gram_panels);
      parallel_ranges(rows, kMuonBlock, [&](long begin, long end) {
        Workspace space = Workspace::of_task();
        const Rows<Kind> left(space, kMuonBlock, side);
        for (long row = begin; row < end; ++row) {
          FOR_VECTORS(at, side) left.put(row - begin, at, x_row(row).get(at) * x_codes);
        }
        for_runs<Kind>(side, [&](Span run) {
          const float kept = run.begin ? 1 : first;
          multiply(left, {0, end - begin}, gram_panels, {0, side}, run, run.begin, [=](long row, long at, Floats sums) {
            x.set(begin + row, at, kept * x.get(begin + row, at) + to_change * sums);
          });
        });
        if (step + 1 < steps) lay_out(x, begin, end, next_codes, x_panels);
      });
      largest = next_largest;
    }
    copy_scaled(x_row, rows, side, 1, wide, [=](long row) { return to[row]; });
  }

  // From a bound on X's singular values, those on the singular values of bA + cAA and of the next X.
  std::pair<float, float> bounds(float largest) const {
    float change = 1e-3f, next = 1e-3f;
    for (int point = 1; point <= 64; ++point) {
      const float value = largest * point / 64, square = value * value, own = square * (b + c * square);
      change = std::max(change, std::abs(own)), next = std::max(next, std::abs(value * (a + own)));
    }
    return {change, next};
  }
};

// Input and output: float32 [matrices, rows, columns].
inline void orthogonalize(Call& call) {
  const Array from = call.input(), to = call.output();
  auto number = [&](const char* name) { return static_cast<float>(call.attribute(name)); };
  const NewtonSchulz iteration{number("a"), number("b"), number("c"), static_cast<long>(number("steps"))};
  const long count = from.dim(0), rows = from.dim(1);
  // Threads that share a small matrix spend much of their time waiting for each other, so they take one each.
  const long unshared = rows * from.dim(2) <= kSmallMatrix ? count - count % Pool::instance().threads : 0;
  const auto run = [&](auto kind) {
    const auto run_one = [&](long index) {
      iteration.run<decltype(kind)>({Matrix(from)[index * rows], rows}, {Matrix(to)[index * rows], rows});
    };
    parallel_for(unshared, run_one);
    for (long index = unshared; index < count; ++index) run_one(index);
  };
#ifdef HAS_INT16_KIND
  if (number("sixteen_bits")) return run(Int16{});
#endif
  with_float_kind(number("bfloat16") ? kBfloat16 : kFloat32, run);
}
