// The head and the cross-entropy in one pass, with both gradients. Only a few tokens' logits exist at a time.
#pragma once

#include "gemm.h"

constexpr long kHeadTokens = 64, kHeadStretch = 256;

// Turns a row of logits into the gradient of its weighted loss, and returns the loss itself.
inline float cross_entropy_row(float* logits, long vocabulary, long target, float weight) {
  std::fill(logits + vocabulary, logits + round_up(vocabulary, kPanel), -INFINITY);
  Floats highest = splat(-INFINITY), totals{};
  FOR_VECTORS(at, vocabulary) highest = maximum(highest, load<Floats>(logits + at));
  const float top = max_of(highest), target_logit = logits[target];
  FOR_VECTORS(at, round_up(vocabulary, kPanel)) {
    const Floats odds = exponential(load<Floats>(logits + at) - top);
    store(logits + at, odds);
    totals += odds;
  }
  const float total = sum_of(totals);
  FOR_VECTORS(at, vocabulary) store(logits + at, load<Floats>(logits + at) * (weight / total));
  logits[target] -= weight;
  return top - target_logit + std::log(total);
}

template <class Kind>
void run_head(Matrix hidden, Matrix head, const int32_t* targets, const float* weights, float* losses, Matrix d_hidden,
              Matrix d_head) {
  const long width = hidden.columns(), vocabulary = head.rows;
  const bool differentiate = d_hidden.rows, is_trained = d_head.rows;
  const long chunk =
      round_up(std::max((4L << 20) / vocabulary, 2 * kHeadTokens * Pool::instance().threads), kHeadStretch);
  Workspace shared = Workspace::of_call();
  const Panels<Kind> to_logits(shared, width, vocabulary);
  pack_transposed(to_logits, head);
  Panels<Kind> to_hidden, states, d_logits;
  if (differentiate) pack(to_hidden = {shared, vocabulary, width}, head);
  if (is_trained) {
    pack(states = {shared, hidden.rows, width}, hidden);
    d_logits = {shared, std::min(chunk, hidden.rows), vocabulary};
  }

  for (long start = 0; start < hidden.rows; start += chunk) {
    const long count = std::min(chunk, hidden.rows - start);
    parallel_ranges(count, piece_size(count, kHeadTokens, 16), [&](long begin, long end) {
      Workspace space = Workspace::of_task();
      const long rows = end - begin, first = start + begin;
      const Block logits(space, kHeadTokens, std::max(vocabulary, width));
      const Rows<Kind> left(space, kHeadTokens, std::max(vocabulary, width));
      for (long row = 0; row < rows; ++row) {
        FOR_VECTORS(at, width) left.put(row, at, hidden[first + row].get(at));
      }
      multiply(left, {0, rows}, to_logits, {0, vocabulary}, {0, width}, 0,
               [=](long row, long at, Floats sums) { logits.set(row, at, sums); });
      for (long row = 0; row < rows; ++row) {
        const long target = std::clamp<long>(targets[first + row], 0, vocabulary - 1);
        losses[first + row] = cross_entropy_row(logits[row], vocabulary, target, weights[first + row]);
        if (!differentiate) continue;
        FOR_VECTORS(at, vocabulary) left.put(row, at, logits.get(row, at));
      }
      if (!differentiate) return;
      if (is_trained) {
        d_logits.fill(begin, end, vocabulary,
                      [=](long token, long at) { return token < end ? logits.get(token - begin, at) : Floats{}; });
      }
      const Block& sums = logits;
      for_runs<Kind>(vocabulary, [&](Span run) {
        multiply(left, {0, rows}, to_hidden, {0, width}, run, run.begin,
                 [=](long row, long at, Floats products) { sums.add(row, at, products, run.begin == 0); });
      });
      for (long row = 0; row < rows; ++row) {
        FOR_VECTORS(at, width) d_hidden[first + row].set(at, sums.get(row, at));
      }
    });
    if (!is_trained) continue;
    parallel_ranges(vocabulary, piece_size(vocabulary, 128, 16), [&](long begin, long end) {
      for (long token = 0; token < count; token += kHeadStretch) {
        const bool overwrite = start + token == 0;
        const Span stretch{token, std::min(token + kHeadStretch, count)};
        multiply(
            d_logits, {begin, end}, states, {0, width}, stretch, start + token,
            [=](long row, long at, Floats products) {
              const Row into = d_head[row];
              into.set(at, overwrite ? products : into.get(at) + products);
            },
            [=](Span rows, Span columns) {
              for (long row = rows.begin; row < rows.end; ++row)
                d_head[row].part(columns.begin, columns.size()).prefetch();
            });
      }
    });
  }
}

#ifdef HAS_INT16_KIND
#include "head_int16.h"
#endif

// Inputs: hidden [T, D], head [V, D], targets [T], weights [T].
// Outputs: losses [T], and optionally the gradients of their weighted sum: the hidden states', and then the head's.
inline void head_losses(Call& call) {
  const Matrix hidden = call.input(), head = call.input();
  const Array targets = call.input(), weights = call.input(), losses = call.output();
  Matrix d_hidden, d_head;
  if (call.has_output()) d_hidden = call.output();
  if (call.has_output()) d_head = call.output();
#ifdef HAS_INT16_KIND
  if (d_hidden.rows && call.attribute("sixteen_bits")) {
    return Int16Head{hidden, head, targets.as<int32_t>(), weights.as<float>(), losses.as<float>(), d_hidden, d_head}
        .run();
  }
#endif
  with_float_kind(hidden.first.dtype, [&](auto kind) {
    run_head<decltype(kind)>(hidden, head, targets.as<int32_t>(), weights.as<float>(), losses.as<float>(), d_hidden,
                             d_head);
  });
}
