// Ternary products of many tokens by table look-up, which beats an int8 dot product of 256 bits.
//
// A packed byte picks one of the 81 signed sums of four inputs. Those are worked out once for many outputs, and side by
// side for 32 tokens, so one 16-bit addition does the work of 64 multiplications.
#pragma once

#include "gemm.h"

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

constexpr long kLookupRows = 4 * kLanes;
constexpr long kFewestLookups = 256, kMostLookups = 1792;  // Outputs that share a table.
constexpr long kLookupSteps = 16;                          // Words of 16 inputs that a 16-bit sum lasts.

// One value for each of kLookupRows rows. Lane l of a half holds rows l and l + kLanes.
struct alignas(64) Column {
  Shorts halves[2];
};

// Writes a Column for each input of the rows from `first` on.
inline void to_columns(const Rows<IntegerKind<false>>& codes, long first, long inputs, Column* columns) {
  for (long word = 0; word < inputs / 4; word += kLanes) {
    Words squares[4][kLanes];
    for (long row = 0; row < kLookupRows; ++row)
      squares[row / kLanes][row % kLanes] = load<Words>(codes.at(first + row, word));
    for (auto& square : squares) transpose(square);
    for (long at = 0; at < std::min(4 * kLanes, inputs - 4 * word); ++at) {
      const auto value = [&](long square) {
        return (Words)((Ints)(squares[square][at / 4] << (24 - at % 4 * 8)) >> 24);
      };
      for (long half = 0; half < 2; ++half) {
        columns[4 * word + at].halves[half] = (Shorts)((value(2 * half) & 0xffff) | value(2 * half + 1) << 16);
      }
    }
  }
}

// Each byte's four codes as a number in base 3, or 255 if one of them is 2.
INLINE __m256i in_base_3(Words packed) {
  const auto digits = [](Words nibbles, char unit) {
    const __m128i values = _mm_setr_epi8(0, unit, 2 * unit, -1, 3 * unit, 4 * unit, 5 * unit, -1, 6 * unit, 7 * unit,
                                         8 * unit, -1, -1, -1, -1, -1);
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(values), (__m256i)(nibbles & 0x0f0f0f0f));
  };
  return _mm256_adds_epu8(digits(packed, 1), digits(packed >> 4, 9));
}

struct SignedSums {
  Column entries[4][81];  // For each byte of a word, by `in_base_3`.

  void fill(const Column* inputs) {
    for (long byte = 0; byte < 4; ++byte) {
      for (long half = 0; half < 2; ++half) {
        const auto pairs = [&](long plane, Shorts(&sums)[9]) {
          const Shorts a = inputs[4 * plane + byte].halves[half], b = inputs[4 * plane + 4 + byte].halves[half];
          sums[0] = -a - b, sums[1] = -b, sums[2] = a - b, sums[3] = -a, sums[4] = Shorts{};
          sums[5] = a, sums[6] = b - a, sums[7] = b, sums[8] = a + b;
        };
        Shorts low[9], high[9];
        pairs(0, low), pairs(2, high);
        for (long j = 0; j < 9; ++j) {
          UNROLL for (long i = 0; i < 9; ++i) entries[byte][9 * j + i].halves[half] = low[i] + high[j];
        }
      }
    }
  }

  // Adds to each sum the four entries that it picks. `even` and `odd` have their offsets, 16 bits for each byte's.
  __attribute__((noinline)) void add(const uint32_t* even, const uint32_t* odd, long count, Column* sums) const {
    _Pragma("GCC unroll 4") for (long output = 0; output < count; ++output) {
      Shorts first = sums[output].halves[0], second = sums[output].halves[1];
      const uint32_t offsets[2] = {even[output], odd[output]};
      UNROLL for (long byte = 0; byte < 4; ++byte) {
        const char* entry = reinterpret_cast<const char*>(this) + (offsets[byte % 2] >> byte / 2 * 16 & 0xffff);
        asm("" : "+r"(entry));  // Intel's CPUs take longer over an address that is a sum of two registers.
        const Column& picked = reinterpret_cast<const Column*>(entry)[81 * byte];
        first += picked.halves[0], second += picked.halves[1];
      }
      sums[output].halves[0] = first, sums[output].halves[1] = second;
    }
  }
};

// Sets totals[output][row] to the sum over the groups of scales(group, output) x the group's products. `words` are
// whole panels of `panel` outputs. Returns false, at once, on meeting a code of 2, which has no entry.
template <long Panel, class Scales>
bool look_up(const uint32_t* words, long outputs, long steps, long group_steps, const Column* inputs, Scales scales,
             Workspace space, float* totals) {
  SignedSums& table = *space.take<SignedSums>(1);
  Column* sums = space.take<Column>(outputs);
  uint32_t *even = space.take<uint32_t>(2 * outputs), *odd = even + outputs;
  std::fill_n(totals, outputs * kLookupRows, 0.f), std::fill_n(sums, outputs, Column{});
  for (long step = 0; step < steps; ++step) {
    __m256i twos{};
    for (long first = 0; first < outputs; first += Panel) {
      const uint32_t* own = words + first * steps + step * Panel;
      __builtin_prefetch(own + 2 * Panel, 0, 2), __builtin_prefetch(own + 2 * Panel + 16, 0, 2);
      UNROLL for (long at = 0; at < Panel; at += kLanes) {
        const __m256i picks = in_base_3(load<Words>(own + at));
        store(even + first + at, _mm256_maddubs_epi16(picks, _mm256_set1_epi16(sizeof(Column))));
        store(odd + first + at, _mm256_maddubs_epi16(picks, _mm256_set1_epi16(sizeof(Column) << 8)));
        twos |= picks;
      }
    }
    if (_mm256_movemask_epi8(twos)) return false;
    table.fill(inputs + 16 * step);
    table.add(even, odd, outputs, sums);
    if (const long done = (step + 1) % group_steps; done % kLookupSteps) continue;
    FOR_VECTORS(first, outputs) {
      const Floats factors = scales(step / group_steps, first);
      UNROLL for (long lane = 0; lane < kLanes; ++lane) {
        UNROLL for (long part = 0; part < 4; ++part) {
          const Words both = (Words)sums[first + lane].halves[part / 2];
          float* total = totals + (first + lane) * kLookupRows + part * kLanes;
          store(total, load<Floats>(total) + to_floats((Ints)(part % 2 ? both : both << 16) >> 16) * factors[lane]);
        }
        sums[first + lane] = Column{};
      }
    }
  }
  return true;
}
