// Attention for decoding: RoPE, a write to the KV cache, and attention over it, in float32 arithmetic.
#pragma once

#include "attention.h"
#include "prologue.h"

// Keys or values [batch, KV heads, slots, size], with a scale for each vector. Position p lies in slot p % slots.
struct CachedVectors {
  Matrix vectors;
  long slots;
  float* scales;

  explicit CachedVectors(Call& call) {
    const Array array = call.input();
    vectors = array, slots = array.dim(2), scales = call.input().as<float>();
  }
  INLINE long index(long kv, long position) const { return kv * slots + position % slots; }

  void write(long kv, long position, Row from) const {
    const Row to = vectors[index(kv, position)];
    Ints peaks = (Ints)splat(kMinScale);
    FOR_VECTORS(at, from.length) peaks = maximum(peaks, magnitude_bits(from.get(at)));
    const float peak = to.dtype == kInt8 ? peak_of(peaks) : 127;
    FOR_VECTORS(at, from.length) to.set(at, from.get(at) * (127 / peak));
    scales[index(kv, position)] = peak / 127;
  }
  INLINE void read(long kv, long position, float* to) const {
    const long at_index = index(kv, position);
    const Row from = vectors[at_index];
    FOR_VECTORS(at, from.length) store(to + at, from.get(at) * scales[at_index]);
  }
};

class CachedAttention {
 public:
  explicit CachedAttention(Call& call)
      : keys_(call),
        values_(call),
        q_(call.input()),
        k_(call.input()),
        v_(call.input()),
        rotation_{call.input(), call.input()},
        first_visible_(call.input().as<int32_t>()),
        starts_(call.input().as<int32_t>()),
        counts_(call.input().as<int32_t>()),
        cache_rows_(call.input().as<int32_t>()),
        out_(call.output()),
        size_(q_.size) {}

  void run() const {
    std::memset(out_.matrix.first.data, 0, out_.matrix.rows * size_ * sizeof(float));
    parallel_ranges(k_.batch * k_.length, 16, [this](long begin, long end) { append({begin, end}); });
    if (q_.length >= 8) return attend_in_blocks();
    parallel_for(q_.batch * q_.length * q_.count, [this](long task) {
      const long row = task / q_.count / q_.length, token = task / q_.count % q_.length;
      if (token < counts_[row]) attend_alone(row, token, task % q_.count);
    });
  }

 private:
  long first_visible(long row, long token) const {
    const long position = starts_[row] + token;
    return std::clamp<long>(first_visible_[row * q_.length + token], position + 1 - keys_.slots, position);
  }
  long kv_head(long head) const { return head / (q_.count / k_.count); }
  long kv_index(long row, long kv_head) const { return cache_rows_[row] * k_.count + kv_head; }

  void append(Span tokens) const {
    const Row rotated = row_of(Workspace::of_task().take<float>(size_), size_);
    for (long index = tokens.begin; index < tokens.end; ++index) {
      const long row = index / k_.length, token = index % k_.length;
      if (token >= counts_[row]) continue;
      for (long head = 0; head < k_.count; ++head) {
        rotation_.apply(k_.at(row, token, head), rotated, index);
        keys_.write(kv_index(row, head), starts_[row] + token, rotated);
        values_.write(kv_index(row, head), starts_[row] + token, v_.at(row, token, head));
      }
    }
  }

  void attend_alone(long row, long token, long head) const {
    const long position = starts_[row] + token, first = first_visible(row, token), count = position + 1 - first;
    const long size = size_, base = kv_index(row, kv_head(head)) * keys_.slots, slots = keys_.slots;
    Workspace space = Workspace::of_task();
    float *query = space.take<float>(size), *sums = space.take<float>(size), *weights = space.take<float>(slots);
    std::fill_n(query, round_up(size, kLanes), 0.f), std::fill_n(sums, round_up(size, kLanes), 0.f);
    rotation_.apply(q_.at(row, token, head), row_of(query, size), row * q_.length + token);
    auto for_visible = [=](auto action) {
      for (long index = 0, slot = first % slots; index < count; ++index, slot = slot + 1 < slots ? slot + 1 : 0)
        action(index, base + slot);
    };

    const float scale = 1 / std::sqrt(static_cast<float>(size));
    const CachedVectors keys = keys_, values = values_;
    float top = -INFINITY;
    for_visible([&](long index, long slot) {
      const Row key = keys.vectors[slot];
      Floats products{};
      FOR_VECTORS(at, size) products += key.get(at) * load<Floats>(query + at);
      top = std::max(top, weights[index] = sum_of(products) * keys.scales[slot] * scale);
    });
    std::fill(weights + count, weights + round_up(count, kLanes), -INFINITY);
    Floats totals{};
    FOR_VECTORS(at, count) {
      const Floats weight = exponential(load<Floats>(weights + at) - top);
      store(weights + at, weight);
      totals += weight;
    }
    const float share = 1 / sum_of(totals);
    for_visible([&](long index, long slot) {
      const Row value = values.vectors[slot];
      const float weight = weights[index] * values.scales[slot] * share;
      FOR_VECTORS(at, size) store(sums + at, load<Floats>(sums + at) + value.get(at) * weight);
    });
    copy(row_of(sums, size), out_.at(row, token, head));
  }

  void attend_in_blocks() const {
    for (long row = 0; row < q_.batch; ++row) {
      const long start = starts_[row], count = counts_[row], origin = first_visible(row, 0),
                 seen = start + count - origin;
      if (count <= 0) continue;
      Workspace shared = Workspace::of_call();
      const PanelsByHead<Float32> keys(shared, k_.count, size_, seen), values(shared, k_.count, seen, size_);
      const long panels = ceil_div(seen, kPanel), blocks = ceil_div(count, kQueryBlock);
      parallel_for(k_.count * panels, [&](long task) {
        const long head = task / panels, begin = task % panels * kPanel;
        const Span tokens{begin, std::min(begin + kPanel, seen)};
        Workspace space = Workspace::of_task();
        const Block rows(space, kPanel, size_);
        for (long token = begin; token < tokens.end; ++token)
          keys_.read(kv_index(row, head), origin + token, rows[token - begin]);
        pack_tokens<Float32>(rows, tokens, size_, keys[head], {});
        for (long token = begin; token < tokens.end; ++token)
          values_.read(kv_index(row, head), origin + token, rows[token - begin]);
        pack_tokens<Float32>(rows, tokens, size_, {}, values[head]);
      });
      parallel_for(q_.count * blocks, [&](long task) {
        const long head = task / blocks, begin = task % blocks * kQueryBlock, kv = kv_head(head);
        Visibility visible{std::min(kQueryBlock, count - begin), {}, start + begin - origin};
        Workspace space = Workspace::of_task();
        const Rows<Float32> queries(space, kQueryBlock, size_);
        const Row rotated = row_of(space.take<float>(size_), size_);
        for (long query = 0; query < visible.queries; ++query) {
          visible.first[query] = first_visible(row, begin + query) - origin;
          rotation_.apply(q_.at(row, begin + query, head), rotated, row * q_.length + begin + query);
          put_row(queries, query, rotated);
        }
        attend_block(queries, keys[kv], values[kv], size_, visible, space,
                     [&](long query, Row output, float) { copy(output, out_.at(row, begin + query, head)); });
      });
    }
  }

  const CachedVectors keys_, values_;
  const Heads q_, k_, v_;
  const Rotation rotation_;
  const int32_t *const first_visible_, *const starts_, *const counts_, *const cache_rows_;
  const Heads out_;
  const long size_;
};

// Inputs: keys, their scales, values, their scales (all updated in place), q, k, v, cosines and sines [B, T, size / 2],
// first_visible [B, T], and each row's first position, number of real tokens and row in the cache.
// Output: the heads' float32 outputs.
inline void cached_attention(Call& call) { CachedAttention(call).run(); }
