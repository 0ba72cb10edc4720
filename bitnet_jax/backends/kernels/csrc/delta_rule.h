// The gated delta rule, a token at a time, for prefill and decoding. Each value head has a state [key size, value size].
#pragma once

#include "attention.h"

// Inputs: the states [rows, heads, key size, value size] (updated in place), q and k [B, T, key heads, key size],
// v [B, T, heads, value size], the decays and betas [B, T, heads], and each sequence's real tokens and its row.
// Outputs: the result like v, and the states. All floats are float32.
inline void delta_rule(Call& call) {
  constexpr long kVectors = 4, kColumns = kVectors * kLanes;  // So that a task's part of a state stays in cache.
  call.input();
  const Heads q = call.input(), k = call.input(), v = call.input();
  const float *decays = call.input().as<float>(), *betas = call.input().as<float>();
  const int32_t *counts = call.input().as<int32_t>(), *rows = call.input().as<int32_t>();
  const Heads out = call.output();
  float* const states = call.output().as<float>();
  std::memset(out.matrix.first.data, 0, out.matrix.rows * v.size * sizeof(float));
  const long strips = ceil_div(v.size, kColumns);
  parallel_in_order(v.batch * v.count * strips, [&](long task) {
    const long first = task % strips * kColumns, head = task / strips % v.count, sequence = task / strips / v.count;
    const long key_head = head / (v.count / k.count), size = k.size, stride = v.size, left = v.size - first;
    float* const state = states + (rows[sequence] * v.count + head) * size * stride + first;
    for (long token = 0; token < counts[sequence]; ++token) {
      const float* key = static_cast<float*>(k.at(sequence, token, key_head).data);
      const float* query = static_cast<float*>(q.at(sequence, token, key_head).data);
      const long place = (sequence * v.length + token) * v.count + head;
      const float decay = decays[place];
      Floats deltas[kVectors] = {}, results[kVectors] = {};
      for (long at = 0; at < size; ++at) {
        UNROLL for (long n = 0; n < kVectors; ++n) {
          deltas[n] += key[at] * load<Floats>(state + at * stride + n * kLanes, left - n * kLanes);
        }
      }
      UNROLL for (long n = 0; n < kVectors; ++n) {
        deltas[n] = betas[place] * (v.matrix[place].get(first + n * kLanes) - decay * deltas[n]);
      }
      for (long at = 0; at < size; ++at) {
        UNROLL for (long n = 0; n < kVectors; ++n) {
          float* const own = state + at * stride + n * kLanes;
          const Floats updated = decay * load<Floats>(own, left - n * kLanes) + key[at] * deltas[n];
          store(own, updated, left - n * kLanes);
          results[n] += query[at] * updated;
        }
      }
      UNROLL for (long n = 0; n < kVectors; ++n) out.matrix[place].set(first + n * kLanes, results[n]);
    }
  });
}
