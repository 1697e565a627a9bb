// Exact int8 matmul: a [M, K] times the transpose of b [N, K], in int32.
//
// With VNNI a word holds four channels, and a's get 128 added to make them unsigned. Without it a word holds
// two, widened to int16, because AVX2's own 8-bit multiply saturates. Either way an accumulator has an
// excess (see `winograd_step`) that depends on its row or its column alone, and starts from minus that.
//
// b is packed once in each call and not kept. For an image that is under 1% of the time, and it halves a
// model's memory.
#pragma once

#include <omp.h>

#include "amx.h"

namespace freesam {

// A tile of accumulators and its operands fill the registers: 16 of them, or 32 with AVX-512.
#ifdef FREESAM_VNNI
constexpr int CHANNELS = 4, TILE_ROWS = HAS_AMX ? AMX_SIDE : 6;  // CHANNELS in a word
#else
constexpr int CHANNELS = 2, TILE_ROWS = 4;
#endif
constexpr int STEP = 4 / CHANNELS;  // words at a time
constexpr int TILE_VECTORS = HAS_AMX || CHANNELS == 2 ? 2 : LANES / 4, PANEL = TILE_VECTORS * LANES;
constexpr int RUN = LANES == 8 ? 384 : 192;  // words of depth at a time: a panel's then stay in or near L1
constexpr int PITCH = RUN + 16;  // between a's packed rows; not a power of two, for the cache's sets
constexpr int BLOCK_ROWS = HAS_AMX ? 64 : 48;  // that a thread takes at a time
constexpr int FEW_ROWS = 8;                    // up to which packing b would cost more than it saves

constexpr int STREAMS = 4;

struct Matmul {
  int64_t m, n, k, threads;

  int64_t words() const { return round_up(k, HAS_AMX ? 4 * AMX_WORDS : 4) / CHANNELS; }
  int64_t columns() const { return round_up(n, 64); }  // whole panels, and whole rotations
  int64_t pitch() const { return columns() + 16; }     // between rows of accumulators, for the cache's sets
  int64_t block_rows() const {
    return smaller<int64_t>(BLOCK_ROWS, round_up(round_up(m, threads) / threads, TILE_ROWS));
  }
  int64_t shared_words() const { return m <= FEW_ROWS ? m * columns() : columns() * (words() + 1); }
  int64_t thread_words() const {
    return m <= FEW_ROWS ? m * round_up(k, 2 * LANES) / 2 : block_rows() * (PITCH + pitch());
  }
  int64_t workspace_bytes() const { return 4 * (shared_words() + threads * thread_words()); }
};

// 2 * LANES channels as int16, of which those from `count` on are zero.
FREESAM_INLINE Words widen(const int8_t* from, int64_t count) {
  const auto bytes = load<Vector<int8_t, 2 * LANES>>(from, count);
#if defined(__AVX512BW__)
  return Words(_mm512_cvtepi8_epi16(__m256i(bytes)));
#elif !defined(FREESAM_WIDE)
  return Words(_mm256_cvtepi8_epi16(__m128i(bytes)));
#else
  return Words(__builtin_convertvector(bytes, Vector<int16_t, 2 * LANES>));
#endif
}

// LANES words of a row that has `count` channels, from word `first` on.
FREESAM_INLINE Words words_of(const int8_t* row, int64_t count, int64_t first) {
  const int64_t at = first * CHANNELS;
  return CHANNELS == 4 ? load<Words>(row + at, count - at) : widen(row + at, count - at);
}

// PANEL rows of b as [1 + words][PANEL]. The first words initialize the accumulators, to undo a's 128.
inline void pack_panel(const Matmul& p, const int8_t* b, int64_t first, int32_t* panel) {
  const int64_t words = p.words();
  for (int column = 0; column < PANEL; column += LANES)
    for (int64_t word = 0; word < words; word += LANES) {
      Words x[LANES];
      FREESAM_UNROLL for (int i = 0; i < LANES; i++) {
        const int64_t row = first + column + i;
        x[i] = row < p.n ? words_of(b + row * p.k, p.k, word) : Words{};
      }
      transpose(x);
      FREESAM_UNROLL for (int i = 0; i < LANES; i++) {
        if (word + i < words) store(panel + (1 + word + i) * PANEL + column, x[i]);
      }
    }
  for (int column = 0; column < PANEL; column += LANES) {
    Words excess = {};
    for (const int32_t* at = panel + PANEL + column; at < panel + PANEL * (words + 1); at += STEP * PANEL)
      excess = CHANNELS == 4 ? dot_int8(excess, UNSIGNED, load<Words>(at))
                             : dot_int16(excess, load<Words>(at), load<Words>(at + PANEL));
    store(panel + column, -Bits(excess));
  }
}

// `words` words of a row of a that has `count` channels left, and at [RUN] their excess.
inline void pack_row(const int8_t* from, int64_t count, int64_t words, int32_t* to) {
  Words excess = {};
  for (int64_t word = 0; word < words; word += LANES) {
    const Words x = words_of(from, count, word) ^ (CHANNELS == 4 ? UNSIGNED : Words{});
    store(to + word, x);
    if (CHANNELS == 2) excess = dot_int16(excess, x, Words(Vector<uint64_t, LANES / 2>(x) >> 32));
  }
  to[RUN] = int32_t(sum(Bits(excess)));
}

__attribute__((noinline)) inline void multiply_tile(const int32_t* a, const int32_t* b, int64_t words,
                                                    const int32_t* start, int64_t start_pitch, int32_t* out,
                                                    int64_t pitch) {
#ifdef FREESAM_AMX
  amx_block(a, PITCH, b, words, start, start_pitch, out, pitch);
#else
  Words acc[TILE_ROWS][TILE_VECTORS], right[STEP][TILE_VECTORS];
  FREESAM_UNROLL for (int i = 0; i < TILE_ROWS; i++) FREESAM_UNROLL for (int j = 0; j < TILE_VECTORS; j++)
      acc[i][j] = Words(load<Bits>(start + i * start_pitch + j * LANES) - uint32_t(a[i * PITCH + RUN]));
#pragma GCC unroll 4
  for (int64_t word = 0; word < words; word += STEP) {
    FREESAM_UNROLL for (int i = 0; i < STEP; i++) FREESAM_UNROLL for (int j = 0; j < TILE_VECTORS; j++)
        right[i][j] = load<Words>(b + (word + i) * PANEL + j * LANES);
    FREESAM_UNROLL for (int i = 0; i < TILE_ROWS; i++) {
#ifdef FREESAM_VNNI
      FREESAM_UNROLL for (int j = 0; j < TILE_VECTORS; j++) acc[i][j] =
          dot_int8(acc[i][j], all<Words>(a[i * PITCH + word]), right[0][j]);
#else
      winograd_step(a + i * PITCH + word, right, acc[i]);
#endif
    }
  }
  FREESAM_UNROLL for (int i = 0; i < TILE_ROWS; i++) FREESAM_UNROLL for (int j = 0; j < TILE_VECTORS; j++)
      store(out + i * pitch + j * LANES, acc[i][j]);
#endif
}

// `rows` rows of a times all panels, into acc [block_rows][pitch].
inline void multiply_block(const Matmul& p, const int8_t* a, int64_t rows, const int32_t* panels,
                           int32_t* packed, int32_t* acc) {
  const int64_t pitch = p.pitch(), whole = round_up(rows, TILE_ROWS);
  for (int64_t first = 0; first < p.words(); first += RUN) {
    const int64_t words = smaller<int64_t>(RUN, p.words() - first), at = first * CHANNELS;
    for (int64_t row = 0; row < whole; row++)
      pack_row(a + smaller(row, rows - 1) * p.k + at, p.k - at, words, packed + row * PITCH);
    for (int64_t column = 0; column < p.n; column += PANEL) {
      const int32_t* panel = panels + column * (p.words() + 1);
      for (int64_t row = 0; row < whole; row += TILE_ROWS) {
        int32_t* out = acc + row * pitch + column;
        multiply_tile(packed + row * PITCH, panel + (1 + first) * PANEL, words, first ? out : panel,
                      first ? pitch : 0, out, pitch);
      }
    }
  }
}

// An already widened row of a, times STREAMS unpacked rows of b: `first`, and others far from it. Memory is
// fastest with several long streams at once.
inline void multiply_unpacked(const Matmul& p, const int32_t* a, const int8_t* b, int64_t first,
                              int32_t* out) {
  const int64_t apart = round_up(p.n, STREAMS) / STREAMS;
  const int8_t* rows[STREAMS];
  Words acc[STREAMS];
  FREESAM_UNROLL for (int j = 0; j < STREAMS; j++) {
    rows[j] = b + smaller(first + j * apart, p.n - 1) * p.k;
    acc[j] = Words{};
  }
  int64_t at = 0;
  for (; at + 64 <= p.k; at += 64) FREESAM_UNROLL for (int j = 0; j < STREAMS; j++) {
      FREESAM_UNROLL for (int i = 0; i < 64; i += 2 * LANES) {
        acc[j] = dot_int16(acc[j], load<Words>(a + ((at + i) >> 1)), widen(rows[j] + at + i, 2 * LANES));
      }
    }
  FREESAM_UNROLL for (int j = 0; j < STREAMS; j++) {
    for (int64_t i = at; i < p.k; i += 2 * LANES)
      acc[j] = dot_int16(acc[j], load<Words>(a + (i >> 1)), widen(rows[j] + i, p.k - i));
    out[first + j * apart] = int32_t(sum(Bits(acc[j])));
  }
}

// Calls finish(row, accumulators) for each row, on any thread. It may overwrite `columns()` of them.
template <class Finish>
void multiply(const Matmul& p, const int8_t* a, const int8_t* b, int32_t* workspace, Finish finish) {
#pragma omp parallel num_threads(p.threads)
  {
    int32_t* own = workspace + p.shared_words() + omp_get_thread_num() * p.thread_words();
    if (p.m <= FEW_ROWS) {
      const int64_t pitch = round_up(p.k, 2 * LANES) / 2;
      for (int64_t row = 0; row < p.m; row++)
        for (int64_t at = 0; at < p.k; at += 2 * LANES)
          store(own + row * pitch + at / 2, widen(a + row * p.k + at, p.k - at));
#pragma omp for schedule(static)
      for (int64_t first = 0; first < round_up(p.n, STREAMS) / STREAMS; first++)
        for (int64_t row = 0; row < p.m; row++)
          multiply_unpacked(p, own + row * pitch, b, first, workspace + row * p.columns());
#pragma omp for nowait
      for (int64_t row = 0; row < p.m; row++) finish(row, workspace + row * p.columns());
    } else {
#pragma omp for schedule(static)
      for (int64_t column = 0; column < p.n; column += PANEL)
        pack_panel(p, b, column, workspace + column * (p.words() + 1));
      const AmxScope tiles_in_use;
      int32_t* acc = own + p.block_rows() * PITCH;
#pragma omp for schedule(dynamic) nowait
      for (int64_t first = 0; first < p.m; first += p.block_rows()) {
        const int64_t rows = smaller(p.block_rows(), p.m - first);
        multiply_block(p, a + first * p.k, rows, workspace, own, acc);
        for (int64_t row = 0; row < rows; row++) finish(first + row, acc + row * p.pitch());
      }
    }
  }
}

}  // namespace freesam
