// Exact int8 matmul: a [M, K] times the transpose of b [N, K], in int32.
//
// b is packed once in each call and not kept. For an image that is under 1% of the time, and it halves a
// model's memory. Each thread then takes a block of a's rows at a time.
#pragma once

#include "amx.h"
#ifdef FREESAM_VNNI
#include "vnni_block.h"
#else
#include "pair_block.h"
#endif

namespace freesam {

constexpr int FEW_ROWS = 8;  // up to which packing b would cost more than it saves
constexpr int STREAMS = 4;

struct Matmul {
  int64_t m, n, k, threads;

  int64_t columns() const { return round_up(n, 64); }  // whole panels, and whole rotations
  int64_t pitch() const { return columns() + 16; }     // between rows of accumulators, for the cache's sets
  int64_t block_rows() const {
    return smaller<int64_t>(Block::MOST_ROWS, round_up(round_up(m, threads) / threads, Block::ROW_STEP));
  }
};

// 2 * LANES channels as int16, of which those from `count` on are zero.
FREESAM_INLINE Words widen(const int8_t* from, int64_t count) {
  const auto bytes = load<Vector<int8_t, 2 * LANES>>(from, count);
#if defined(__AVX512BW__)
  return Words(_mm512_cvtepi8_epi16(__m256i(bytes)));
#elif !defined(FREESAM_WIDE)
  return Words(_mm256_cvtepi8_epi16(__m128i(bytes)));
#else
  return Words(__builtin_convertvector(bytes, Shorts));
#endif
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

// The next two are run by all threads together. With arenas that have no base, they only measure.
template <class Finish>
void multiply_few(const Matmul& p, const int8_t* a, const int8_t* b, Arena& shared, Arena& own,
                  Finish finish) {
  const int64_t pitch = round_up(p.k, 2 * LANES) / 2;
  int32_t *widened = own.take<int32_t>(p.m * pitch), *acc = shared.take<int32_t>(p.m * p.columns());
  if (!shared.base) return;
  for (int64_t row = 0; row < p.m; row++)
    for (int64_t at = 0; at < p.k; at += 2 * LANES)
      store(widened + row * pitch + at / 2, widen(a + row * p.k + at, p.k - at));
#pragma omp for schedule(static)
  for (int64_t first = 0; first < round_up(p.n, STREAMS) / STREAMS; first++)
    for (int64_t row = 0; row < p.m; row++)
      multiply_unpacked(p, widened + row * pitch, b, first, acc + row * p.columns());
#pragma omp for nowait
  for (int64_t row = 0; row < p.m; row++) finish(row, acc + row * p.columns());
}

template <class Finish>
void multiply_blocks(const Matmul& p, const int8_t* a, const int8_t* b, Arena& shared, Arena& own,
                     Finish finish) {
  Block block(shared, own, p.n, p.k);
  int32_t* acc = own.take<int32_t>(p.block_rows() * p.pitch());
  if (!shared.base) return;
  block.set_columns(b);
  const AmxScope tiles_in_use;
#pragma omp for schedule(dynamic) nowait
  for (int64_t first = 0; first < p.m; first += p.block_rows()) {
    const int64_t rows = smaller(p.block_rows(), p.m - first);
    block.multiply(a + first * p.k, rows, acc, p.pitch());
    for (int64_t row = 0; row < rows; row++) finish(first + row, acc + row * p.pitch());
  }
}

// Calls finish(row, accumulators) for each row, on any thread. It may overwrite `columns()` of them.
template <class Finish>
int64_t multiply(const Matmul& p, const int8_t* a, const int8_t* b, char* workspace, Finish finish) {
  return in_parallel(p.threads, workspace, [&](Arena& shared, Arena& own) {
    p.m <= FEW_ROWS ? multiply_few(p, a, b, shared, own, finish)
                    : multiply_blocks(p, a, b, shared, own, finish);
  });
}

}  // namespace freesam
