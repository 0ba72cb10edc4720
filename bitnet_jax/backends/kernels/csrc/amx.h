// Intel's AMX: products of tiles of 16 rows of 16 words. A panel already has the layout of its right operand.
#pragma once

#ifdef __AMX_TILE__
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

// Linux kills a process that uses the tiles without asking.
inline bool request_tiles() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// Gives the thread eight whole tiles, and then back the shapes that it had, as XLA may use AMX too.
class TileShapes {
 public:
  TileShapes() {
    Config own{1};
    for (int tile = 0; tile < 8; ++tile) own.row_bytes[tile] = 64, own.rows[tile] = 16;
    asm volatile("sttilecfg %0; ldtilecfg %1" : "=m"(before_) : "m"(own));
  }
  ~TileShapes() { asm volatile("ldtilecfg %0" ::"m"(before_)); }

 private:
  struct alignas(64) Config {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } before_;
};

// 16 or 32 rows of `left` times a panel of 32 columns, summed over whole tiles. Bytes are unsigned on the left.
template <bool Integer, bool TwoTiles>
inline void multiply_tiles(const uint32_t* left, long stride, const uint32_t* panel, long words, const char* upcoming,
                           long upcoming_lines, void* sums) {
#define ADD_PRODUCT(sum, a, b)  \
  if constexpr (Integer) {      \
    _tile_dpbusd(sum, a, b);    \
  } else {                      \
    _tile_dpbf16ps(sum, a, b);  \
  }
  asm volatile("" ::: "memory");  // GCC doesn't know that a tile's load reads memory.
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (long word = 0; word < words; word += 16) {
    _tile_loadd(4, left + word, 4 * stride);
    _tile_loadd(6, panel + 32 * word, 128);
    ADD_PRODUCT(0, 4, 6)
    _tile_loadd(7, panel + 32 * word + 16, 128);
    ADD_PRODUCT(1, 4, 7)
    for (long line = 0; line < upcoming_lines; ++line, upcoming += 64) __builtin_prefetch(upcoming, 0, 2);
    if constexpr (TwoTiles) {
      _tile_loadd(5, left + 16 * stride + word, 4 * stride);
      ADD_PRODUCT(2, 5, 6)
      ADD_PRODUCT(3, 5, 7)
    }
  }
#undef ADD_PRODUCT
  uint32_t* into = static_cast<uint32_t*>(sums);
  _tile_stored(0, into, 128);
  _tile_stored(1, into + 16, 128);
  if constexpr (TwoTiles) {
    _tile_stored(2, into + 512, 128);
    _tile_stored(3, into + 528, 128);
  }
  asm volatile("" ::: "memory");
}
#else
struct TileShapes {
  TileShapes() {}
};
#endif
