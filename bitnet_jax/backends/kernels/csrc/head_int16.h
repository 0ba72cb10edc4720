// The head's three products in 16-bit integers, for a CPU that has no bfloat16.
//
// Each vector that is summed over is scaled to the same length, so no sum overflows. That keeps 8 to 12 bits of a
// value.
#pragma once

constexpr float kInt16Length = 32000;

INLINE Floats to_int16_codes(Floats squares) { return kInt16Length / square_root(squares + 1e-36f); }

INLINE float to_int16_codes(Row row) {
  Floats squares{};
  FOR_VECTORS(at, row.length) squares += row.get(at) * row.get(at);
  return to_int16_codes(splat(sum_of(squares)))[0];
}

// Lays out the depths of `source(depth)`, which gives Rows of `columns` values, and writes each column's scale.
template <class Source>
void fill_by_length(const Panels<Int16>& panels, Span depths, long columns, Source source, float* scales) {
  const long padded = round_up(columns, kPanel);
  std::fill_n(scales, padded, 0.f);
  for (long depth = depths.begin; depth < depths.end; ++depth) {
    const Row row = source(depth);
    FOR_VECTORS(at, columns) store(scales + at, load<Floats>(scales + at) + row.get(at) * row.get(at));
  }
  FOR_VECTORS(at, padded) store(scales + at, to_int16_codes(load<Floats>(scales + at)));
  panels.fill(depths.begin, depths.end, columns, [=](long depth, long at) {
    return depth < depths.end ? source(depth).get(at) * load<Floats>(scales + at) : Floats{};
  });
  FOR_VECTORS(at, padded) store(scales + at, 1 / load<Floats>(scales + at));
}

struct Int16Head {
  Matrix hidden, head;
  const int32_t* targets;
  const float* weights;
  float* losses;
  Matrix d_hidden, d_head;

  static constexpr long kWords = 2 * Int16::kLongestRun;  // Of the vocabulary, summed with one set of scales.
  static constexpr long kColumns = 128;

  void run() const {
    const long tokens = hidden.rows, width = hidden.columns(), vocabulary = head.rows;
    const long chunk =
        round_up(std::max((2L << 20) / vocabulary, 2 * kHeadTokens * Pool::instance().threads), kHeadStretch);
    Workspace shared = Workspace::of_call();
    const Panels<Int16> to_logits(shared, width, vocabulary), to_hidden(shared, vocabulary, width);
    const Panels<Int16> states(shared, tokens, width);
    const Block logit_scales(shared, 1, vocabulary), hidden_scales(shared, ceil_div(vocabulary, kWords), width);
    const Block state_scales(shared, ceil_div(tokens, kHeadStretch), width);
    const Block logits(shared, std::min(chunk, tokens), vocabulary);

    parallel_ranges(vocabulary, kPanel, [&](long first, long) {
      Workspace space = Workspace::of_task();
      const Block codes(space, kPanel, width);
      for (long word = first; word < first + kPanel; ++word) {
        const float factor = to_int16_codes(head[word]);
        logit_scales[0][word] = 1 / factor;
        FOR_VECTORS(at, width) codes.set(word - first, at, head[word].get(at) * factor);
      }
      to_logits.fill_transposed(first, width, [=](long word) { return row_of(codes[word - first], width); });
    });
    parallel_ranges(vocabulary, kWords, [&](long begin, long end) {
      fill_by_length(
          to_hidden, {begin, end}, width, [&](long word) { return head[word]; }, hidden_scales[begin / kWords]);
    });
    parallel_ranges(d_head.rows ? tokens : 0, kHeadStretch, [&](long begin, long end) {
      fill_by_length(
          states, {begin, end}, width, [&](long token) { return hidden[token]; }, state_scales[begin / kHeadStretch]);
    });

    for (long start = 0; start < tokens; start += chunk) {
      const long count = std::min(chunk, tokens - start);
      parallel_ranges(count, piece_size(count, kHeadTokens, 16), [&](long begin, long end) {
        Block own = logits;
        own.data = logits[begin];
        predict({start + begin, start + end}, to_logits, logit_scales, own);
        hidden_gradient({start + begin, start + end}, to_hidden, hidden_scales, own);
      });
      parallel_ranges(d_head.rows, piece_size(vocabulary, kColumns, kPanel), [&](long begin, long end) {
        head_gradient({begin, end}, {start, start + count}, states, state_scales, logits);
      });
    }
  }

  // Leaves the logits' gradients in `logits`.
  void predict(Span tokens, const Panels<Int16>& to_logits, Block column_scales, Block logits) const {
    const long width = hidden.columns(), vocabulary = head.rows;
    Workspace space = Workspace::of_task();
    const Rows<Int16> left(space, kHeadTokens, width);
    float scales[kHeadTokens];
    for (long row = 0; row < tokens.size(); ++row) {
      const Row state = hidden[tokens.begin + row];
      const float factor = to_int16_codes(state);
      scales[row] = 1 / factor;
      FOR_VECTORS(at, width) left.put(row, at, state.get(at) * factor);
    }
    multiply(left, {0, tokens.size()}, to_logits, {0, vocabulary}, {0, width}, 0,
             [=, &scales](long row, long at, Floats sums) {
               logits.set(row, at, sums * (column_scales.get(0, at) * scales[row]));
             });
    for (long token = tokens.begin; token < tokens.end; ++token) {
      const long target = std::clamp<long>(targets[token], 0, vocabulary - 1);
      losses[token] = cross_entropy_row(logits[token - tokens.begin], vocabulary, target, weights[token]);
    }
  }

  void hidden_gradient(Span tokens, const Panels<Int16>& to_hidden, Block column_scales, Block d_logits) const {
    const long width = hidden.columns();
    Workspace space = Workspace::of_task();
    const Rows<Int16> left(space, kHeadTokens, kWords);
    const Block sums(space, kHeadTokens, width);
    float scales[kHeadTokens];
    for_runs<Int16>(head.rows, [&](Span run) {
      for (long row = 0; row < tokens.size(); ++row) {
        const Row part = row_of(d_logits[row] + run.begin, run.size());
        const float factor = to_int16_codes(part);
        scales[row] = 1 / factor;
        // Rounding would lose all the many small chances. Offsets that are spread evenly keep their sum.
        Words phase = ((Words)kLaneNumbers + static_cast<uint32_t>(tokens.begin + row) * 31) * 0x9e3779b9;
        FOR_VECTORS(at, run.size()) {
          left.put(row, at, part.get(at) * factor + to_floats((Ints)phase) * 0x0.ffp-32f);
          phase += static_cast<uint32_t>(kLanes * 0x9e3779b9L);
        }
      }
      multiply(left, {0, tokens.size()}, to_hidden, {0, width}, {0, run.size()}, run.begin,
               [=, &scales](long row, long at, Floats products) {
                 sums.add(row, at, products * (column_scales.get(run.begin / kWords, at) * scales[row]),
                          run.begin == 0);
               });
    });
    for (long row = 0; row < tokens.size(); ++row) {
      FOR_VECTORS(at, width) d_hidden[tokens.begin + row].set(at, sums.get(row, at));
    }
  }

  void head_gradient(Span words, Span tokens, const Panels<Int16>& states, Block column_scales, Block d_logits) const {
    Workspace space = Workspace::of_task();
    const long width = hidden.columns();
    const Panels<Int16> left(space, kHeadStretch, kColumns);
    const Block sums(space, kColumns, width);
    float scales[kColumns];
    // The sums go on from the earlier chunks', so that the size of a chunk changes no bit.
    for (long row = 0; tokens.begin && row < words.size(); ++row) {
      FOR_VECTORS(at, round_up(width, kPanel)) sums.set(row, at, d_head[words.begin + row].get(at));
    }
    for (long first = tokens.begin; first < tokens.end; first += kHeadStretch) {
      const Span stretch{0, std::min(kHeadStretch, tokens.end - first)};
      const auto source = [=](long token) {
        return row_of(d_logits[first - tokens.begin + token] + words.begin, words.size());
      };
      fill_by_length(left, stretch, words.size(), source, scales);
      const float* own_scales = column_scales[first / kHeadStretch];
      multiply(left, {0, words.size()}, states, {0, width}, stretch, first,
               [=, &scales](long row, long at, Floats products) {
                 sums.add(row, at, products * (load<Floats>(own_scales + at) * scales[row]), first == 0);
               });
    }
    for (long row = 0; row < words.size(); ++row) {
      FOR_VECTORS(at, width) d_head[words.begin + row].set(at, sums.get(row, at));
    }
  }
};
