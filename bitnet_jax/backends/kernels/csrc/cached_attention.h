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

  template <int Type>
  void attend(long members) {
    const long count = positions.size(), base = kv * keys.slots;
    const float scale = 1 / std::sqrt(static_cast<float>(keys.vectors.columns()));
    for (long index = 0, slot = positions.begin % keys.slots; index < round_up(count, kLanes); ++index) {
      rows[index] = base + slot;
      key_scales[index] = keys.scales[base + slot] * scale, value_scales[index] = values.scales[base + slot];
      if (index + 1 < count) slot = slot + 1 < keys.slots ? slot + 1 : 0;
    }
    attend_tiles<Type>({0, members});
  }

  // By the position's index. The last position is repeated to fill a vector.
  long rows[kStretch];
  float key_scales[kStretch], value_scales[kStretch];

 private:
  // Takes the queries `Count` at a time, and leaves the rest to smaller tiles.
  template <int Type, long Count = 4>
  void attend_tiles(Span members) const {
    const long size = values.vectors.columns();
    constexpr long kVectors = kLanes == 8 && Count > 2 ? 2 : 4, kColumns = kVectors * kLanes;
    for (; members.size() >= Count; members.begin += Count) {
      score<Type, Count>(members.begin);
      for (long member = members.begin; member < members.begin + Count; ++member) exponentiate(member);
      long at = 0;
      for (; at + kColumns <= size; at += kColumns) add_values<Type, Count, kVectors>(members.begin, at, kColumns);
      for (; at < size; at += kLanes) add_values<Type, Count, 1>(members.begin, at, size - at);
    }
    if constexpr (Count > 1) attend_tiles<Type, Count / 2>(members);
  }

  template <int Type>
  INLINE Row part(const CachedVectors& cached, long index, long at, long count) const {
    return Row{cached.vectors.first.data, Type, 0}.part(rows[index] * cached.vectors.columns() + at, count);
  }

  // As many products at a time as a vector has lanes, so that one pass of shuffles adds them all up.
  template <int Type, long Count>
  INLINE void score(long first) const {
    constexpr long kKeys = kLanes / Count;
    const long size = keys.vectors.columns();
    for (long index = 0; index < positions.size(); index += kKeys) {
      Floats products[kLanes] = {};
      const auto add = [&](long at, long count) __attribute__((always_inline)) {
        UNROLL for (long key = 0; key < kKeys; ++key) {
          if (at * element_bytes(Type) % 64 == 0) {
            __builtin_prefetch(part<Type>(keys, index + key, at + 16 * size, 0).data);
            __builtin_prefetch(part<Type>(values, index + key, at, 0).data, 0, 2);
          }
          const Floats own = part<Type>(keys, index + key, at, count).get(0);
          UNROLL for (long q = 0; q < Count; ++q) products[q * kKeys + key] += own * queries.get(first + q, at);
        }
      };
      long at = 0;
      for (; at + kLanes <= size; at += kLanes) add(at, kLanes);
      if (at < size) add(at, size - at);
      float scores[kLanes];
      store(scores, sums_of(products));
      UNROLL for (long q = 0; q < Count; ++q) std::memcpy(weights[first + q] + index, scores + q * kKeys, 4 * kKeys);
    }
  }

  void exponentiate(long member) const {
    const int count = positions.size();
    Floats highest = splat(-INFINITY), totals{};
    FOR_VECTORS(at, count) {
      const Floats scores = weights.get(member, at) * load<Floats>(key_scales + at);
      weights.set(member, at, kLaneNumbers + static_cast<int>(at) < count ? scores : splat(-INFINITY));
      highest = maximum(highest, weights.get(member, at));
    }
    const float top = max_of(highest);
    FOR_VECTORS(at, count) {
      const Floats odds = exponential(weights.get(member, at) - top);
      weights.set(member, at, odds * load<Floats>(value_scales + at));
      totals += odds;
    }
    softmaxes[member] = {top, sum_of(totals)};
  }

  template <int Type, long Count, long Vectors>
  INLINE void add_values(long first, long at, long columns) const {
    Floats totals[Count][Vectors] = {};
    for (long index = 0; index < positions.size(); ++index) {
      UNROLL for (long v = 0; v < Vectors; ++v) {
        const Floats own = part<Type>(values, index, at, columns).get(v * kLanes);
        UNROLL for (long q = 0; q < Count; ++q) totals[q][v] += own * weights[first + q][index];
      }
    }
    UNROLL for (long q = 0; q < Count; ++q) {
      UNROLL for (long v = 0; v < Vectors; ++v) sums.set(first + q, at + v * kLanes, totals[q][v]);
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
    parallel_in_order(tokens * k_.count * stretches, [&](long task) {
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
      Stretch work{keys_, values_, kv_index(row, kv), positions, queries, weights, own, softmaxes + first};
      const int type = keys_.vectors.first.dtype;
      type == kInt8       ? work.attend<kInt8>(group)
      : type == kBfloat16 ? work.attend<kBfloat16>(group)
                          : work.attend<kFloat32>(group);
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
