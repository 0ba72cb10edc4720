// The gradients of flash attention. Scores are computed again, a block at a time, from the saved log totals.
#pragma once

#include <climits>

#include "attention.h"

template <class Kind>
class AttentionBackward {
 public:
  AttentionBackward(const AttentionInputs& in, Call& call)
      : in_(in),
        size_(in.q.size),
        length_(in.q.length),
        out_(call.input()),
        log_totals_(call.input().as<float>()),
        d_out_(call.input()),
        d_q_(call.output()),
        d_k_(call.output()),
        d_v_(call.output()),
        shared_(Workspace::of_call()),
        keys_over_size_(shared_, in.k.batch * in.k.count, size_, length_),
        keys_over_tokens_(shared_, in.k.batch * in.k.count, length_, size_),
        values_over_size_(shared_, in.k.batch * in.k.count, size_, length_),
        d_keys_(shared_, in.q.batch * in.q.count * length_, size_),
        d_values_(shared_, in.q.batch * in.q.count * length_, size_) {}

  void run() const {
    in_.for_key_panels([this](long kv, Span tokens, Block keys, Block values) {
      pack_tokens<Kind>(keys, tokens, size_, keys_over_size_[kv], keys_over_tokens_[kv]);
      pack_tokens<Kind>(values, tokens, size_, values_over_size_[kv], {});
    });
    const bool grouped = in_.q.count > in_.k.count;
    const long heads = in_.q.batch * in_.q.count, blocks = ceil_div(length_, kQueryBlock);
    // With few heads, each block of queries is a task. Tasks start in order, so the one that it waits for is running.
    const long each = heads < 4 * Pool::instance().threads ? 1 : std::max(blocks, 1L);
    std::vector<Progress> progress(heads * (blocks + 1));
    parallel_for(heads * blocks / each, [&](long task) {
      const long head = task % heads, first = task / heads;
      if (first == 0) {
        for (const Block& sums : {d_keys_, d_values_}) std::fill(sums[head * length_], sums[(head + 1) * length_], 0.f);
        progress[head * (blocks + 1)].keys = LONG_MAX;
      }
      for (long block = first; block < first + each; ++block) {
        Turn turn{progress[head * (blocks + 1) + block], progress[head * (blocks + 1) + block + 1]};
        query_block(head / in_.q.count, head % in_.q.count, block * kQueryBlock, turn);
      }
      if (!grouped && first + each == blocks) finish_keys(head);
    });
    if (grouped) parallel_for(in_.k.batch * in_.k.count, [this](long kv) { finish_keys(kv); });
  }

 private:
  // How many keys have a block's share of their gradients.
  struct alignas(64) Progress {
    std::atomic<long> keys{0};
  };
  // A head's blocks add to each key's gradients in order, so the sums are the same on any number of threads.
  struct Turn {
    Progress &earlier, &own;
    void wait_for(long keys) const {
      while (earlier.keys < keys) std::this_thread::yield();
    }
    ~Turn() { own.keys = LONG_MAX; }
  };

  void query_block(long row, long head, long begin, const Turn& turn) const {
    const Visibility visible = in_.visibility(row, begin);
    const long count = visible.queries, size = size_, kv = in_.kv_index(row, head),
               base = (row * in_.q.count + head) * length_;
    Workspace space = Workspace::of_task();
    const Block staged(space, kQueryBlock, size), shares(space, kQueryBlock, kKeyBlock),
        d_scores(space, kQueryBlock, kKeyBlock);
    const Rows<Kind> queries(space, kQueryBlock, size), d_outs(space, kQueryBlock, size),
        d_score_rows(space, kQueryBlock, kKeyBlock);
    const Panels<Kind> query_panels(space, kQueryBlock, size), d_out_panels(space, kQueryBlock, size),
        by_key(space, kQueryBlock, kKeyBlock);

    float baselines[kQueryBlock];
    for (long query = 0; query < count; ++query) {
      in_.q.at(row, begin + query + 8, head).prefetch();
      d_out_.at(row, begin + query, head).prefetch(), out_.at(row, begin + query, head).prefetch();
      in_.rotation.apply(in_.q.at(row, begin + query, head), row_of(staged[query], size), begin + query);
      put_row(queries, query, row_of(staged[query], size));
    }
    pack_tokens<Kind>(staged, {0, count}, size, {}, query_panels);
    for (long query = 0; query < count; ++query) {
      const Row d_out = d_out_.at(row, begin + query, head), out = out_.at(row, begin + query, head);
      Floats products{};
      FOR_VECTORS(at, size) {
        const Floats gradient = d_out.get(at);
        products += gradient * out.get(at);
        staged.set(query, at, gradient), d_outs.put(query, at, gradient);
      }
      baselines[query] = sum_of(products);
      d_q_.at(row, begin + query, head).prefetch();
    }
    pack_tokens<Kind>(staged, {0, count}, size, {}, d_out_panels);

    const Block& d_queries = staged;
    const float scale = 1 / std::sqrt(static_cast<float>(size));
    const float* log_totals = log_totals_ + base + begin;
    visible.for_key_blocks([&](Span block) {
      score(queries, keys_over_size_[kv], size, visible, block, shares);
      multiply(d_outs, {0, count}, values_over_size_[kv], block, {0, size}, 0,
               [=, &baselines](long query, long key, Floats products) {
                 const long at = key - block.begin;
                 const Floats share = exponential(shares.get(query, at) - log_totals[query]);
                 const Floats d_score = share * (products - baselines[query]) * scale;
                 shares.set(query, at, share), d_scores.set(query, at, d_score), d_score_rows.put(query, at, d_score);
               });
      const bool overwrite = block.begin == visible.keys().begin;
      multiply(d_score_rows, {0, count}, keys_over_tokens_[kv], {0, size}, {0, block.size()}, block.begin,
               [=](long query, long at, Floats products) { d_queries.add(query, at, products, overwrite); });
      auto add_by_key = [&](Block weights, const Panels<Kind>& right, Block sums) {
        by_key.fill(0, count, block.size(),
                    [=](long query, long at) { return query < count ? weights.get(query, at) : Floats{}; });
        multiply(by_key, {0, block.size()}, right, {0, size}, {0, count}, 0,
                 [=](long key, long at, Floats products) { sums.add(base + block.begin + key, at, products); });
      };
      turn.wait_for(block.end);
      add_by_key(d_scores, query_panels, d_keys_);
      add_by_key(shares, d_out_panels, d_values_);
      turn.own.keys = block.end;
    });
    for (long query = 0; query < count; ++query) {
      in_.rotation.apply(row_of(d_queries[query], size), d_q_.at(row, begin + query, head), begin + query, -1);
    }
  }

  // Each query head summed its own part of a KV head's gradients.
  void finish_keys(long kv) const {
    const long group = in_.q.count / in_.k.count, row = kv / in_.k.count, head = kv % in_.k.count;
    for (long token = 0; token < length_; ++token) {
      const long first = kv * group * length_ + token;
      d_k_.at(row, token + 8, head).prefetch(), d_v_.at(row, token + 8, head).prefetch();
      for (const Block& sums : {d_keys_, d_values_}) {
        for (long member = 1; member < group; ++member) {
          FOR_VECTORS(at, size_) sums.add(first, at, sums.get(first + member * length_, at));
        }
      }
      in_.rotation.apply(row_of(d_keys_[first], size_), d_k_.at(row, token, head), token, -1);
      copy(row_of(d_values_[first], size_), d_v_.at(row, token, head));
    }
  }

  const AttentionInputs& in_;
  const long size_, length_;
  const Heads out_;
  const float* const log_totals_;
  const Heads d_out_, d_q_, d_k_, d_v_;
  Workspace shared_;
  const PanelsByHead<Kind> keys_over_size_, keys_over_tokens_, values_over_size_;
  const Block d_keys_, d_values_;
};

// Inputs: those of `attention`, its two outputs, and the first one's gradient. Outputs: the gradients of q, k and v.
inline void attention_backward(Call& call) {
  const AttentionInputs in(call);
  with_float_kind(in.q.matrix.first.dtype, [&](auto kind) { AttentionBackward<decltype(kind)>(in, call).run(); });
}
