// Flash attention for one head and one tile of queries, with a bias that is a row term plus a column term.
#pragma once

#include "scorer.h"

namespace freesam {

constexpr int KEYS = 128;         // in a block, whose scores stay in L1
constexpr float LOWEST = -1e30f;  // in place of a maximum of -inf, which would make NaN of every score

template <class Kind>
struct Head {
  static constexpr int ROWS = Kind::ROWS;
  static constexpr bool LAZY = std::is_same_v<Kind, RoundedBf16>;  // see `attend_lazily`
  static constexpr bool BYTES = IS_INT8<Kind>;                     // see `set_balanced`
  // With these limits, a block's accumulator cannot overflow 32 bits, nor a sum of two operands 16 bits.
  static constexpr float WEIGHT_OF_PEAK = BYTES ? 254.0f : 8189.16f, VALUE_LIMIT = BYTES ? 127 : 2047;
  static constexpr float PEAK_POWER = BYTES ? 7.9886847f : 12.9995f;  // of two, that gives WEIGHT_OF_PEAK

  int64_t size, count, height, width;  // channels; keys; and the sides of their grid, or 0 without a bias
  float scale;
  int64_t depth = round_up(size, ROWS), blocks = round_up(count, KEYS) / KEYS;
  int64_t line = round_up(depth, LANES);  // between the rows of `output`
  Scorer<Kind> keys;
  Rows values;
  Columns weights;
  float *staged, *scores, *acc, *terms, *spreads;
  int32_t* work;

  Head(Arena& arena, int64_t size, int64_t count, int64_t height, int64_t width, float scale)
      : size(size),
        count(count),
        height(height),
        width(width),
        scale(scale),
        keys(arena, size, count),
        values(arena, blocks * depth,
               round_up(smaller<int64_t>(count, KEYS), Kind::CHANNELS * LANES) / Kind::CHANNELS) {
    const int64_t longest = larger<int64_t>(line, KEYS) * QUERIES;
    weights.words = arena.take<int32_t>(KEYS * QUERIES);
    staged = arena.take<float>(longest), work = arena.take<int32_t>(longest);
    scores = arena.take<float>(KEYS * QUERIES), acc = arena.take<float>(line * QUERIES);
    terms = arena.take<float>((height + width) * QUERIES), spreads = arena.take<float>(line);
  }

  // key(i) and value(i) are null for zeros.
  template <class Keys, class Values>
  void set_keys(Keys key, Values value) {
    if constexpr (BYTES) {
      set_balanced(key);
    } else {
      keys.set_vectors(count, key);
    }
    for (int64_t block = 0; block < blocks; block++) {
      const int64_t present = smaller<int64_t>(KEYS, count - block * KEYS),
                    padded = round_up(present, Kind::DEPTH);
      const float* sources[KEYS];
      for (int64_t i = 0; i < padded; i++) sources[i] = i < present ? value(block * KEYS + i) : nullptr;
      for (int64_t first = 0; first < depth; first += QUERIES) {
        for (int64_t i = 0; i < padded; i++) FREESAM_UNROLL for (int half = 0; half < 2; half++) {
            const int64_t at = first + half * LANES;
            store(staged + i * QUERIES + half * LANES,
                  sources[i] && at < size ? load<Floats>(sources[i] + at, size - at) : Floats{});
          }
        pack_rows<Kind>(staged, padded, VALUE_LIMIT, work, values, block * depth + first,
                        smaller<int64_t>(QUERIES, depth - first));
      }
    }
  }

  // query(lane) gives each of the first `lanes` queries.
  template <class Source>
  void set_queries(int64_t lanes, Source query) {
    if constexpr (BYTES) {
      keys.set_queries(lanes, [&](int lane) {
        const float* x = query(lane);
        for (int64_t at = 0; at < size; at += LANES)
          store(staged + at, channels(x, at) * load<Floats>(spreads + at));
        return staged;
      });
    } else {
      keys.set_queries(lanes, query, LAZY ? scale * float(M_LOG2E) : 1);
    }
  }

  // After `attend`, the first `lanes` queries' output, as rows that are `line` apart.
  const float* output(int64_t lanes) {
    transpose(acc, QUERIES, size, lanes, staged, line);
    return staged;
  }

  // Writes the log-sum-exp into lse. `terms` is [height + width][QUERIES]. With `diagonal` >= 0, the query in
  // lane i sees the keys up to diagonal + i.
  void attend(int64_t diagonal, float* lse) {
    if constexpr (LAZY) return attend_lazily();
    // Whole blocks, since the excess of the values is that of a whole block.
    const int64_t seen = diagonal < 0 ? count : smaller(count, round_up(diagonal + QUERIES, KEYS));
    Floats peak[2] = {all<Floats>(LOWEST), all<Floats>(LOWEST)}, total[2] = {};
    std::memset(acc, 0, 4 * depth * QUERIES);
    for (int64_t first = 0; first < seen; first += KEYS) {
      const int64_t present = smaller<int64_t>(KEYS, seen - first), padded = round_up(present, Kind::DEPTH);
      Floats fade[2];
      keys.score(first, present, scores);
      for (int half = 0; half < 2; half++) {
        // Weights are relative to the block's own maximum, so rounding loses no mass in a long, flat row.
        const Floats own = add_bias(first, present, half, diagonal), highest = larger(peak[half], own);
        const Floats factor = exp(own - highest) / (Kind::SCALED ? WEIGHT_OF_PEAK : 1.0f);
        fade[half] = exp(peak[half] - highest), peak[half] = highest, weights.scales[half] = factor;
        total[half] = total[half] * fade[half] + weigh(present, padded, half, own) * factor;
      }
      const int64_t top = first / KEYS * depth;
      multiply<Kind>(values, top, depth, weights, padded / Kind::CHANNELS, staged);
      add_values(values.scales + top, fade[0], fade[1]);
    }
    for (int half = 0; half < 2; half++) {
      const Floats mass = peak[half] > LOWEST ? total[half] : total[half] * 0;  // a row of -inf, as in torch
      scale_output(half, peak[half] > LOWEST ? 1 / mass : all<Floats>(NAN));
      for (int i = 0; lse && i < LANES; i++) lse[half * LANES + i] = peak[half][i] + std::log(mass[i]);
    }
  }

 private:
  // So that no channel uses up the bytes' range, each is centred on the keys' mean and divided by their
  // spread, by which `set_queries` multiplies. The mean cancels in the softmax, but shifts the log-sum-exp.
  template <class Keys>
  void set_balanced(Keys key) {
    float *const sums = acc, *const lowest = acc + line, *const highest = acc + 2 * line;
    for (int64_t i = 0; i < count; i++) {
      const float* x = key(i);
      for (int64_t at = 0; at < size; at += LANES) {
        const Floats y = channels(x, at);
        store(sums + at, i ? y + load<Floats>(sums + at) : y);
        store(lowest + at, i ? smaller(y, load<Floats>(lowest + at)) : y);
        store(highest + at, i ? larger(y, load<Floats>(highest + at)) : y);
      }
    }
    float *const means = sums, *const inverses = lowest;
    for (int64_t at = 0; at < line; at++) {
      spreads[at] = at < size ? highest[at] - lowest[at] : 0;
      means[at] = at < size ? sums[at] / count : 0, inverses[at] = spreads[at] > 1e-30f ? 1 / spreads[at] : 0;
    }
    keys.set_vectors(count, [&](int64_t i) {
      const float* x = key(i);
      for (int64_t at = 0; at < size; at += LANES)
        store(staged + at, (channels(x, at) - load<Floats>(means + at)) * load<Floats>(inverses + at));
      return staged;
    });
  }

  FREESAM_INLINE Floats channels(const float* x, int64_t first) const {
    return x ? load<Floats>(x + first, size - first) : Floats{};
  }

  // Clamped at 2^-60, which is negligible next to 1 and keeps the matmuls clear of slow subnormals.
  static FREESAM_INLINE Floats exp(Floats x) { return exp2(larger(all<Floats>(-60.0f), x * float(M_LOG2E))); }

  // With AMX the softmax costs more than the matmuls. bf16 has fp32's range, so weights can stay relative to
  // an old maximum until they grow huge: most blocks need no maximum, and add straight to the output. The
  // queries hold the scale. It takes no bias or diagonal, and gives no log-sum-exp.
  void attend_lazily() {
    Floats peak[2], total[2] = {};
    for (int64_t first = 0; first < count; first += KEYS) {
      const int64_t present = smaller<int64_t>(KEYS, count - first), padded = round_up(present, Kind::DEPTH);
      keys.score(first, padded, scores);
      for (int64_t i = 2 * present; i < 2 * padded; i++) store(scores + i * LANES, all<Floats>(LOWEST));
      for (int half = 0; half < 2; half++) {
        Floats mass = first ? weigh_coarsely(padded, half, peak[half]) : Floats{};
        if (!first || !(largest(magnitude(mass)) < 0x1p30f)) {
          Floats highest[2] = {all<Floats>(LOWEST), first ? peak[half] : all<Floats>(LOWEST)};
          for (int64_t key = 0; key < padded; key += 2)
            FREESAM_UNROLL for (int i = 0; i < 2; i++) highest[i] =
                larger(load<Floats>(scores + (key + i) * QUERIES + half * LANES), highest[i]);
          const Floats higher = larger(highest[0], highest[1]);
          if (first) {
            const Floats fade = exp2(larger(all<Floats>(-100.0f), peak[half] - higher));
            total[half] *= fade, scale_output(half, fade);
          }
          mass = weigh_coarsely(padded, half, peak[half] = higher);
        }
        total[half] += mass;
      }
      for (int64_t top = 0; top < depth; top += ROWS)
        amx_block<float>(values.words + (first / KEYS * depth + top) * values.pitch, values.pitch,
                         weights.words, padded / 2, first ? acc + top * QUERIES : nullptr, QUERIES,
                         acc + top * QUERIES, QUERIES);
    }
    for (int half = 0; half < 2; half++) scale_output(half, 1 / total[half]);
  }

  FREESAM_INLINE Floats weigh_coarsely(int64_t padded, int half, Floats peak) {
    const float* from = scores + half * LANES;
    int32_t* to = weights.words + half * LANES;
    Floats total = {};
#pragma GCC unroll 4
    for (int64_t word = 0; word < padded / 2; word++, from += 2 * QUERIES, to += QUERIES) {
      const Floats low = coarse_exp2(load<Floats>(from) - peak),
                   high = coarse_exp2(load<Floats>(from + QUERIES) - peak);
      total += low + high;
      store(to, Kind::pack(low, high));
    }
    return total;
  }

  FREESAM_INLINE void scale_output(int half, Floats factor) {
    for (float *at = acc + half * LANES, *end = acc + depth * QUERIES; at < end; at += QUERIES)
      store(at, load<Floats>(at) * factor);
  }

  FREESAM_INLINE void add_values(const float* scales, Floats fade, Floats other_fade) {
    const Floats fades[2] = {fade, other_fade}, factors[2] = {weights.scales[0], weights.scales[1]};
    const float *from = staged, *end = scales + depth;
    for (float* to = acc; scales < end; scales++)
      FREESAM_UNROLL for (int half = 0; half < 2; half++, to += LANES, from += LANES) {
        store(to, load<Floats>(to) * fades[half] + scaled_at<Kind>(from, scales) * factors[half]);
      }
  }

  // Completes the scores, and returns each query's largest.
  FREESAM_INLINE Floats add_bias(int64_t first, int64_t present, int half, int64_t diagonal) {
    Floats peak = all<Floats>(LOWEST);
    const Floats factor = keys.queries.scales[half] * scale;
    float* const own = scores + half * LANES;
    const float *const scales = keys.vectors.scales + first, *const own_terms = terms + half * LANES;
    for (int64_t key = 0; key < present;) {  // a row of the grid at a time
      const int64_t column = width ? (first + key) % width : 0;
      const int64_t end = width ? smaller(present, key + width - column) : present;
      const Floats by_row = width ? load<Floats>(own_terms + (first + key) / width * QUERIES) : Floats{};
      const float* by_column = own_terms + (height + column) * QUERIES;
      const bool biased = width;
#pragma GCC unroll 2
      for (; key < end; key++, by_column += biased ? QUERIES : 0) {
        Floats x = scaled_at<Kind>(own + key * QUERIES, scales + key) * factor + by_row;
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
      return Kind::SCALED ? coarse_exp2(x * float(M_LOG2E) + PEAK_POWER) : exp(x);
    };
    Floats total = {};
    Words excess = {};
    // Integers are the steps of the rounded running sum, so each key takes over the rounding error of the one
    // before. Small weights keep their mass, and since neighbours have similar values, most errors cancel.
    Bits before = Bits(total + ROUNDER);
    auto word_at = [&](int64_t key) __attribute__((always_inline)) {
      if constexpr (Kind::SCALED) {
        Bits word = {};
        FREESAM_UNROLL for (int i = 0; i < Kind::CHANNELS; i++) {
          const Bits after = Bits((total += weight(key + i)) + ROUNDER);
          word |= (after - before) << (i * 32 / Kind::CHANNELS);
          before = after;
        }
        return Words(word);
      } else {
        const Floats low = weight(key), high = Kind::CHANNELS == 2 ? weight(key + 1) : Floats{};
        total += low + high;
        return Kind::pack(low, high);
      }
    };
    for (int64_t word = 0; word < padded / Kind::CHANNELS; word += 2) {
      Words packed[2];
      FREESAM_UNROLL for (int i = 0; i < 2; i++)
          store(to + (word + i) * QUERIES, packed[i] = word_at((word + i) * Kind::CHANNELS));
      if (Kind::WINOGRAD) excess = dot_int16(excess, packed[0], packed[1]);
    }
    weights.start[half] = Words(-Bits(excess));
    return total;
  }
};

}  // namespace freesam
