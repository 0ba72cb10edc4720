// Matrix products, in any of the kinds of kinds.h.
//
// The right operand lies in panels of kPanel columns, [panel][word][column]. The left one lies either in rows, or in
// panels too when it is a transposed matrix.
#pragma once

#include <type_traits>

#include "kinds.h"
#include "threads.h"

constexpr long kTileVectors = kLanes == 4 ? 4 : 2;
constexpr long kPanel = kTileVectors * kLanes;

// A left operand, a row at a time.
template <class Kind>
struct Rows {
  static constexpr bool kTransposed = false;
  uint32_t* words;
  long stride;

  // The odd cache line keeps a tile's rows out of one cache set.
  Rows(Workspace& space, long rows, long depth) : stride(round_up(words_for<Kind>(depth), 32) + 16) {
    words = space.take<uint32_t>(round_up(rows, 16) * stride);
  }
  const uint32_t* at(long row, long word) const { return words + row * stride + word; }

  INLINE void put(long row, size_t column, Floats values) const {
    if constexpr (Kind::kUnsignedLeft) {
      store(words + row * stride + column / 4, to_bytes(round_to_ints(values)) ^ static_cast<int8_t>(-128));
    } else {
      Kind::put(words + row * stride, column, values);
    }
  }
};

// A right operand [depth, columns], or the transpose of a left one. It is zero past its edges.
template <class Kind>
struct Panels {
  static constexpr bool kTransposed = true;
  static constexpr long kGroup = Kind::kGroup;
  uint32_t* words = nullptr;
  long stride = 0;

  Panels() = default;
  Panels(uint32_t* memory, long depth) : words(memory), stride(stride_for(depth)) {}
  Panels(Workspace& space, long depth, long columns) : Panels(space.take<uint32_t>(size(depth, columns)), depth) {}
  static long stride_for(long depth) { return (round_up(words_for<Kind>(depth), kLanes) + 1) * kPanel; }
  static long size(long depth, long columns) { return stride_for(depth) * ceil_div(columns, kPanel); }
  uint32_t* at(size_t column, long word) const {
    return words + column / kPanel * stride + word * kPanel + column % kPanel;
  }

  // Fills the depths [begin, end) from get(depth, column), which gives a vector of columns and zero past the edges.
  template <bool AsLeft = false, class Get>
  FLATTEN void fill(long begin, long end, long columns, Get get) const {
    const Panels into = *this;  // A copy, which the stores can't be taken to change.
    for (long depth = begin; depth < end; depth += kGroup) {
      FOR_VECTORS(column, round_up(columns, kPanel)) {
        Floats group[kGroup];
        UNROLL for (long index = 0; index < kGroup; ++index) group[index] = get(depth + index, column);
        store(into.at(column, depth / kGroup), Kind::join(group) ^ (AsLeft && Kind::kUnsignedLeft ? kPlus128 : 0));
      }
    }
  }

  // Like `fill`, for int8 codes and four to a word.
  void fill_codes(long begin, long end, Matrix codes) const {
    const Panels into = *this;
    for (long depth = begin; depth < end; depth += 4) {
      const Row rows[4] = {codes[depth], codes[depth + 1], codes[depth + 2], codes[depth + 3]};
      FOR_VECTORS(column, round_up(codes.columns(), kPanel)) {
        Words word{};
        UNROLL for (long index = 0; index < 4; ++index) {
          const Bytes bytes = load<Bytes>(static_cast<int8_t*>(rows[index].data) + column, rows[index].length - column);
          word |= ((Words)widen(bytes) & 255) << 8 * index;
        }
        store(into.at(column, depth / 4), word);
      }
    }
  }

  // Fills the panel that starts at `first` from source(column), the Row of that column's depths.
  template <class Source>
  FLATTEN void fill_transposed(long first, long depth, Source source) const {
    FOR_VECTORS(offset, kPanel) {
      for (long word = 0; word < words_for<Kind>(depth); word += kLanes) {
        Words square[kLanes];
        for (long lane = 0; lane < kLanes; ++lane) {
          const Row row = source(first + offset + lane);
          uint32_t* into = reinterpret_cast<uint32_t*>(square + lane);
          if (kGroup == 4 && row.dtype == kInt8 && (word + kLanes) * 4 <= row.length) {
            std::memcpy(into, static_cast<int8_t*>(row.data) + word * 4, sizeof(Words));
          } else {
            FOR_VECTORS(at, kLanes * kGroup) Kind::put(into, at, row.get(word * kGroup + at));
          }
        }
        transpose(square);
        UNROLL for (long lane = 0; lane < kLanes; ++lane) store(at(first + offset, word + lane), square[lane]);
      }
    }
  }
};

// Six rows of this many panels fill the registers, and so take the fewest loads for each product.
constexpr long kTilePanels = kLanes == 16 ? 2 : 1;

template <class Kind>
using Tile = typename Kind::Sum[8][kTilePanels * kTileVectors];

struct TileOperands {
  const uint32_t *left, *right;
  long left_stride, right_stride, words;
  const char* upcoming;  // For each word, `upcoming_step` bytes of this are fetched, and of the panels after it.
  long upcoming_step;
};

template <class Kind, bool Transposed, long Height, long Vectors>
INLINE void add_words(const TileOperands in, long begin, long end, typename Kind::Sum (&sums)[Height][Vectors]) {
  _Pragma("GCC unroll 4") for (long word = begin; word < end; ++word) {
    Words columns[Vectors];
    UNROLL for (long v = 0; v < Vectors; ++v) {
      columns[v] =
          load<Words>(in.right + v / kTileVectors * in.right_stride + word * kPanel + v % kTileVectors * kLanes);
    }
    UNROLL for (long row = 0; row < Height; ++row) {
      const Words value = Words{} + in.left[Transposed ? word * kPanel + row : row * in.left_stride + word];
      UNROLL for (long v = 0; v < Vectors; ++v) sums[row][v] = Kind::dot(sums[row][v], value, columns[v]);
    }
  }
}

template <class Kind, bool Transposed, long Height, long Count>
__attribute__((noinline)) void multiply_tile(const TileOperands& operands, Tile<Kind>& tile) {
  constexpr long kRun = Kind::kShortRun ? Kind::kShortRun : 16, kVectors = Count * kTileVectors;
  const TileOperands in = operands;
  typename Kind::Sum sums[Height][kVectors] = {};
  long word = 0;
  do {
    const long end = std::min(word + kRun, in.words);
    for (long at = word * in.upcoming_step; at < end * in.upcoming_step; at += 64) {
      UNROLL for (long panel = 0; panel < Count; ++panel)
          __builtin_prefetch(in.upcoming + 4 * panel * in.right_stride + at, 0, 2);
    }
    if constexpr (Kind::kShortRun > 0) {
      Ints run[Height][kVectors] = {};
      add_words<Kind, Transposed>(in, word, end, run);
      UNROLL for (long row = 0; row < Height; ++row) {
        UNROLL for (long v = 0; v < kVectors; ++v) tile[row][v] =
            widen_sums(run[row][v]) + (word ? tile[row][v] : Ints{});
      }
    } else {
      add_words<Kind, Transposed>(in, word, end, sums);
    }
    word = end;
  } while (word < in.words);
  if constexpr (Kind::kShortRun == 0) {
    UNROLL for (long row = 0; row < Height; ++row) {
      UNROLL for (long v = 0; v < kVectors; ++v) tile[row][v] = sums[row][v];
    }
  }
}

template <class Kind>
void column_offsets(const uint32_t* panel, long words, Ints (&offsets)[kTileVectors]) {
  Ints sums[4][kTileVectors] = {};
  if constexpr (Kind::kUnsignedLeft) {
    for (long word = 0; word < words; word += 4) {
      UNROLL for (long lane = 0; lane < 4; ++lane) {
        if (word + lane >= words) break;
        UNROLL for (long v = 0; v < kTileVectors; ++v) {
          const Words values = load<Words>(panel + (word + lane) * kPanel + v * kLanes);
          sums[lane][v] = dot_bytes(sums[lane][v], Words{} + 0x01010101, values);
        }
      }
    }
  }
  UNROLL for (long v = 0; v < kTileVectors; ++v) offsets[v] = (sums[0][v] + sums[1][v] + sums[2][v] + sums[3][v]) * 128;
}

struct Span {
  long begin, end;
  long size() const { return end - begin; }
};

struct DoNothing {
  void operator()(Span, Span) const {}
};

#ifdef __AMX_TILE__
constexpr long kMostTileWords = 1024;

// `multiply` on AMX. `left` points at the first word of the first of `rows`.
template <class Kind, class Emit, class Before>
INLINE void multiply_on_tiles(const uint32_t* left, long stride, Span rows, const Panels<Kind>& right, Span columns,
                              long right_word, long words, Emit emit, Before before) {
  const long lines = ceil_div(32, ceil_div(rows.size(), 32));
  for (long column = columns.begin; column < columns.end; column += kPanel) {
    const uint32_t* panel = right.at(column, right_word);
    const char* upcoming = reinterpret_cast<const char*>(panel + right.stride);
    Ints offsets[kTileVectors];
    column_offsets<Kind>(panel, words, offsets);
    for (long row = rows.begin; row < rows.end; row += 32, upcoming += 4 * lines * words) {
      const Span own{row, std::min(row + 32, rows.end)};
      const auto tiles = own.size() > 16 ? multiply_tiles<Kind::kInteger, true> : multiply_tiles<Kind::kInteger, false>;
      typename Kind::Sum sums[32][kTileVectors];
      before(own, Span{column, column + kPanel});
      tiles(left + (row - rows.begin) * stride, stride, panel, words, upcoming, lines, sums);
      for (long r = 0; r < own.size(); ++r) {
        UNROLL for (long v = 0; v < kTileVectors; ++v) {
          emit(row + r, column + v * kLanes, Kind::finish(sums[r][v], offsets[v]));
        }
      }
    }
  }
}

// Up to 32 rows of a transposed left operand, laid out as rows.
template <class Kind>
__attribute__((noinline)) const uint32_t* as_rows(const Panels<Kind>& left, Span rows, long first_word, long words) {
  static thread_local Scratch scratch;
  uint32_t* into = scratch.get<uint32_t>(32 * (kMostTileWords + 16));
  FOR_VECTORS(row, rows.size()) {
    FOR_VECTORS(word, words) {
      Words square[kLanes];
      UNROLL for (long at = 0; at < kLanes; ++at) {
        square[at] = load<Words>(left.at(rows.begin + row, first_word + word + at));
      }
      transpose(square);
      UNROLL for (long at = 0; at < kLanes; ++at) store(into + (row + at) * (words + 16) + word, square[at]);
    }
  }
  return into;
}
#endif

// Calls emit(row, column, products) for each vector of a block of the product, summed over `depth`, which starts at
// `right_depth` in the right operand. Spans start on 16 rows, a panel and a word. Vectors may pass the last column.
// before(rows, columns) precedes each tile: memory that it asks for arrives while the tile is multiplied.
template <class Kind, class Left, class Emit, class Before = DoNothing>
FLATTEN void multiply(const Left& left, Span rows, const Panels<Kind>& right, Span columns, Span depth,
                      long right_depth, Emit emit, Before before = {}) {
  const long words = words_for<Kind>(depth.size());
#ifdef __AMX_TILE__
  if constexpr (Kind::kGroup > 1) {
    if (words % 16 == 0 && (!Left::kTransposed || words <= kMostTileWords)) {
      const long first = depth.begin / Kind::kGroup, right_word = right_depth / Kind::kGroup;
      if constexpr (Left::kTransposed) {
        for (long row = rows.begin; row < rows.end; row += 32) {
          const Span own{row, std::min(row + 32, rows.end)};
          const uint32_t* laid_out = as_rows(left, own, first, words);
          multiply_on_tiles(laid_out, words + 16, own, right, columns, right_word, words, emit, before);
        }
      } else {
        const uint32_t* start = left.at(rows.begin, first);
        multiply_on_tiles(start, left.stride, rows, right, columns, right_word, words, emit, before);
      }
      return;
    }
  }
#endif
  for (long column = columns.begin, count; column < columns.end; column += count * kPanel) {
    count = columns.end - column > kPanel ? kTilePanels : 1;
    const uint32_t* panel = right.at(column, right_depth / Kind::kGroup);
    // While these panels are in use, each tile fetches its share of the next.
    const long share = ceil_div(4 * kPanel, ceil_div(rows.size(), count < kTilePanels ? 8 : 6));
    const char* upcoming = reinterpret_cast<const char*>(panel + count * right.stride);
    Ints offsets[kTilePanels][kTileVectors];
    for (long index = 0; index < count; ++index)
      column_offsets<Kind>(panel + index * right.stride, words, offsets[index]);
    for (long row = rows.begin, height; row < rows.end; row += height, upcoming += share * words) {
      // 6 + 6 + 4, so that no tile spans two panels of a transposed left operand.
      height = count < kTilePanels ? 8 : row % 16 == 12 || rows.end - row <= 4 ? 4 : 6;
      const Span own{row, std::min(row + height, rows.end)};
      const TileOperands in{
          left.at(row, depth.begin / Kind::kGroup), panel, left.stride, right.stride, words, upcoming, share};
      Tile<Kind> tile;
      before(own, Span{column, column + count * kPanel});
      if (count < kTilePanels) {
        if constexpr (kTilePanels > 1) multiply_tile<Kind, Left::kTransposed, 8, 1>(in, tile);
      } else if (height == 6) {
        multiply_tile<Kind, Left::kTransposed, 6, kTilePanels>(in, tile);
      } else {
        multiply_tile<Kind, Left::kTransposed, 4, kTilePanels>(in, tile);
      }
      for (long r = 0; r < own.size(); ++r) {
        for (long index = 0; index < count; ++index) {
          UNROLL for (long v = 0; v < kTileVectors; ++v) {
            emit(row + r, column + index * kPanel + v * kLanes,
                 Kind::finish(tile[r][index * kTileVectors + v], offsets[index][v]));
          }
        }
      }
    }
  }
}

// A float32 block in scratch memory, with room for whole panels.
struct Block {
  float* data;
  long stride;

  Block(Workspace& space, long rows, long columns) : stride(round_up(columns, 32) + 16) {
    data = space.take<float>(rows * stride);
  }
  INLINE float* operator[](long row) const { return data + row * stride; }
  INLINE Floats get(long row, long column) const { return load<Floats>(data + row * stride + column); }
  INLINE void set(long row, long column, Floats values) const { store(data + row * stride + column, values); }
  INLINE void add(long row, long column, Floats values, bool overwrite = false) const {
    set(row, column, overwrite ? values : get(row, column) + values);
  }
};

// Like `multiply` from row, column and depth 0, where each group of depths has a row of `scales` for the columns.
// `sums` is scratch for one panel.
template <class Kind, class Emit>
INLINE void multiply_groups(const Rows<Kind>& left, long rows, const Panels<Kind>& right, long depth, Matrix scales,
                            Block sums, Emit emit) {
  const long size = depth / scales.rows;
  for (long first = 0; first < scales.columns(); first += kPanel) {
    for (long group = 0; group < scales.rows; ++group) {
      Floats scale[kTileVectors];
      UNROLL for (long v = 0; v < kTileVectors; ++v) scale[v] = scales[group].get(first + v * kLanes);
      multiply(left, {0, rows}, right, {first, first + kPanel}, {group * size, (group + 1) * size}, group * size,
               [=, &scale](long row, long at, Floats products) {
                 sums.add(row, at - first, products * scale[(at - first) / kLanes], group == 0);
               });
    }
    for (long row = 0; row < rows; ++row) {
      FOR_VECTORS(at, kPanel) emit(row, first + at, sums.get(row, at));
    }
  }
}

// Calls action(run) for pieces of a long sum.
template <class Kind, class Action>
INLINE void for_runs(long depth, Action action) {
  const long length = Kind::kLongestRun * Kind::kGroup;
  for (long begin = 0; begin < depth; begin += length) action(Span{begin, std::min(begin + length, depth)});
}

// Calls action(Bfloat16{}) or action(Float32{}), by the type in which activations are stored.
template <class Action>
void with_float_kind(int dtype, Action action) {
  dtype == kBfloat16 ? action(Bfloat16{}) : action(Float32{});
}

constexpr long kPackDepth = 64;

template <class Kind>
void pack(const Panels<Kind>& panels, Matrix source) {
  parallel_ranges(source.rows, kPackDepth, [=](long begin, long end) {
    if (Kind::kGroup == 4 && source.first.dtype == kInt8) return panels.fill_codes(begin, end, source);
    panels.fill(begin, end, source.columns(), [=](long row, long column) { return source[row].get(column); });
  });
}

template <class Kind>
void pack_transposed(const Panels<Kind>& panels, Matrix source) {
  parallel_ranges(source.rows, kPanel, [=](long first, long) {
    panels.fill_transposed(first, source.columns(), [=](long row) { return source[row]; });
  });
}
