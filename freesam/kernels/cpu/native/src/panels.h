// An int8 matrix [N, K], packed for a matmul. A word holds four channels, and a panel is [words][COLUMNS].
#pragma once

#include "workspace.h"

namespace freesam {

// LANES words of a row of x [rows, k], from word `first` on. Zeros stand for what x does not have.
FREESAM_INLINE Words words_of(const int8_t* x, int64_t rows, int64_t k, int64_t row, int64_t first) {
  return row < rows ? load<Words>(x + row * k + 4 * first, k - 4 * first) : Words{};
}

// The same words of LANES rows from `top` on, as a vector for each word.
FREESAM_INLINE void load_across(const int8_t* x, int64_t rows, int64_t k, int64_t top, int64_t first,
                                Words (&to)[LANES]) {
  FREESAM_UNROLL for (int i = 0; i < LANES; i++) to[i] = words_of(x, rows, k, top + i, first);
  transpose(to);
}

template <int COLUMNS, int WORD_STEP>
struct Panels {
  static constexpr int WIDTH = COLUMNS;
  int64_t n, k, words = round_up(k, 4 * WORD_STEP) / 4;
  int32_t* packed;

  Panels(Arena& arena, int64_t n, int64_t k)
      : n(n), k(k), packed(arena.take<int32_t>(round_up(n, WIDTH) * words)) {}

  // A word's row in the panel whose first column is `first`.
  int32_t* at(int64_t first, int64_t word) const { return packed + first * words + word * WIDTH; }

  // Fills that panel from b, with the bits of `flip` inverted.
  void pack(const int8_t* b, int64_t first, Words flip) const {
    const Panels own = *this;  // which the stores cannot change
    for (int column = 0; column < WIDTH; column += LANES)
      for (int64_t word = 0; word < own.words; word += LANES) {
        Words x[LANES];
        load_across(b, own.n, own.k, first + column, word, x);
        FREESAM_UNROLL for (int i = 0; i < LANES; i++) {
          if (word + i < own.words) store(own.at(first, word + i) + column, x[i] ^ flip);
        }
      }
  }
};

}  // namespace freesam
