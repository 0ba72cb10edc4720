// A stack of experts' matrices, whose input rows are sorted by expert. A plain matrix is one expert with all the rows.
#pragma once

#include <vector>

#include "gemm.h"

struct Expert {
  long index, count;
  Span rows;

  Matrix rows_of(Matrix all) const { return {all[rows.begin], std::min(rows.size(), all.rows)}; }
  Matrix share_of(Matrix stack) const { return {stack[stack.rows / count * index], stack.rows / count}; }
};

// With the attribute "experts", a kernel's first input is how many rows each expert has.
class Experts {
 public:
  explicit Experts(Call& call) : sizes_(call.attribute("experts") ? call.input() : Array{}) {}

  std::vector<Expert> all(long rows) const {
    if (!sizes_.data) return {{0, 1, {0, rows}}};
    std::vector<Expert> found;
    for (long index = 0, begin = 0; index < sizes_.size(); begin = found[index++].rows.end) {
      found.push_back({index, sizes_.size(), {begin, std::min(begin + sizes_.as<int32_t>()[index], rows)}});
    }
    return found;
  }

  // For each expert that has rows. Where they have only a few, each is one thread's task.
  template <class Action>
  void each(long rows, Action action) const {
    constexpr long kFewRows = 64;
    std::vector<Expert> busy;
    for (const Expert& expert : all(rows)) {
      if (expert.rows.size()) busy.push_back(expert);
    }
    const long count = busy.size();
    if (count >= 2 * Pool::instance().threads && rows <= kFewRows * count) {
      return parallel_for(count, [&](long index) { action(busy[index]); });
    }
    for (const Expert& expert : busy) action(expert);
  }

 private:
  const Array sizes_;
};
