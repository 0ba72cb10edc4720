// The kinds of arithmetic that a matrix product can use, and what each instruction set makes of them.
//
// A kind holds its operands as 32-bit words, each with `kGroup` consecutive values along the summed axis: what one lane
// of a dot-product instruction takes.
#pragma once

#include "simd.h"
#include "threads.h"

// The same dot products come with AVX-512 and, in another encoding, without it. They are written as assembly because
// GCC copies the sums around the intrinsics.
#if defined(__AVX512VNNI__)
#define VNNI(name, sum, left, right) asm(name " %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right))
#elif defined(__AVXVNNI__)
#define VNNI(name, sum, left, right) asm("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right))
#endif

#if defined(VNNI) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasInt8Dot = true;
#else
constexpr bool kHasInt8Dot = false;
#endif

struct FloatKind {
  using Sum = Floats;
  static constexpr bool kInteger = false, kUnsignedLeft = false;
  static constexpr long kLongestRun = 512;  // Words summed at a time, so that the operands stay in cache.
  static constexpr long kShortRun = 0;      // Words that 16-bit sums last, in a kind that has such.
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

// Adds, in each lane, four products of an unsigned byte and a signed one. Without VNNI, `small` is below 128.
INLINE Ints dot_bytes(Ints sum, Words small, Words signed_bytes) {
#if defined(VNNI)
  VNNI("vpdpbusd", sum, small, signed_bytes);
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
  static constexpr long kGroup = 4, kLongestRun = 1024, kShortRun = 0;
  static INLINE Sum dot(Sum sum, Words left, Words right) { return dot_bytes(sum, left, right); }
  static INLINE Floats finish(Sum sum, Ints offset) { return to_floats(sum - offset); }
  static INLINE Words join(const Floats* values) {
#if defined(__AVX512F__)
    const auto pair = [&](int first) {
      return _mm512_packs_epi32((__m512i)round_to_ints(values[first]), (__m512i)round_to_ints(values[first + 1]));
    };
    const Ints transposing = 0x0c080400 + kLaneNumbers % 4 * 0x01010101;
    return (Words)_mm512_shuffle_epi8(_mm512_packs_epi16(pair(0), pair(2)), (__m512i)transposing);
#else
    Words word{};
    UNROLL for (int index = 0; index < 4; ++index) word |= ((Words)round_to_ints(values[index]) & 255) << 8 * index;
    return word;
#endif
  }
  static INLINE void put(uint32_t* row, size_t at, Floats values) {
    store(row + at / 4, to_bytes(round_to_ints(values)));
  }
};

#if defined(__AVX2__) && !defined(__AVX512BF16__)
#define HAS_INT16_KIND
// Twice as fast as float32. The caller must keep the sums within 32 bits.
struct Int16 : IntegerKind<false> {
  static constexpr long kGroup = 2, kLongestRun = 512;
  static INLINE Sum dot(Sum sum, Words left, Words right) {
#if defined(VNNI)
    VNNI("vpdpwssd", sum, left, right);
#else
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)left, (__m256i)right)));
#endif
    return sum;
  }
#if defined(__AVX512F__)
  static INLINE Words join(const Floats* values) {
    return ((Words)round_to_ints(values[0]) & 0xffff) | (Words)round_to_ints(values[1]) << 16;
  }
  static INLINE void put(uint32_t* row, size_t at, Floats values) {
    store(row + at / 2, _mm512_cvtsepi32_epi16((__m512i)round_to_ints(values)));
  }
#else
  static INLINE Words join(const Floats* values) {
    return (Words)_mm256_blend_epi16((__m256i)round_to_ints(values[0]), (__m256i)(round_to_ints(values[1]) << 16),
                                     0xaa);
  }
  static INLINE void put(uint32_t* row, size_t at, Floats values) {
    const __m256i ints = (__m256i)round_to_ints(values);
    store(row + at / 2, _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1)));
  }
#endif
};
#endif

#if defined(__AVX2__) && !defined(VNNI)
// AVX2 multiplies bytes into 16-bit sums. Products of two-bit codes are so small that widening those can wait.
INLINE Ints add_small_products(Ints sums, Words unsigned_bytes, Words signed_bytes) {
  // Written out because GCC would reorder the additions, and run out of registers.
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes)));
  return sums;
}
INLINE Ints widen_sums(Ints sums) {
  // The intrinsic takes another type, for which GCC would keep a second copy of each sum.
  asm("vpmaddwd %1, %0, %0" : "+x"(sums) : "xm"(Ints{} + 0x10001));
  return sums;
}

// For a right operand in [-2, 1].
struct Ternary : IntegerKind<true> {
  static constexpr long kShortRun = 32;
  static INLINE Sum dot(Sum sum, Words left, Words right) { return add_small_products(sum, left, right); }
};

// For a right operand that is scaled to fit 16-bit sums. Each of those takes two of a word's four products, from eight
// words. The positive codes among those sixteen may add up to 128, and so may the negative ones.
struct SmallCodes : Ternary {
  static constexpr long kShortRun = 8;
};

// Two signed bytes would take more instructions.
using Int8 = Int16;
#else
INLINE Ints add_small_products(Ints sums, Words small, Words signed_bytes) {
  return dot_bytes(sums, small, signed_bytes);
}
INLINE Ints widen_sums(Ints sums) { return sums; }
using Int8 = IntegerKind<kIsX86>;
using Ternary = Int8;
using SmallCodes = Int8;
#endif

constexpr uint32_t kPlus128 = 0x80808080;

template <class Kind>
long words_for(long depth) {
  return ceil_div(depth, Kind::kGroup);
}
