// Vectors of 32-bit lanes, as wide as the instruction set that this build targets.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#include "ffi.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define FLATTEN inline __attribute__((flatten))  // Or a large lambda would be called for each vector.
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr long kLanes = 16;
#elif defined(__AVX2__)
constexpr long kLanes = 8;
#else
constexpr long kLanes = 4;
#endif

constexpr bool kIsX86 = kLanes > 4;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

template <class Vector>
INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}
template <class Vector>
INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// On x86 a row's tail takes no call: that could overwrite every vector register, so a loop's sums would stay in memory.
#if defined(__AVX512F__)
template <class Vector>
INLINE __mmask64 tail_mask(long count) {
  return (uint64_t{1} << std::max(count, 0L) * (sizeof(Vector) / kLanes)) - 1;
}
template <class Vector>
INLINE Vector load_tail(const void* from, long count) {
  if constexpr (sizeof(Vector) == 64) return (Vector)_mm512_maskz_loadu_epi8(tail_mask<Vector>(count), from);
  if constexpr (sizeof(Vector) == 32) return (Vector)_mm256_maskz_loadu_epi8(tail_mask<Vector>(count), from);
  if constexpr (sizeof(Vector) == 16) return (Vector)_mm_maskz_loadu_epi8(tail_mask<Vector>(count), from);
}
template <class Vector>
INLINE void store_tail(void* to, Vector vector, long count) {
  if constexpr (sizeof(Vector) == 64) _mm512_mask_storeu_epi8(to, tail_mask<Vector>(count), (__m512i)vector);
  if constexpr (sizeof(Vector) == 32) _mm256_mask_storeu_epi8(to, tail_mask<Vector>(count), (__m256i)vector);
  if constexpr (sizeof(Vector) == 16) _mm_mask_storeu_epi8(to, tail_mask<Vector>(count), (__m128i)vector);
}
#else
INLINE void copy_bytes(void* to, const void* from, long count) {
#if defined(__AVX2__)
  asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
#else
  std::memcpy(to, from, count);
#endif
}
template <class Vector>
INLINE Vector load_tail(const void* from, long count) {
  Vector vector{};
  if (count > 0) copy_bytes(&vector, from, count * sizeof vector / kLanes);
  return vector;
}
template <class Vector>
INLINE void store_tail(void* to, Vector vector, long count) {
  if (count > 0) copy_bytes(to, &vector, count * sizeof vector / kLanes);
}
#endif

// `count` is how many elements the row has left. Lanes past it load as zero, and are not stored.
template <class Vector>
INLINE Vector load(const void* from, long count) {
  return __builtin_expect(count >= kLanes, 1) ? load<Vector>(from) : load_tail<Vector>(from, count);
}
template <class Vector>
INLINE void store(void* to, Vector vector, long count) {
  __builtin_expect(count >= kLanes, 1) ? store(to, vector) : store_tail(to, vector, count);
}

// GCC's generic conversions between widths are slow, so x86 gets its own. Rounding sends halves to even.
#if defined(__AVX512F__)
INLINE Ints round_to_ints(Floats values) { return (Ints)_mm512_cvtps_epi32(values); }
INLINE Ints widen(Bytes bytes) { return (Ints)_mm512_cvtepi8_epi32((__m128i)bytes); }
INLINE Words widen(Halves halves) { return (Words)_mm512_cvtepu16_epi32((__m256i)halves); }
INLINE Bytes to_bytes(Ints values) { return (Bytes)_mm512_cvtepi32_epi8((__m512i)values); }
#elif defined(__AVX2__)
INLINE Ints round_to_ints(Floats values) { return (Ints)_mm256_cvtps_epi32(values); }
INLINE Ints widen(Bytes bytes) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)bytes)); }
INLINE Words widen(Halves halves) { return (Words)_mm256_cvtepu16_epi32((__m128i)halves); }
INLINE Bytes to_bytes(Ints values) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
  return (Bytes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
}
#else
INLINE Ints round_to_ints(Floats values) {
  Ints rounded;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) rounded[lane] = std::lrintf(values[lane]);
  return rounded;
}
INLINE Ints widen(Bytes bytes) { return __builtin_convertvector(bytes, Ints); }
INLINE Words widen(Halves halves) { return __builtin_convertvector(halves, Words); }
INLINE Bytes to_bytes(Ints values) { return __builtin_convertvector(values, Bytes); }
#endif

INLINE Halves to_bfloat16(Floats values) {
#if defined(__AVX512BF16__)
  return (Halves)_mm512_cvtneps_pbh(values);
#else
  const Words bits = (Words)values, rounded = bits + 0x7fff + (bits >> 16 & 1);
  const Words upper = (values == values ? rounded : bits | 0x400000) >> 16;
#if defined(__AVX512F__)
  return (Halves)_mm512_cvtepi32_epi16((__m512i)upper);
#elif defined(__AVX2__)
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)upper), _mm256_extracti128_si256((__m256i)upper, 1));
#else
  return __builtin_convertvector(upper, Halves);
#endif
#endif
}

template <class Vector>
INLINE Vector maximum(Vector a, Vector b) {
  return a > b ? a : b;
}

// Bit patterns order magnitudes as the floats do, and put NaN above all, so a maximum over them never loses one.
INLINE Ints magnitude_bits(Floats values) { return (Ints)values & 0x7fffffff; }

template <long... Lane>
constexpr Ints lane_numbers(std::integer_sequence<long, Lane...>) {
  return Ints{Lane...};
}
constexpr auto kEachLane = std::make_integer_sequence<long, kLanes>{};
constexpr Ints kLaneNumbers = lane_numbers(kEachLane);

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

template <long Distance, class Vector, long... Lane>
INLINE Vector swapped(Vector v, std::integer_sequence<long, Lane...>) {
  return SHUFFLE(v, v, (Lane ^ Distance)...);
}
template <long Distance = kLanes / 2, class Vector, class Combine>
INLINE auto reduce(Vector v, Combine combine) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return reduce<Distance / 2>(combine(v, swapped<Distance>(v, kEachLane)), combine);
  }
}
template <class Vector>
INLINE auto sum_of(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return a + b; });
}
template <class Vector>
INLINE auto max_of(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return maximum(a, b); });
}
INLINE bool any_of(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  return sum_of(mask);
#endif
}
INLINE float peak_of(Ints magnitudes) { return ((Floats)(max_of(magnitudes) + Ints{}))[0]; }

template <long First, long... Lane>
INLINE Words zipped(Words a, Words b, std::integer_sequence<long, Lane...>) {
  return SHUFFLE(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
}
INLINE void transpose(Words (&rows)[kLanes]) {
  UNROLL for (long round = 1; round < kLanes; round *= 2) {
    Words next[kLanes];
    UNROLL for (long row = 0; row < kLanes / 2; ++row) {
      next[2 * row] = zipped<0>(rows[row], rows[row + kLanes / 2], kEachLane);
      next[2 * row + 1] = zipped<kLanes / 2>(rows[row], rows[row + kLanes / 2], kEachLane);
    }
    UNROLL for (long row = 0; row < kLanes; ++row) rows[row] = next[row];
  }
}

// Lane l of the result is the sum of vectors[l]. It overwrites them.
template <class Vector>
INLINE Vector sums_of(Vector (&vectors)[kLanes]) {
  UNROLL for (long count = kLanes / 2; count > 0; count /= 2) {
    UNROLL for (long index = 0; index < count; ++index) {
      const Words a = (Words)vectors[index], b = (Words)vectors[index + count];
      vectors[index] = (Vector)zipped<0>(a, b, kEachLane) + (Vector)zipped<kLanes / 2>(a, b, kEachLane);
    }
  }
  return vectors[0];
}

// e^x as 2^n e^r, with a Taylor series for r within ln(2) / 2: relative error about 2e-7. Zero below -87.
INLINE Floats exponential(Floats x) {
  const Floats low = splat(-87), high = splat(88), bounded = x < low ? low : x > high ? high : x;
  const Floats shifted = bounded * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
  const Floats r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  const Floats series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return x < low ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  UNROLL for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
#endif
}

// One row of a float32, bfloat16 or int8 array, read and written as floats.
struct Row {
  void* data;
  int dtype;
  long length;

  INLINE Floats get(long at) const {
    if (dtype == kBfloat16) return (Floats)(widen(load<Halves>(static_cast<uint16_t*>(data) + at, length - at)) << 16);
    if (dtype == kFloat32) return load<Floats>(static_cast<float*>(data) + at, length - at);
    return to_floats(widen(load<Bytes>(static_cast<int8_t*>(data) + at, length - at)));
  }
  INLINE void set(long at, Floats values) const {
    if (dtype == kBfloat16) return store(static_cast<uint16_t*>(data) + at, to_bfloat16(values), length - at);
    if (dtype == kFloat32) return store(static_cast<float*>(data) + at, values, length - at);
    store(static_cast<int8_t*>(data) + at, to_bytes(round_to_ints(values)), length - at);
  }
  INLINE void prefetch() const {
    for (long at = 0; at < length * element_bytes(dtype); at += 64)
      __builtin_prefetch(static_cast<char*>(data) + at, 0, 2);
  }
  // Hardware prefetching stops at each page, and a row is about one.
  INLINE void prefetch_ahead(long at) const { __builtin_prefetch(static_cast<char*>(part(at, 0).data) + 4096, 0, 2); }
  // The elements from `begin` on, `count` of them.
  INLINE Row part(long begin, long count) const {
    return {static_cast<char*>(data) + begin * element_bytes(dtype), dtype, count};
  }
};

INLINE Row row_of(float* data, long length) { return {data, kFloat32, length}; }

// An array seen as rows along its last axis.
struct Matrix {
  Row first;
  long rows;

  Matrix(Row first_row = {}, long count = 0) : first(first_row), rows(count) {}
  Matrix(const Array& array)
      : first{array.data, array.dtype, array.dim(-1)}, rows(array.size() / std::max(1L, array.dim(-1))) {}
  long columns() const { return first.length; }
  // Rows past the end read as zeros.
  INLINE Row operator[](long row) const { return first.part(row * first.length, row < rows ? first.length : 0); }
};

#define FOR_VECTORS(at, length) for (long at = 0; at < (length); at += kLanes)
