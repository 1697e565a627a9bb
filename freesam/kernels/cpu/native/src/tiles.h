// The kinds of arithmetic for floats, and the one matmul tile that attention and float layers use.
//
// In attention, queries lie across the lanes, so a softmax needs no operation between lanes, and a position
// term is a plain vector. The other side, rows of keys or channels of values, is broadcast a word at a time.
// In a layer, output channels take the queries' place, and tokens are the rows.
#pragma once

#include <cmath>

#include "amx.h"
#include "workspace.h"

namespace freesam {

constexpr int QUERIES = 2 * LANES;  // of a tile

// A kind packs CHANNELS values into a word. A SCALED one holds them as integers. Its matmuls take multiples
// of ROWS rows and of DEPTH channels.
struct Fp32 {
  static constexpr int CHANNELS = 1, ROWS = LANES / 2, DEPTH = 4;
  static constexpr bool SCALED = false, WINOGRAD = false, AMX = false;
  using Acc = Floats;
  static FREESAM_INLINE Words pack(Floats x, Floats) { return Words(x); }
  static FREESAM_INLINE Acc dot(Acc acc, Words a, Words b) { return acc + Floats(a) * Floats(b); }
};

struct Bf16 {
  static constexpr bool SCALED = false, WINOGRAD = false, AMX = HAS_AMX;
  static constexpr int CHANNELS = 2, ROWS = AMX ? AMX_SIDE : LANES / 2, DEPTH = AMX ? 2 * AMX_WORDS : 4;
  using Acc = Floats;
  static FREESAM_INLINE Words pack(Floats low, Floats high) {
    return Words((Bits(low) + 0x8000) >> 16 | ((Bits(high) + 0x8000) & 0xffff0000));
  }
  static FREESAM_INLINE Acc dot(Acc acc, Words a, Words b) { return dot_bf16(acc, a, b); }
};

struct Int16 {
  static constexpr int CHANNELS = 2, ROWS = LANES / 2, DEPTH = 4;
#ifdef FREESAM_VNNI
  static constexpr bool SCALED = true, WINOGRAD = false, AMX = false;
#else
  static constexpr bool SCALED = true, WINOGRAD = true, AMX = false;
#endif
  using Acc = Words;
  static FREESAM_INLINE Words pack(Floats low, Floats high) {
    return Words((Bits(low + ROUNDER) & 0xffff) | Bits(high + ROUNDER) << 16);
  }
  static FREESAM_INLINE Acc dot(Acc acc, Words a, Words b) { return dot_int16(acc, a, b); }
};

// Only with VNNI. The queries' side is unsigned: weights as they are, and queries with 128 added.
struct Int8 {
  static constexpr int CHANNELS = 4, ROWS = LANES / 2, DEPTH = 8;
  static constexpr bool SCALED = true, WINOGRAD = false, AMX = false;
  using Acc = Words;
  static FREESAM_INLINE Acc dot(Acc acc, Words a, Words b) { return dot_int8(acc, b, a); }
};

// For an int8 model's fp32 operands, where there is AMX: bf16, with a softmax that is no finer than that.
struct RoundedBf16 : Bf16 {};
using Fastest = std::conditional_t<HAS_AMX, RoundedBf16, Int16>;

template <class Kind>
constexpr bool IS_INT8 = std::is_same_v<Kind, Int8>;
template <class Kind>
constexpr bool HAS_EXCESS = Kind::WINOGRAD || IS_INT8<Kind>;

// The largest integer for which a dot product cannot overflow 32 bits, nor a sum of two operands 16 bits.
inline float limit_for(int64_t depth) { return smaller(16383.0f, std::floor(std::sqrt(2.1e9f / depth))); }

// The rows' side of a matmul: [rows][words] words, and for each row a scale and the excess of its dot
// products: Winograd's, or that from the 128 in a query's bytes.
struct Rows {
  int32_t* words;
  float* scales;
  int32_t* excess;
  int64_t pitch;

  Rows(Arena& arena, int64_t count, int64_t pitch)
      : words(arena.take<int32_t>(count * pitch)),
        scales(arena.take<float>(count)),
        excess(arena.take<int32_t>(count)),
        pitch(pitch) {}
};

// The queries' side: [words][QUERIES] words, and for each query a scale and minus Winograd's excess.
struct Columns {
  int32_t* words;
  Floats scales[2];
  Words start[2];
};

// A vector of words that holds the values of a and then, if they are pairs, those of b.
template <class Kind>
FREESAM_INLINE Words pack_in_order(Floats a, Floats b) {
  if (Kind::CHANNELS == 1) return Words(a);
#ifdef __AVX512BF16__
  if (!Kind::SCALED) return Words(_mm512_cvtne2ps_pbh(b, a));
#endif
  return Kind::pack(pick(a, b, 2 * LANE), pick(a, b, 2 * LANE + 1));
}

// `count` values of x, times `factor` and followed by zeros, as a row of `to` that has `words` words.
template <class Kind>
FREESAM_INLINE void pack_row(const float* x, int64_t count, float limit, const Rows& to, int64_t row,
                             int64_t words, float factor = 1) {
  int32_t* const packed = to.words + row * to.pitch;
  if (Kind::SCALED) {
    Words peaks = {};
    for (int64_t i = 0; i < count; i += LANES)
      peaks = larger(peaks, magnitude(load<Floats>(x + i, count - i)));
    const float peak = largest(peaks);
    to.scales[row] = peak / limit * factor, factor = limit / larger(peak, 1e-30f);
  }
  auto part = [=](int64_t at) { return at < count ? load<Floats>(x + at, count - at) * factor : Floats{}; };
  Words excess = {};
  if constexpr (IS_INT8<Kind>) {
    for (int64_t at = 0; at < 4 * words; at += LANES) {
      const Bits y = nearest(part(at));
      store(reinterpret_cast<int8_t*>(packed) + at, __builtin_convertvector(y, Vector<int8_t, LANES>),
            4 * words - at);
      excess = Words(Bits(excess) + (y << 7));
    }
  } else {
    for (int64_t word = 0; word < words; word += LANES) {
      const Words y = pack_in_order<Kind>(part(word * Kind::CHANNELS), part(word * Kind::CHANNELS + LANES));
      store(packed + word, y, words - word);
      if (Kind::WINOGRAD) excess = dot_int16(excess, y, Words(Vector<uint64_t, LANES / 2>(y) >> 32));
    }
  }
  if (HAS_EXCESS<Kind>) to.excess[row] = int32_t(sum(Bits(excess)));
}

// The first `count` packed rows, rounded up to whole vectors, as columns.
template <class Kind>
void to_columns(const Rows& from, int64_t count, int64_t words, Columns& to) {
  transpose(from.words, from.pitch, count, words, to.words, QUERIES);
  for (int64_t i = 0; IS_INT8<Kind> && i < words * QUERIES; i += LANES)
    store(to.words + i, load<Words>(to.words + i) ^ UNSIGNED);
  for (int half = 0; half < 2; half++) {
    to.scales[half] = Kind::SCALED ? load<Floats>(from.scales + half * LANES) : all<Floats>(1.0f);
    to.start[half] = Kind::WINOGRAD ? Words(-load<Bits>(from.excess + half * LANES)) : Words{};
  }
}

// Packs x [count][QUERIES] as columns, each rounded to at most `limit`. count is a multiple of DEPTH.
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
      auto part = [=](int i) { return load<Floats>(from + i * QUERIES) * factor; };
      Words packed = {};
      if constexpr (IS_INT8<Kind>) {
        FREESAM_UNROLL for (int i = 0; i < 4; i++) packed |= Words((nearest(part(i)) & 255) << 8 * i);
      } else {
        packed = Kind::pack(part(0), part(Kind::CHANNELS - 1));
      }
      store(to.words + word * QUERIES + half * LANES, packed);
      if (Kind::WINOGRAD && word % 2) excess = dot_int16(excess, previous, packed);
      previous = packed;
    }
    to.start[half] = Words(-Bits(excess));
  }
}

// The same x as `rows` rows of `to`, from row `first` on. `work` has room for x.
template <class Kind>
void pack_rows(const float* x, int64_t count, float limit, int32_t* work, const Rows& to, int64_t first,
               int64_t rows) {
  Columns packed{work, {}, {}};
  pack_columns<Kind>(x, count, limit, packed);
  transpose(work, QUERIES, count / Kind::CHANNELS, rows, to.words + first * to.pitch, to.pitch);
  for (int64_t row = 0; Kind::SCALED && row < rows; row += LANES) {
    store(to.scales + first + row, packed.scales[row / LANES], rows - row);
    store(to.excess + first + row, -Bits(packed.start[row / LANES]), rows - row);
  }
}

// out [rows][QUERIES] gets the dot products of `rows` rows of a, from `first` on, with the queries. They have
// the type Kind::Acc, and are not yet scaled.
template <class Kind>
__attribute__((noinline)) void multiply(const Rows& a, int64_t first, int64_t rows, const Columns& b,
                                        int64_t words, float* out) {
  constexpr int ROWS = Kind::ROWS;
  const int64_t pitch = a.pitch;
  for (int64_t top = first; top < first + rows; top += ROWS, out += ROWS * QUERIES) {
    if constexpr (Kind::AMX) {
      amx_block<float>(a.words + top * pitch, pitch, b.words, words, nullptr, 0, out, QUERIES);
    } else {
      typename Kind::Acc acc[ROWS][2];
      FREESAM_UNROLL for (int i = 0; i < 2 * ROWS; i++) {
        if constexpr (HAS_EXCESS<Kind>) {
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
}

// Half a row of what `multiply` gave, times its row's scale.
template <class Kind>
FREESAM_INLINE Floats scaled_at(const float* at, const float* scale) {
  const Floats y = __builtin_convertvector(load<typename Kind::Acc>(at), Floats);
  return Kind::SCALED ? y * *scale : y;
}

}  // namespace freesam
