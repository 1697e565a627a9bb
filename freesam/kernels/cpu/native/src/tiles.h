// The three kinds of arithmetic in attention, and the one matmul tile that all its steps use.
//
// Queries lie across the lanes, so a softmax needs no operation between lanes, and a position term is a plain
// vector. The other side, rows of keys or channels of values, is broadcast a word at a time.
#pragma once

#include <cmath>

#include "simd.h"

namespace freesam {

constexpr int QUERIES = 2 * LANES, ROWS = LANES / 2;  // of a tile

// A kind packs CHANNELS values into a word. A SCALED one holds them as integers.
struct Fp32 {
  static constexpr int CHANNELS = 1;
  static constexpr bool SCALED = false, WINOGRAD = false;
  using Acc = Floats;
  static FREESAM_INLINE Words pack(Floats x, Floats) { return Words(x); }
  static FREESAM_INLINE Acc dot(Acc acc, Words a, Words b) { return acc + Floats(a) * Floats(b); }
};

struct Bf16 {
  static constexpr int CHANNELS = 2;
  static constexpr bool SCALED = false, WINOGRAD = false;
  using Acc = Floats;
  static FREESAM_INLINE Words pack(Floats low, Floats high) {
    return Words((Bits(low) + 0x8000) >> 16 | ((Bits(high) + 0x8000) & 0xffff0000));
  }
  static FREESAM_INLINE Acc dot(Acc acc, Words a, Words b) { return dot_bf16(acc, a, b); }
};

struct Int16 {
  static constexpr int CHANNELS = 2;
#ifdef FREESAM_VNNI
  static constexpr bool SCALED = true, WINOGRAD = false;
#else
  static constexpr bool SCALED = true, WINOGRAD = true;
#endif
  using Acc = Words;
  static FREESAM_INLINE Words pack(Floats low, Floats high) {
    return Words((Bits(low + ROUNDER) & 0xffff) | Bits(high + ROUNDER) << 16);
  }
  static FREESAM_INLINE Acc dot(Acc acc, Words a, Words b) { return dot_int16(acc, a, b); }
};

// The rows' side of a matmul: [rows][words] words, and for each row a scale and Winograd's excess.
struct Rows {
  int32_t* words;
  float* scales;
  int32_t* excess;
};

// The queries' side: [words][QUERIES] words, and for each query a scale and minus Winograd's excess.
struct Columns {
  int32_t* words;
  Floats scales[2];
  Words start[2];
};

FREESAM_INLINE Words magnitude(Floats x) { return Words(x) & INT32_MAX; }  // as integers, NaN is the largest

// Packs x [count][QUERIES] as columns, each rounded to at most `limit`. count is a multiple of 4.
template <class Kind>
FREESAM_INLINE void pack_columns(const float* x, int64_t count, float limit, Columns& to) {
  for (int half = 0; half < 2; half++) {
    Floats factor = to.scales[half] = all<Floats>(1.0f);
    if (Kind::SCALED) {
      Words peak = {};
      for (int64_t i = 0; i < count; i++)
        peak = larger(peak, magnitude(load<Floats>(x + i * QUERIES + half * LANES)));
      factor = limit / larger(Floats(peak), all<Floats>(1e-30f));
      to.scales[half] = Floats(peak) / limit;
    }
    Words excess = {}, previous = {};
    for (int64_t word = 0; word < count / Kind::CHANNELS; word++) {
      const float* from = x + word * Kind::CHANNELS * QUERIES + half * LANES;
      const Words packed = Kind::pack(load<Floats>(from) * factor,
                                      load<Floats>(from + (Kind::CHANNELS - 1) * QUERIES) * factor);
      store(to.words + word * QUERIES + half * LANES, packed);
      if (Kind::WINOGRAD && word % 2) excess = dot_int16(excess, previous, packed);
      previous = packed;
    }
    to.start[half] = Words(-Bits(excess));
  }
}

// The same x as `rows` rows of `to`, from row `first` on, with `pitch` words between rows.
template <class Kind>
void pack_rows(const float* x, int64_t count, float limit, int32_t* work, Rows to, int64_t first,
               int64_t rows, int64_t pitch) {
  Columns packed{work, {}, {}};
  pack_columns<Kind>(x, count, limit, packed);
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t word = 0; word < count / Kind::CHANNELS; word++)
      to.words[(first + row) * pitch + word] = work[word * QUERIES + row];
    to.scales[first + row] = packed.scales[row / LANES][row % LANES];
    to.excess[first + row] = int32_t(-uint32_t(packed.start[row / LANES][row % LANES]));
  }
}

// out [rows][QUERIES] gets the dot products of `rows` rows of a, from `first` on, with the queries. They have
// the type Kind::Acc, and are not yet scaled. rows is a multiple of ROWS, and words of 2.
template <class Kind>
__attribute__((noinline)) void multiply(Rows a, int64_t first, int64_t rows, int64_t pitch, const Columns& b,
                                        int64_t words, float* out) {
  for (int64_t top = first; top < first + rows; top += ROWS, out += ROWS * QUERIES) {
    typename Kind::Acc acc[ROWS][2];
    FREESAM_UNROLL for (int i = 0; i < 2 * ROWS; i++) {
      if constexpr (Kind::WINOGRAD) {
        acc[i / 2][i % 2] = Words(Bits(b.start[i % 2]) - uint32_t(a.excess[top + i / 2]));
      } else {
        acc[i / 2][i % 2] = typename Kind::Acc{};
      }
    }
    const int32_t *left = a.words + top * pitch, *end = left + words, *from = b.words;
    do {
      Words right[2][2];
      FREESAM_UNROLL for (int i = 0; i < 4; i++) right[i / 2][i % 2] = load<Words>(from + i * LANES);
      FREESAM_UNROLL for (int i = 0; i < ROWS; i++) {
        if constexpr (Kind::WINOGRAD) {
          winograd_step(left + i * pitch, right, acc[i]);
        } else {
          FREESAM_UNROLL for (int j = 0; j < 4; j++) {
            const Words word = all<Words>(left[i * pitch + j / 2]);
            acc[i][j % 2] = Kind::dot(acc[i][j % 2], word, right[j / 2][j % 2]);
          }
        }
      }
      left += 2, from += 2 * QUERIES;
    } while (left < end);
    FREESAM_UNROLL for (int i = 0; i < 2 * ROWS; i++) store(out + i * LANES, acc[i / 2][i % 2]);
  }
}

// Half a row of what `multiply` gave, times its row's scale.
template <class Kind>
FREESAM_INLINE Floats scaled_at(const float* at, float scale) {
  const Floats y = __builtin_convertvector(load<typename Kind::Acc>(at), Floats);
  return Kind::SCALED ? y * scale : y;
}

}  // namespace freesam
