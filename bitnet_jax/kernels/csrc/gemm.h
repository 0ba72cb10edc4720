// Matrix products, in any of four kinds of arithmetic.
//
// Operands are held as 32-bit words, each with `kGroup` consecutive values along the summed axis: what one lane of a
// dot-product instruction takes. The right operand lies in panels of kPanel columns, [panel][word][column]. The left
// one lies either in rows, or in panels too when it is a transposed matrix.
#pragma once

#include <type_traits>

#include "simd.h"
#include "threads.h"

constexpr long kTileRows = kLanes == 16 ? 8 : 4;
constexpr long kTileVectors = kLanes == 4 ? 4 : 2;
constexpr long kPanel = kTileVectors * kLanes;

struct FloatKind {
  using Sum = Floats;
  static constexpr bool kInteger = false, kUnsignedLeft = false;
  static constexpr long kLongestRun = 512;  // Words summed at a time, so that the operands stay in cache.
  static INLINE Floats finish(Sum sum, Ints) { return sum; }
};

struct Float32 : FloatKind {
  static constexpr long kGroup = 1;
  static INLINE Sum dot(Sum sum, Words left, Words right) { return sum + (Floats)left * (Floats)right; }
  static INLINE Words join(const Floats* values) { return (Words)values[0]; }
  static INLINE void put(uint32_t* row, size_t at, Floats values) { store(row + at, values); }
};

#if defined(__AVX512BF16__)
struct Bfloat16 : FloatKind {
  static constexpr long kGroup = 2;
  static INLINE Sum dot(Sum sum, Words left, Words right) {
    return _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right);
  }
  static INLINE Words join(const Floats* values) {
    const Words low = (Words)kLaneNumbers, interleave = low | (low + kLanes) << 16;
    return (Words)_mm512_permutexvar_epi16((__m512i)interleave, (__m512i)_mm512_cvtne2ps_pbh(values[1], values[0]));
  }
  static INLINE void put(uint32_t* row, size_t at, Floats values) { store(row + at / 2, to_bfloat16(values)); }
};
#else
using Bfloat16 = Float32;
#endif

// Adds, in each lane, four products of an unsigned byte and a signed one. `small` is below 128.
INLINE Ints dot_bytes(Ints sum, Words small, Words signed_bytes) {
#if defined(__AVX512VNNI__)
  // Written out because GCC copies the sums around the intrinsic.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(small), "v"(signed_bytes));
  return sum;
#elif defined(__AVX2__)
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)small, (__m256i)signed_bytes);
  return sum + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)small, (int8x16_t)signed_bytes);
#else
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sum += ((Ints)(small << shift) >> 24) * ((Ints)(signed_bytes << shift) >> 24);
  }
  return sum;
#endif
}

// x86 multiplies unsigned bytes by signed ones, so there the left operand is stored plus 128, and 128 times each
// column's sum is taken off afterwards.
template <bool UnsignedLeft>
struct IntegerKind {
  using Sum = Ints;
  static constexpr bool kInteger = true, kUnsignedLeft = UnsignedLeft;
  static constexpr long kGroup = 4, kLongestRun = 1024;
  static INLINE Sum dot(Sum sum, Words left, Words right) { return dot_bytes(sum, left, right); }
  static INLINE Floats finish(Sum sum, Ints offset) { return to_floats(sum - offset); }
  static INLINE Words join(const Floats* values) {
    Words word{};
    UNROLL for (int index = 0; index < 4; ++index) word |= ((Words)round_to_ints(values[index]) & 255) << 8 * index;
    return word;
  }
  static INLINE void put(uint32_t* row, size_t at, Floats values) {
    store(row + at / 4, to_bytes(round_to_ints(values)));
  }
};

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
// AVX2 adds pairs of products in 16 bits. They don't saturate if the right operand lies in [-64, 63].
using Ternary = IntegerKind<true>;
// For any right operand, and a left one above -128.
struct Int8 : IntegerKind<false> {
  static INLINE Sum dot(Sum sum, Words left, Words right) {
    return dot_bytes(sum, (Words)_mm256_abs_epi8((__m256i)right),
                     (Words)_mm256_sign_epi8((__m256i)left, (__m256i)right));
  }
};
#else
using Int8 = IntegerKind<kLanes == 16>;
using Ternary = Int8;
#endif

constexpr uint32_t kPlus128 = 0x80808080;

template <class Kind>
long words_for(long depth) {
  return ceil_div(depth, Kind::kGroup);
}

// A left operand, a row at a time.
template <class Kind>
struct Rows {
  static constexpr bool kTransposed = false;
  uint32_t* words;
  long stride;

  // The odd cache line keeps a tile's rows out of one cache set.
  Rows(Workspace& space, long rows, long depth) : stride(round_up(words_for<Kind>(depth), 32) + 16) {
    words = space.take<uint32_t>(round_up(rows, kTileRows) * stride);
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
  INLINE void fill(long begin, long end, long columns, Get get) const {
    const Panels into = *this;  // A copy, which the stores can't be taken to change.
    for (long depth = begin; depth < end; depth += kGroup) {
      FOR_VECTORS(column, round_up(columns, kPanel)) {
        Floats group[kGroup];
        UNROLL for (long index = 0; index < kGroup; ++index) group[index] = get(depth + index, column);
        store(into.at(column, depth / kGroup), Kind::join(group) ^ (AsLeft && Kind::kUnsignedLeft ? kPlus128 : 0));
      }
    }
  }

  // Fills the panel that starts at `first` from source(column), the Row of that column's depths.
  template <class Source>
  INLINE void fill_transposed(long first, long depth, Source source) const {
    FOR_VECTORS(offset, kPanel) {
      for (long word = 0; word < words_for<Kind>(depth); word += kLanes) {
        Words square[kLanes];
        for (long lane = 0; lane < kLanes; ++lane) {
          const Row row = source(first + offset + lane);
          uint32_t* into = reinterpret_cast<uint32_t*>(square + lane);
          if (Kind::kInteger && row.dtype == kInt8 && (word + kLanes) * 4 <= row.length) {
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

template <class Kind>
using Tile = typename Kind::Sum[kTileRows][kTileVectors];

template <class Kind, bool Transposed>
__attribute__((noinline)) void multiply_tile(const uint32_t* left, long stride, const uint32_t* right, long words,
                                             const char* upcoming, long upcoming_step, Tile<Kind>& tile) {
  Tile<Kind> sums = {};
  _Pragma("GCC unroll 2") for (long word = 0; word < words; ++word) {
    Words columns[kTileVectors];
    UNROLL for (long v = 0; v < kTileVectors; ++v) columns[v] = load<Words>(right + word * kPanel + v * kLanes);
    __builtin_prefetch(upcoming + word * upcoming_step, 0, 2);
    UNROLL for (long row = 0; row < kTileRows; ++row) {
      const Words value = Words{} + left[Transposed ? word * kPanel + row : row * stride + word];
      UNROLL for (long v = 0; v < kTileVectors; ++v) sums[row][v] = Kind::dot(sums[row][v], value, columns[v]);
    }
  }
  UNROLL for (long row = 0; row < kTileRows; ++row) {
    UNROLL for (long v = 0; v < kTileVectors; ++v) tile[row][v] = sums[row][v];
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

// Calls emit(row, column, products) for each vector of a block of the product, summed over `depth`, which starts at
// `right_depth` in the right operand. Spans start on a tile, a panel and a word. Vectors may pass the last column.
template <class Kind, class Left, class Emit>
INLINE void multiply(const Left& left, Span rows, const Panels<Kind>& right, Span columns, Span depth, long right_depth,
                     Emit emit) {
  const long words = words_for<Kind>(depth.size());
  // While one panel is in use, each tile fetches its share of the next.
  const long share = ceil_div(4 * kPanel, ceil_div(rows.size(), kTileRows));
  for (long column = columns.begin; column < columns.end; column += kPanel) {
    const uint32_t* panel = right.at(column, right_depth / Kind::kGroup);
    const char* upcoming = reinterpret_cast<const char*>(panel + right.stride);
    Ints offsets[kTileVectors];
    column_offsets<Kind>(panel, words, offsets);
    for (long row = rows.begin; row < rows.end; row += kTileRows, upcoming += share * words) {
      Tile<Kind> tile;
      multiply_tile<Kind, Left::kTransposed>(left.at(row, depth.begin / Kind::kGroup), left.stride, panel, words,
                                             upcoming, share, tile);
      for (long r = 0; r < std::min(kTileRows, rows.end - row); ++r) {
        UNROLL for (long v = 0; v < kTileVectors; ++v)
            emit(row + r, column + v * kLanes, Kind::finish(tile[r][v], offsets[v]));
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
    panels.fill(begin, end, source.columns(), [=](long row, long column) { return source[row].get(column); });
  });
}

template <class Kind>
void pack_transposed(const Panels<Kind>& panels, Matrix source) {
  parallel_ranges(source.rows, kPanel, [=](long first, long) {
    panels.fill_transposed(first, source.columns(), [=](long row) { return source[row]; });
  });
}
