// Flash attention with RoPE. Query t sees the keys first_visible[t] to t, and blocks outside that are skipped.
#pragma once

#include "gemm.h"

constexpr long kQueryBlock = 64, kKeyBlock = 256;

// Tables [positions, pairs] of cosines and sines. Values beyond those pairs pass unchanged.
struct Rotation {
  Matrix cosines, sines;

  // A `direction` of -1 turns back, which is also how gradients pass.
  INLINE void apply(Row from, Row to, long position, float direction = 1) const {
    const long half = cosines.columns();
    const Row cosine = cosines[position], sine = sines[position];
    FOR_VECTORS(at, half) {
      const Floats first = from.part(0, half).get(at), second = from.part(half, half).get(at);
      const Floats c = cosine.get(at), s = sine.get(at) * direction;
      to.part(0, half).set(at, first * c - second * s);
      to.part(half, half).set(at, second * c + first * s);
    }
    for (long at = 2 * half; at < from.length; at += kLanes) to.set(at, from.get(at));
  }
};

// A block of queries, and the keys that each sees, as indices into the packed keys. Both bounds never decrease.
struct Visibility {
  long queries, first[kQueryBlock], last_of_first_query;

  Span keys() const { return {first[0] / kPanel * kPanel, last_of_first_query + queries}; }
  INLINE Floats mask(long query, long key, Floats scores) const {
    const Ints index = kLaneNumbers + static_cast<int>(key);
    const int low = first[query], high = last_of_first_query + query;
    return ((index >= low) & (index <= high)) ? scores : splat(-INFINITY);
  }
  template <class Action>
  INLINE void for_key_blocks(Action action) const {
    for (long key = keys().begin; key < keys().end; key += kKeyBlock)
      action(Span{key, std::min(key + kKeyBlock, keys().end)});
  }
};

// Scores, already scaled and masked, at their keys' offsets within the block.
template <class Kind>
INLINE void score(const Rows<Kind>& queries, const Panels<Kind>& keys, long size, const Visibility& visible, Span block,
                  Block scores) {
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  multiply(queries, {0, visible.queries}, keys, block, {0, size}, 0,
           [=, &visible](long query, long key, Floats products) {
             scores.set(query, key - block.begin, visible.mask(query, key, products * scale));
           });
}

// Calls emit(query, output row, log of the softmax's denominator) for each query of a block.
template <class Kind, class Emit>
void attend_block(const Rows<Kind>& queries, const Panels<Kind>& keys, const Panels<Kind>& values, long size,
                  const Visibility& visible, Workspace space, Emit emit) {
  const Block scores(space, kQueryBlock, kKeyBlock), sums(space, kQueryBlock, size);
  const Rows<Kind> weights(space, kQueryBlock, kKeyBlock);
  float tops[kQueryBlock], totals[kQueryBlock] = {}, decays[kQueryBlock];
  std::fill_n(tops, kQueryBlock, -3e38f);
  visible.for_key_blocks([&](Span block) {
    score(queries, keys, size, visible, block, scores);
    for (long query = 0; query < visible.queries; ++query) {
      Floats highest = splat(tops[query]), total{};
      FOR_VECTORS(at, block.size()) highest = maximum(highest, scores.get(query, at));
      const float top = max_of(highest);
      FOR_VECTORS(at, block.size()) {
        const Floats weight = exponential(scores.get(query, at) - top);
        weights.put(query, at, weight);
        total += weight;
      }
      decays[query] = exponential(splat(tops[query] - top))[0];
      tops[query] = top, totals[query] = totals[query] * decays[query] + sum_of(total);
    }
    const bool overwrite = block.begin == visible.keys().begin;
    multiply(weights, {0, visible.queries}, values, {0, size}, {0, block.size()}, block.begin,
             [=, &decays](long query, long at, Floats products) {
               sums.set(query, at, overwrite ? products : sums.get(query, at) * decays[query] + products);
             });
  });
  for (long query = 0; query < visible.queries; ++query) {
    FOR_VECTORS(at, size) sums.set(query, at, sums.get(query, at) * (1 / totals[query]));
    emit(query, row_of(sums[query], size), tops[query] + std::log(totals[query]));
  }
}

INLINE void copy(Row from, Row to) {
  FOR_VECTORS(at, to.length) to.set(at, from.get(at));
}

// [batch, tokens, heads, size]
struct Heads {
  Matrix matrix;
  long batch, length, count, size;

  Heads(const Array& array)
      : matrix(array), batch(array.dim(0)), length(array.dim(1)), count(array.dim(2)), size(array.dim(3)) {}
  INLINE Row at(long row, long token, long head) const { return matrix[(row * length + token) * count + head]; }
};

// One operand for each sequence and KV head.
template <class Kind>
struct PanelsByHead {
  uint32_t* memory;
  long depth, each;

  PanelsByHead(Workspace& space, long heads, long depth_, long columns)
      : depth(depth_), each(Panels<Kind>::size(depth_, columns)) {
    memory = space.take<uint32_t>(heads * each);
  }
  Panels<Kind> operator[](long head) const { return {memory + head * each, depth}; }
};

// Packs one panel's worth of keys or values, held in `rows`, to be summed over their size, their tokens, or both.
template <class Kind>
void pack_tokens(Block rows, Span tokens, long size, const Panels<Kind>& over_size, const Panels<Kind>& over_tokens) {
  auto token_row = [=](long token) { return row_of(rows[token - tokens.begin], token < tokens.end ? size : 0); };
  if (over_size.words) over_size.fill_transposed(tokens.begin, size, token_row);
  if (over_tokens.words)
    over_tokens.fill(tokens.begin, tokens.end, size, [=](long token, long at) { return token_row(token).get(at); });
}

struct AttentionInputs {
  Heads q, k, v;
  Rotation rotation;
  const int32_t* first_visible;

  explicit AttentionInputs(Call& call)
      : q(call.input()),
        k(call.input()),
        v(call.input()),
        rotation{call.input(), call.input()},
        first_visible(call.input().as<int32_t>()) {}

  long kv_index(long row, long head) const { return row * k.count + head / (q.count / k.count); }

  Visibility visibility(long row, long begin) const {
    Visibility visible{std::min(kQueryBlock, q.length - begin), {}, begin};
    for (long query = 0; query < visible.queries; ++query) {
      visible.first[query] = std::clamp<long>(first_visible[row * q.length + begin + query], 0, begin + query);
    }
    return visible;
  }

  // Calls action(KV index, tokens, rotated keys, values) for each panel's worth of tokens.
  template <class Action>
  void for_key_panels(Action action) const {
    const long panels = ceil_div(k.length, kPanel);
    parallel_in_order(k.batch * panels, [&](long task) {
      Workspace space = Workspace::of_task();
      const Block keys(space, kPanel, k.size), values(space, kPanel, k.size);
      const long row = task / panels, begin = task % panels * kPanel;
      const Span tokens{begin, std::min(begin + kPanel, k.length)};
      for (long head = 0; head < k.count; ++head) {
        for (long token = begin; token < tokens.end; ++token) {
          k.at(row, token, head + 1).prefetch(), v.at(row, token, head + 1).prefetch();
          rotation.apply(k.at(row, token, head), row_of(keys[token - begin], k.size), token);
          copy(v.at(row, token, head), row_of(values[token - begin], k.size));
        }
        action(row * k.count + head, tokens, keys, values);
      }
    });
  }
};

template <class Kind>
INLINE void put_row(const Rows<Kind>& rows, long index, Row from) {
  FOR_VECTORS(at, from.length) rows.put(index, at, from.get(at));
}

template <class Kind>
void attention_forward(const AttentionInputs& in, Heads out, float* log_totals) {
  const long size = in.q.size, length = in.q.length, blocks = ceil_div(length, kQueryBlock);
  Workspace shared = Workspace::of_call();
  const PanelsByHead<Kind> keys(shared, in.k.batch * in.k.count, size, length),
      values(shared, in.k.batch * in.k.count, length, size);
  in.for_key_panels([&](long kv, Span tokens, Block key_rows, Block value_rows) {
    pack_tokens<Kind>(key_rows, tokens, size, keys[kv], {});
    pack_tokens<Kind>(value_rows, tokens, size, {}, values[kv]);
  });
  parallel_in_order(in.q.batch * in.q.count * blocks, [&](long task) {
    const long row = task / blocks / in.q.count, head = task / blocks % in.q.count, begin = task % blocks * kQueryBlock;
    const Visibility visible = in.visibility(row, begin);
    Workspace space = Workspace::of_task();
    const Rows<Kind> queries(space, kQueryBlock, size);
    const Row rotated = row_of(space.take<float>(size), size);
    for (long query = 0; query < visible.queries; ++query) {
      in.q.at(row, begin + query + 8, head).prefetch(), out.at(row, begin + query, head).prefetch();
      in.rotation.apply(in.q.at(row, begin + query, head), rotated, begin + query);
      put_row(queries, query, rotated);
    }
    const long kv = in.kv_index(row, head);
    attend_block(queries, keys[kv], values[kv], size, visible, space, [&](long query, Row output, float log_total) {
      copy(output, out.at(row, begin + query, head));
      log_totals[task / blocks * length + begin + query] = log_total;
    });
  });
}

// Inputs: q, k, v, cosines, sines, first_visible [B, T]. Outputs: the heads' outputs, and log totals [B, H, T].
inline void attention(Call& call) {
  const AttentionInputs in(call);
  const Heads out = call.output();
  float* log_totals = call.output().as<float>();
  with_float_kind(in.q.matrix.first.dtype, [&](auto kind) { attention_forward<decltype(kind)>(in, out, log_totals); });
}
