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

constexpr long kStretch = 128;

struct Softmax {
  float top, total;
};

// Some positions of one KV head. For each query it gives their own softmax, and their values' sum under its weights.
struct Stretch {
  CachedVectors keys, values;
  long kv;
  Span positions;
  Block queries, weights, sums;
  Softmax* softmaxes;

  // Takes the queries `Count` at a time, and leaves the rest to smaller tiles.
  template <int Type, long Count = 4>
  void attend(Span members) const {
    for (; members.size() >= Count; members.begin += Count) {
      score<Type, Count>(members.begin);
      for (long member = members.begin; member < members.begin + Count; ++member) exponentiate(member);
      add_values<Type, Count>(members.begin);
    }
    if constexpr (Count > 1) attend<Type, Count / 2>(members);
  }

 private:
  template <int Type, class Action>
  INLINE void for_slots(const CachedVectors& cached, Action action) const {
    const Matrix vectors({cached.vectors.first.data, Type, cached.vectors.columns()}, cached.vectors.rows);
    const long base = kv * cached.slots, slots = cached.slots, count = positions.size();
    for (long index = 0, slot = positions.begin % slots; index < count; ++index, slot = slot + 1 < slots ? slot + 1 : 0)
      action(index, vectors[base + slot], cached.scales[base + slot]);
  }

  template <int Type, long Count>
  INLINE void score(long first) const {
    const long size = keys.vectors.columns();
    const float scale = 1 / std::sqrt(static_cast<float>(size));
    const Block from = queries, into = weights;
    const long to_value = static_cast<char*>(values.vectors.first.data) - static_cast<char*>(keys.vectors.first.data);
    for_slots<Type>(keys, [=](long index, Row key, float key_scale) {
      key.part(8 * size, size).prefetch();
      Row{static_cast<char*>(key.data) + to_value, Type, size}.prefetch();
      Floats products[Count] = {};
      FOR_VECTORS(at, size) {
        const Floats part = key.get(at);
        UNROLL for (long q = 0; q < Count; ++q) products[q] += part * from.get(first + q, at);
      }
      UNROLL for (long q = 0; q < Count; ++q) into[first + q][index] = sum_of(products[q]) * key_scale * scale;
    });
  }

  void exponentiate(long member) const {
    const long count = positions.size();
    std::fill(weights[member] + count, weights[member] + round_up(count, kLanes), -INFINITY);
    Floats highest = splat(-INFINITY), totals{};
    FOR_VECTORS(at, count) highest = maximum(highest, weights.get(member, at));
    const float top = max_of(highest);
    FOR_VECTORS(at, count) {
      weights.set(member, at, exponential(weights.get(member, at) - top));
      totals += weights.get(member, at);
    }
    softmaxes[member] = {top, sum_of(totals)};
  }

  template <int Type, long Count>
  INLINE void add_values(long first) const {
    const Block from = weights;
    for (long at = 0; at < values.vectors.columns(); at += 2 * kLanes) {
      Floats totals[Count][2] = {};
      for_slots<Type>(values, [=, &totals](long index, Row value, float value_scale) {
        const Floats low = value.get(at) * value_scale, high = value.get(at + kLanes) * value_scale;
        UNROLL for (long q = 0; q < Count; ++q) totals[q][0] += low * from[first + q][index],
            totals[q][1] += high * from[first + q][index];
      });
      UNROLL for (long q = 0; q < Count; ++q) sums.set(first + q, at, totals[q][0]),
          sums.set(first + q, at + kLanes, totals[q][1]);
    }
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
    q_.length >= 8 ? attend_in_blocks() : attend_in_stretches();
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

  // A task takes a stretch of one KV head's slots, so that they are read once for all the query heads that share them.
  void attend_in_stretches() const {
    const long tokens = q_.batch * q_.length, group = q_.count / k_.count;
    const auto visible = [this](long index) {
      const long row = index / q_.length, token = index % q_.length;
      return token < counts_[row] ? Span{first_visible(row, token), starts_[row] + token + 1} : Span{0, 0};
    };
    long stretches = 0;
    for (long index = 0; index < tokens; ++index)
      stretches = std::max(stretches, ceil_div(visible(index).size(), kStretch));
    Workspace shared = Workspace::of_call();
    const Block sums(shared, tokens * stretches * q_.count, size_);
    Softmax* softmaxes = shared.take<Softmax>(tokens * stretches * q_.count);
    parallel_for(tokens * k_.count * stretches, [&](long task) {
      const long index = task / stretches / k_.count, kv = task / stretches % k_.count, stretch = task % stretches;
      const long begin = visible(index).begin + stretch * kStretch, row = index / q_.length;
      const Span positions{begin, std::min(begin + kStretch, visible(index).end)};
      if (positions.size() <= 0) return;
      Workspace space = Workspace::of_task();
      const Block queries(space, group, size_), weights(space, group, kStretch);
      std::fill(queries[0], queries[group], 0.f);
      for (long member = 0; member < group; ++member) {
        rotation_.apply(q_.at(row, index % q_.length, kv * group + member), row_of(queries[member], size_), index);
      }
      const long first = (index * stretches + stretch) * q_.count + kv * group;
      Block own = sums;
      own.data = sums[first];
      const Stretch work{keys_, values_, kv_index(row, kv), positions, queries, weights, own, softmaxes + first};
      const int type = keys_.vectors.first.dtype;
      type == kInt8       ? work.attend<kInt8>({0, group})
      : type == kBfloat16 ? work.attend<kBfloat16>({0, group})
                          : work.attend<kFloat32>({0, group});
    });
    parallel_ranges(tokens * q_.count, 32, [&](long begin, long end) {
      for (long task = begin; task < end; ++task) {
        const long index = task / q_.count, first = index * stretches * q_.count + task % q_.count;
        const long last = first + ceil_div(visible(index).size(), kStretch) * q_.count;
        float top = -INFINITY, total = 0;
        for (long part = first; part < last; part += q_.count) top = std::max(top, softmaxes[part].top);
        for (long part = first; part < last; part += q_.count) {
          const float decay = std::exp(softmaxes[part].top - top);
          total += softmaxes[part].total * decay;
          FOR_VECTORS(at, size_) sums.add(first, at, sums.get(part, at) * decay, part == first);
        }
        FOR_VECTORS(at, first < last ? size_ : 0) out_.matrix[task].set(at, sums.get(first, at) / total);
      }
    });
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
