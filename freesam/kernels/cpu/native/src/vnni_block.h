// A block of the matmul's rows, with VNNI or AMX.
//
// The instructions want one side unsigned, so a's bytes get 128 added. An accumulator then has an excess that
// depends on its column alone, and starts from minus that.
#pragma once

#include "amx.h"
#include "panels.h"

namespace freesam {

struct Block {
  // A tile of accumulators and its operands fill the registers: 16 of them, or 32 with AVX-512.
  static constexpr int ROWS = HAS_AMX ? AMX_SIDE : 6, VECTORS = HAS_AMX ? 2 : LANES / 4;
  static constexpr int ROW_STEP = ROWS, MOST_ROWS = HAS_AMX ? 64 : 48;  // of a block
  static constexpr int RUN = LANES == 8 ? 384 : 192;  // words at a time: a panel's then stay in or near L1
  static constexpr int PITCH = RUN + 16;  // between packed rows; not a power of two, for the cache's sets

  Panels<VECTORS * LANES, HAS_AMX ? AMX_WORDS : 1> b;
  int32_t *starts, *packed;

  Block(Arena& shared, Arena& own, int64_t n, int64_t k)
      : b(shared, n, k),
        starts(shared.take<int32_t>(round_up(n, b.WIDTH))),
        packed(own.take<int32_t>(MOST_ROWS * PITCH)) {}

  // All threads must call this together.
  void set_columns(const int8_t* from) {
#pragma omp for schedule(static)
    for (int64_t first = 0; first < b.n; first += b.WIDTH) {
      b.pack(from, first, Words{});
      for (int column = 0; column < b.WIDTH; column += LANES) {
        Words excess = {};
        for (int64_t word = 0; word < b.words; word++)
          excess = dot_int8(excess, UNSIGNED, load<Words>(b.at(first, word) + column));
        store(starts + first + column, -Bits(excess));
      }
    }
  }

  // `rows` rows of a times all columns, into rows of `acc` that are `pitch` apart.
  void multiply(const int8_t* a, int64_t rows, int32_t* acc, int64_t pitch) {
    const int64_t whole = round_up(rows, ROWS);
    for (int64_t first = 0; first < b.words; first += RUN) {
      const int64_t words = smaller<int64_t>(RUN, b.words - first);
      for (int64_t row = 0; row < whole; row++)
        for (int64_t word = 0; word < words; word += LANES)
          store(packed + row * PITCH + word, words_of(a, rows, b.k, row, first + word) ^ UNSIGNED);
      for (int64_t column = 0; column < b.n; column += b.WIDTH)
        for (int64_t row = 0; row < whole; row += ROWS) {
          int32_t* out = acc + row * pitch + column;
          multiply_tile(packed + row * PITCH, b.at(column, first), words, first ? out : starts + column,
                        first ? pitch : 0, out, pitch);
        }
    }
  }

 private:
  __attribute__((noinline)) static void multiply_tile(const int32_t* a, const int32_t* panel, int64_t words,
                                                      const int32_t* start, int64_t start_pitch, int32_t* out,
                                                      int64_t pitch) {
#ifdef FREESAM_AMX
    amx_block(a, PITCH, panel, words, start, start_pitch, out, pitch);
#else
    Words acc[ROWS][VECTORS], right[VECTORS];
    FREESAM_UNROLL for (int i = 0; i < ROWS; i++) FREESAM_UNROLL for (int j = 0; j < VECTORS; j++) acc[i][j] =
        load<Words>(start + i * start_pitch + j * LANES);
#pragma GCC unroll 4
    for (int64_t word = 0; word < words; word++) {
      FREESAM_UNROLL for (int j = 0; j < VECTORS; j++) right[j] =
          load<Words>(panel + (word * VECTORS + j) * LANES);
      FREESAM_UNROLL for (int i = 0; i < ROWS; i++) FREESAM_UNROLL for (int j = 0; j < VECTORS; j++)
          acc[i][j] = dot_int8(acc[i][j], all<Words>(a[i * PITCH + word]), right[j]);
    }
    FREESAM_UNROLL for (int i = 0; i < ROWS; i++) FREESAM_UNROLL for (int j = 0; j < VECTORS; j++)
        store(out + i * pitch + j * LANES, acc[i][j]);
#endif
  }
};

}  // namespace freesam
