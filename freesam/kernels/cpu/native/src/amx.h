// Intel's matrix unit, which multiplies tiles of 16 x 16 words. Without its instructions it is emulated.
#pragma once

#include <type_traits>

#include "simd.h"

namespace freesam {

#ifdef FREESAM_AMX
constexpr bool HAS_AMX = true;
#else
constexpr bool HAS_AMX = false;
#endif
constexpr int AMX_WORDS = 16, AMX_SIDE = 32;  // of depth at a time; of a block of four tiles

// A thread may use the tiles while it holds one of these. It hands them back, since torch uses them too.
struct AmxScope {
#ifdef __AMX_TILE__
  AmxScope() {
    alignas(64) uint8_t config[64] = {1};
    for (int tile = 0; tile < 8; tile++) config[16 + 2 * tile] = 64, config[48 + tile] = 16;
    asm volatile("ldtilecfg %0" ::"m"(config));  // GCC's intrinsic declares only 8 of the bytes as read
  }
  ~AmxScope() { _tile_release(); }
#else
  ~AmxScope() {}
#endif
};

// out [32][32] = start + a [32][words] times b [words][32]. For float, words are pairs of bf16. For int32_t
// they are four uint8 in a and four int8 in b. A null start is zeros, and a start_pitch of 0 repeats one row.
template <class T>
FREESAM_INLINE void amx_block(const int32_t* a, int64_t a_pitch, const int32_t* b, int64_t words,
                              const T* start, int64_t start_pitch, T* out, int64_t pitch) {
#ifdef __AMX_TILE__
  asm volatile("" ::: "memory");  // GCC's tile loads do not declare that they read memory
  if (start) {
    _tile_loadd(0, start, 4 * start_pitch);
    _tile_loadd(1, start + 16, 4 * start_pitch);
    _tile_loadd(2, start + 16 * start_pitch, 4 * start_pitch);
    _tile_loadd(3, start + 16 * start_pitch + 16, 4 * start_pitch);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
#define FREESAM_DOT(to, left, right)        \
  if constexpr (std::is_same_v<T, float>) { \
    _tile_dpbf16ps(to, left, right);        \
  } else {                                  \
    _tile_dpbusd(to, left, right);          \
  }
  for (const int32_t* end = a + words; a < end; a += AMX_WORDS, b += AMX_WORDS * AMX_SIDE) {
    _tile_loadd(4, a, 4 * a_pitch);
    _tile_loadd(6, b, 4 * AMX_SIDE);
    FREESAM_DOT(0, 4, 6)
    _tile_loadd(7, b + 16, 4 * AMX_SIDE);
    FREESAM_DOT(1, 4, 7)
    _tile_loadd(5, a + 16 * a_pitch, 4 * a_pitch);
    FREESAM_DOT(2, 5, 6)
    FREESAM_DOT(3, 5, 7)
  }
#undef FREESAM_DOT
  _tile_stored(0, out, 4 * pitch);
  _tile_stored(1, out + 16, 4 * pitch);
  _tile_stored(2, out + 16 * pitch, 4 * pitch);
  _tile_stored(3, out + 16 * pitch + 16, 4 * pitch);
  asm volatile("" ::: "memory");
#else
  using Acc = std::conditional_t<std::is_same_v<T, float>, Floats, Words>;
  for (int row = 0; row < AMX_SIDE; row++)
    for (int column = 0; column < AMX_SIDE; column += LANES) {
      Acc acc = start ? load<Acc>(start + row * start_pitch + column) : Acc{};
      for (int64_t word = 0; word < words; word++) {
        const Words left = all<Words>(a[row * a_pitch + word]),
                    right = load<Words>(b + word * AMX_SIDE + column);
        if constexpr (std::is_same_v<T, float>) {
          acc = dot_bf16(acc, left, right);
        } else {
          acc = dot_int8(acc, left, right);
        }
      }
      store(out + row * pitch + column, acc);
    }
#endif
}

}  // namespace freesam
