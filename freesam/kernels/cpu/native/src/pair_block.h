// A block of the matmul's rows, without VNNI.
//
// Here the 8-bit multiply (`dot_pairs`) adds two products in 16 bits and saturates, and widening each result
// to 32 bits costs twice as much again. So a is split in two, and both parts are multiplied exactly:
//
// - The dense part has the values that are safe. b gets 128 added to make it unsigned. Two neighbours in a
//   cannot saturate if their sum is within +-128: either their products partly cancel, or they add up to 255
//   times 128 at most. The results for GROUP words are then added in 16 bits, which may wrap on the way,
//   starting from minus the excess that the 128 causes. Each half of a word so gets a dot product of eight
//   channels. By the Cauchy-Schwarz inequality it fits if a's norm over those channels, times the largest
//   such norm in b, is under 2^15.
// - The sparse part lists the other values, to be multiplied without a neighbour and widened at once. After
//   the Hadamard rotation they are one or two in a hundred. Uniform random bytes have far more, and are slow.
#pragma once

#include <initializer_list>

#include "panels.h"

namespace freesam {

struct Block {
  static constexpr int ROWS = 4, VECTORS = 2;             // of a tile
  static constexpr int ROW_STEP = LANES, MOST_ROWS = 48;  // of a block
  static constexpr int GROUP = 4;                         // words whose products are added in 16 bits
  static constexpr int RUN = LANES == 8 ? 384 : 192;      // words at a time: a panel's then stay in L1
  // The dense part of LANES rows is [groups][GROUP + 1][LANES]. A group ends with minus its excess.
  static constexpr int GROUP_PITCH = (GROUP + 1) * LANES, STRIP = RUN / GROUP * GROUP_PITCH;

  // A word with one value in each pair at most, and the offset of its row in a panel.
  struct Entry {
    int32_t values, offset;
  };

  // The sparse part of a row.
  struct List {
    int32_t excess, length;
    Entry entries[2 * RUN + 1];  // `split` writes one past the end, to save a branch
  };

  Panels<VECTORS * LANES, GROUP> b;
  int32_t* budgets;  // for each group, two uint16: a's largest safe squared norm in each half of its words
  int32_t* dense;
  List* sparse;

  Block(Arena& shared, Arena& own, int64_t n, int64_t k)
      : b(shared, n, k),
        budgets(shared.take<int32_t>(b.words / GROUP)),
        dense(own.take<int32_t>(MOST_ROWS / LANES * STRIP)),
        sparse(own.take<List>(MOST_ROWS)) {}

  // All threads must call this together.
  void set_columns(const int8_t* from) {
#pragma omp for schedule(static)
    for (int64_t first = 0; first < b.n; first += b.WIDTH) b.pack(from, first, UNSIGNED);
#pragma omp for schedule(static)
    for (int64_t group = 0; group < b.words / GROUP; group++) set_budgets(group);
  }

  // `rows` rows of a times all columns, into rows of `acc` that are `pitch` apart.
  void multiply(const int8_t* a, int64_t rows, int32_t* acc, int64_t pitch) {
    for (int64_t first = 0; first < b.words; first += RUN) {
      const int64_t words = smaller<int64_t>(RUN, b.words - first);
      for (int64_t top = 0; top < rows; top += LANES) split(a, rows, top, first, words);
      for (int64_t column = 0; column < b.n; column += b.WIDTH)
        for (int64_t row = 0; row < rows; row += ROWS)
          multiply_tile(dense + row / LANES * STRIP + row % LANES, sparse + row, b.at(column, first), words,
                        first > 0, acc + row * pitch + column, pitch);
    }
  }

 private:
  static constexpr Words ONES = 0x10001 - Words{};

  void set_budgets(int64_t group) {
    Shorts lowest = {};  // minus a quarter of the largest squared norm, rounded down
    for (int64_t first = 0; first < b.n; first += b.WIDTH)
      for (int column = 0; column < b.WIDTH; column += LANES) {
        Shorts total = {};
        FREESAM_UNROLL for (int i = 0; i < GROUP; i++) {
          const Bytes x = load<Bytes>(b.at(first, group * GROUP + i) + column);
          const Bytes size = larger(x, all<Bytes>(uint8_t(128))) - smaller(x, all<Bytes>(uint8_t(128)));
          total += Shorts(dot_pairs(Words(size), Words(-size))) >> 2;  // +128 is no int8, but -128 is
        }
        lowest = smaller(lowest, total);
      }
    uint16_t halves[2];
    for (int half = 0; half < 2; half++) {
      int32_t squares = 1;
      for (int lane = half; lane < 2 * LANES; lane += 2) squares = larger(squares, -4 * lowest[lane]);
      halves[half] = smaller(INT16_MAX * INT16_MAX / squares, UINT16_MAX);
    }
    budgets[group] = load<int32_t>(halves);
  }

  // Moves the safe values of a group from x to `to`. Each lane takes its row's in order, while they fit.
  static FREESAM_INLINE void take_dense(Words* x, Halves budget, int32_t* to) {
    auto take = [&](Shorts values) {
      values &= Halves(values * values) <= budget;
      budget -= Halves(values * values);
      return values;
    };
    Shorts total = {};
    FREESAM_UNROLL for (int word = 0; word < GROUP; word++) {
      const Shorts even = take(Shorts(Halves(x[word]) << 8) >> 8), offered = Shorts(x[word]) >> 8;
      const Shorts odd = take(offered & (Halves(even + offered + 128) <= 256));
      const Words taken = Words((Halves(even) & 255) | Halves(odd) << 8);
      store(to + word * LANES, taken);
      x[word] ^= taken, total += even + odd;
    }
    store(to + GROUP * LANES, -(Halves(total) << 7));
  }

  // Fills both parts for LANES rows from `top` on, and `words` words from `first` on.
  void split(const int8_t* a, int64_t rows, int64_t top, int64_t first, int64_t words) {
    int32_t* to = dense + top / LANES * STRIP;
    List* const lists = sparse + top;
    for (int lane = 0; lane < LANES; lane++) lists[lane].length = 0;
    Words excess = {};
    for (int64_t word = 0; word < words; word += LANES) {
      Words x[LANES], marks = {};  // a bit for each word that has values left
      load_across(a, rows, b.k, top, first + word, x);
      for (int group = 0; group < LANES && word + group < words; group += GROUP, to += GROUP_PITCH) {
        take_dense(x + group, Halves(all<Words>(budgets[(first + word + group) / GROUP])), to);
        FREESAM_UNROLL for (int i = group; i < group + GROUP; i++) {
          marks |= (x[i] != 0) & 1 << i;
          excess = dot_int16(excess, dot_pairs(UNSIGNED, x[i]), ONES);
        }
      }
      for (int lane = 0; lane < LANES; lane++)
        for (uint32_t bits = marks[lane]; bits; bits &= bits - 1) {
          const int i = __builtin_ctz(bits);
          for (const int32_t mask : {0x00ff00ff, ~0x00ff00ff}) {
            const int32_t values = x[i][lane] & mask;
            List& list = lists[lane];
            list.entries[list.length] = {values, int32_t((word + i) * b.WIDTH)};
            list.length += values != 0;
          }
        }
    }
    for (int lane = 0; lane < LANES; lane++) lists[lane].excess = excess[lane];
  }

  // to[j] += product(j), in lanes of the type V. Zen 3 is faster if multiplications come two in a row than if
  // they alternate with additions.
  template <class V, class Product>
  static FREESAM_INLINE void add(Words (&to)[VECTORS], Product product) {
    Words products[VECTORS];
    FREESAM_UNROLL for (int j = 0; j < VECTORS; j++) products[j] = settled(product(j));
    FREESAM_UNROLL for (int j = 0; j < VECTORS; j++) to[j] = settled(Words(V(to[j]) + V(products[j])));
  }

  // In the dense loop the registers hold the 16-bit sums, and the accumulators stay in L1.
  __attribute__((noinline)) static void multiply_tile(const int32_t* a, const List* lists,
                                                      const int32_t* panel, int64_t words, bool adds,
                                                      int32_t* out, int64_t pitch) {
    static_assert(VECTORS == 2);
    constexpr int WIDTH = VECTORS * LANES;
    Words acc[ROWS][VECTORS];
    FREESAM_UNROLL for (int i = 0; i < ROWS; i++) FREESAM_UNROLL for (int j = 0; j < VECTORS; j++) acc[i][j] =
        Words((adds ? load<Bits>(out + i * pitch + j * LANES) : Bits{}) - uint32_t(lists[i].excess));
    for (const int32_t* b = panel; b < panel + words * WIDTH; b += GROUP * WIDTH, a += GROUP_PITCH) {
      Words sums[ROWS][VECTORS], right[VECTORS];
      FREESAM_UNROLL for (int word = 0; word < GROUP; word++) {
        FREESAM_UNROLL for (int j = 0; j < VECTORS; j++) right[j] = load<Words>(b + word * WIDTH + j * LANES);
        FREESAM_UNROLL for (int i = 0; i < ROWS; i++) {
          if (!word) sums[i][0] = sums[i][1] = all<Words>(a[GROUP * LANES + i]);
          add<Halves>(sums[i], [&](int j) { return dot_pairs(right[j], all<Words>(a[word * LANES + i])); });
        }
      }
      asm("" : "+m"(acc));
      FREESAM_UNROLL for (int i = 0; i < ROWS; i++)
          add<Bits>(acc[i], [&](int j) { return dot_int16(sums[i][j], ONES); });
      asm("" : "+m"(acc));
    }
    FREESAM_UNROLL for (int i = 0; i < ROWS; i++) {
      Words row[VECTORS] = {acc[i][0], acc[i][1]}, sums[VECTORS];
      for (const Entry *entry = lists[i].entries, *end = entry + lists[i].length; entry < end; entry++) {
        const int32_t* b = panel + entry->offset;
        FREESAM_UNROLL for (int j = 0; j < VECTORS; j++) sums[j] =
            dot_pairs(load<Words>(b + j * LANES), all<Words>(entry->values));
        FREESAM_UNROLL for (int j = 0; j < VECTORS; j++) row[j] = dot_int16(row[j], sums[j], ONES);
      }
      FREESAM_UNROLL for (int j = 0; j < VECTORS; j++) store(out + i * pitch + j * LANES, row[j]);
    }
  }
};

}  // namespace freesam
