// Flash attention for one head and one tile of queries, with a bias that is a row term plus a column term.
#pragma once

#include "tiles.h"

namespace freesam {

constexpr int KEYS = 128;  // in a block, whose scores stay in L1
// With these limits, a block's accumulator cannot overflow 32 bits, nor a sum of two operands 16 bits.
constexpr float WEIGHT_OF_PEAK = 8189.16f, VALUE_LIMIT = 2047;
constexpr float LOWEST = -1e30f;  // in place of a maximum of -inf, which would make NaN of every score

// Allocates from a thread's workspace. With a null base it only measures the size.
struct Arena {
  char* base;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* part = base ? reinterpret_cast<T*>(base + used) : nullptr;
    used += round_up(count * sizeof(T), 64);
    return part;
  }
  Rows rows(int64_t count, int64_t pitch) {
    return {take<int32_t>(count * pitch), take<float>(count), take<int32_t>(count)};
  }
};

template <class Kind>
struct Head {
  int64_t size, count, height, width;  // channels; keys; and the sides of their grid, or 0 without a bias
  int64_t depth = round_up(size, ROWS), words = depth / Kind::CHANNELS, blocks = round_up(count, KEYS) / KEYS;
  float limit = smaller(16383.0f, std::floor(std::sqrt(2.1e9f / depth)));
  Rows keys, values;
  Columns queries, weights;
  float *staged, *scores, *acc, *terms;
  int32_t* work;

  Head(Arena& arena, int64_t size, int64_t count, int64_t height, int64_t width)
      : size(size), count(count), height(height), width(width) {
    const int64_t longest = larger<int64_t>(depth, KEYS) * QUERIES;
    keys = arena.rows(blocks * KEYS, words), values = arena.rows(blocks * depth, KEYS / Kind::CHANNELS);
    queries.words = arena.take<int32_t>(words * QUERIES), weights.words = arena.take<int32_t>(KEYS * QUERIES);
    staged = arena.take<float>(longest), work = arena.take<int32_t>(longest);
    scores = arena.take<float>(KEYS * QUERIES), acc = arena.take<float>(depth * QUERIES);
    terms = arena.take<float>((height + width) * QUERIES);
  }

  // `staged` gets QUERIES vectors as its columns. vector(i) is null for one of zeros.
  template <class Source>
  void stage(Source vector) {
    std::memset(staged, 0, 4 * depth * QUERIES);
    for (int lane = 0; lane < QUERIES; lane++)
      if (const float* from = vector(lane))
        for (int64_t i = 0; i < size; i++) staged[i * QUERIES + lane] = from[i];
  }

  template <class Source>
  void pack_vectors(Rows to, int64_t rows, Source vector) {
    for (int64_t first = 0; first < rows; first += QUERIES) {
      stage([&](int lane) { return first + lane < rows ? vector(first + lane) : nullptr; });
      pack_rows<Kind>(staged, depth, limit, work, to, first,
                      smaller<int64_t>(QUERIES, round_up(rows - first, ROWS)), words);
    }
  }

  template <class Keys, class Values>
  void set_keys(Keys key, Values value) {
    pack_vectors(keys, count, key);
    for (int64_t block = 0; block < blocks; block++)
      for (int64_t first = 0; first < depth; first += QUERIES) {
        for (int64_t i = 0; i < KEYS; i++) {
          const float* from = block * KEYS + i < count ? value(block * KEYS + i) : nullptr;
          for (int64_t at = first; at < first + QUERIES; at += LANES)
            store(staged + i * QUERIES + at - first,
                  from && at < size ? load<Floats>(from + at, size - at) : Floats{});
        }
        pack_rows<Kind>(staged, KEYS, VALUE_LIMIT, work, values, block * depth + first,
                        smaller<int64_t>(QUERIES, depth - first), KEYS / Kind::CHANNELS);
      }
  }

  template <class Source>
  void set_queries(Source query) {
    stage(query);
    pack_columns<Kind>(staged, depth, limit, queries);
  }

  // Writes the queries' dot products with some packed vectors into `to` [rows][QUERIES].
  void score(Rows vectors, int64_t rows, float* to) const {
    multiply<Kind>(vectors, 0, round_up(rows, ROWS), words, queries, words, to);
    for (int64_t i = 0; i < 2 * rows; i++)
      store(to + i * LANES, scaled_at<Kind>(to + i * LANES, vectors.scales[i / 2]) * queries.scales[i % 2]);
  }

  // Leaves the output in `acc` [depth][QUERIES] and the log-sum-exp in lse. `terms` is [height + width]
  // [QUERIES]. With `diagonal` >= 0, the query in lane i sees the keys up to diagonal + i.
  void attend(float scale, int64_t diagonal, float* lse) {
    // Whole blocks, since the excess of the values is that of a whole block.
    const int64_t seen = diagonal < 0 ? count : smaller(count, round_up(diagonal + QUERIES, KEYS));
    Floats peak[2] = {all<Floats>(LOWEST), all<Floats>(LOWEST)}, total[2] = {};
    std::memset(acc, 0, 4 * depth * QUERIES);
    for (int64_t first = 0; first < seen; first += KEYS) {
      const int64_t present = smaller<int64_t>(KEYS, seen - first), padded = round_up(present, 4);
      Floats fade[2];
      multiply<Kind>(keys, first, round_up(present, ROWS), words, queries, words, scores);
      for (int half = 0; half < 2; half++) {
        // Weights are relative to the block's own maximum, so rounding loses no mass in a long, flat row.
        const Floats own = add_bias(first, present, half, scale, diagonal), highest = larger(peak[half], own);
        const Floats factor = exp(own - highest) / (Kind::SCALED ? WEIGHT_OF_PEAK : 1.0f);
        fade[half] = exp(peak[half] - highest), peak[half] = highest, weights.scales[half] = factor;
        total[half] = total[half] * fade[half] + weigh(present, padded, half, own) * factor;
      }
      const int64_t top = first / KEYS * depth;
      multiply<Kind>(values, top, depth, KEYS / Kind::CHANNELS, weights, padded / Kind::CHANNELS, staged);
      add_values(values.scales + top, fade[0], fade[1]);
    }
    for (int half = 0; half < 2; half++) {
      const Floats mass = peak[half] > LOWEST ? total[half] : total[half] * 0;  // a row of -inf, as in torch
      for (int64_t i = 0; i < depth; i++) {
        float* at = acc + i * QUERIES + half * LANES;
        store(at, load<Floats>(at) * (peak[half] > LOWEST ? 1 / mass : all<Floats>(NAN)));
      }
      for (int i = 0; lse && i < LANES; i++) lse[half * LANES + i] = peak[half][i] + std::log(mass[i]);
    }
  }

 private:
  // Clamped at 2^-60, which is negligible next to 1 and keeps the matmuls clear of slow subnormals.
  static FREESAM_INLINE Floats exp(Floats x) { return exp2(larger(all<Floats>(-60.0f), x * float(M_LOG2E))); }

  FREESAM_INLINE void add_values(const float* scales, Floats fade, Floats other_fade) {
    const Floats fades[2] = {fade, other_fade}, factors[2] = {weights.scales[0], weights.scales[1]};
    const float *from = staged, *end = scales + depth;
    for (float* to = acc; scales < end; scales++)
      FREESAM_UNROLL for (int half = 0; half < 2; half++, to += LANES, from += LANES) {
        store(to, load<Floats>(to) * fades[half] + scaled_at<Kind>(from, *scales) * factors[half]);
      }
  }

  // Completes the scores, and returns each query's largest.
  FREESAM_INLINE Floats add_bias(int64_t first, int64_t present, int half, float scale, int64_t diagonal) {
    Floats peak = all<Floats>(LOWEST);
    const Floats factor = queries.scales[half] * scale;
    float* const own = scores + half * LANES;
    const float *const scales = keys.scales + first, *const own_terms = terms + half * LANES;
    for (int64_t key = 0; key < present;) {  // a row of the grid at a time
      const int64_t column = width ? (first + key) % width : 0;
      const int64_t end = width ? smaller(present, key + width - column) : present;
      const Floats by_row = width ? load<Floats>(own_terms + (first + key) / width * QUERIES) : Floats{};
      const float* by_column = own_terms + (height + column) * QUERIES;
      const bool biased = width;
#pragma GCC unroll 2
      for (; key < end; key++, by_column += biased ? QUERIES : 0) {
        Floats x = scaled_at<Kind>(own + key * QUERIES, scales[key]) * factor + by_row;
        if (biased) x += load<Floats>(by_column);
        store(own + key * QUERIES, x);
        peak = larger(x, peak);
      }
    }
    return diagonal < 0 || first + present <= diagonal
               ? peak
               : hide_future(own, present, diagonal - first + half * LANES);
  }

  // The same again, where the query in lane i sees the keys up to last + i.
  static Floats hide_future(float* own, int64_t present, int64_t last) {
    Floats peak = all<Floats>(LOWEST);
    Words limit = {};
    for (int i = 0; i < LANES; i++) limit[i] = int32_t(last) + i;
    for (int32_t key = 0; key < present; key++) {
      const Floats x = limit < key ? all<Floats>(-INFINITY) : load<Floats>(own + key * QUERIES);
      store(own + key * QUERIES, x);
      peak = larger(x, peak);
    }
    return peak;
  }

  // Packs the exponentials of the scores as `weights`, and returns their sum.
  FREESAM_INLINE Floats weigh(int64_t present, int64_t padded, int half, Floats peak) {
    float* const own = scores + half * LANES;
    int32_t* const to = weights.words + half * LANES;
    for (int64_t key = present; key < padded; key++) store(own + key * QUERIES, all<Floats>(-INFINITY));
    auto weight = [=](int64_t key) {
      const Floats x = load<Floats>(own + key * QUERIES) - peak;
      if (!Kind::SCALED) return exp(x);
      // WEIGHT_OF_PEAK, which is 2^12.9995, times e^x, within 1e-4.
      const Floats power = larger(all<Floats>(-20.0f), x * float(M_LOG2E) + 12.9995f);
      const Floats shifted = power + ROUNDER, f = power - (shifted - ROUNDER);
      const Floats fraction = ((0.05517167f * f + 0.24261112f) * f + 0.69326099f) * f + 0.99992807f;
      return fraction * Floats((Bits(shifted) + 127) << 23);
    };
    Floats total = {};
    Words excess = {};
    for (int64_t key = 0; key < padded; key += 2 * Kind::CHANNELS) {
      Words packed[2];
      FREESAM_UNROLL for (int i = 0; i < 2; i++) {
        const Floats low = weight(key + i * Kind::CHANNELS),
                     high = Kind::CHANNELS == 2 ? weight(key + 2 * i + 1) : Floats{};
        total += low + high;
        packed[i] = Kind::pack(low, high);
        store(to + (uint64_t(key) / Kind::CHANNELS + i) * QUERIES, packed[i]);
      }
      if (Kind::WINOGRAD) excess = dot_int16(excess, packed[0], packed[1]);
    }
    weights.start[half] = Words(-Bits(excess));
    return total;
  }
};

}  // namespace freesam
