// Vectors of the build's width, and the few operations that C++ has no operator for.
//
// FREESAM_WIDE, FREESAM_VNNI, FREESAM_BF16 and FREESAM_AMX choose the algorithms. Where the compiler's flags
// lack the instruction that one of them stands for, it is emulated, so that any AVX2 machine can test every
// build.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#define FREESAM_API extern "C" __attribute__((visibility("default"))) int64_t
#define FREESAM_INLINE inline __attribute__((always_inline))
#define FREESAM_UNROLL _Pragma("GCC unroll 16")  // so that an array of vectors stays in registers

namespace freesam {

#ifdef FREESAM_WIDE
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif

template <class T, int COUNT>
using Vector __attribute__((vector_size(COUNT * sizeof(T)))) = T;
using Floats = Vector<float, LANES>;
using Words = Vector<int32_t, LANES>;  // also pairs of int16 or bf16, and fours of int8
using Bits = Vector<uint32_t, LANES>;
using Shorts = Vector<int16_t, 2 * LANES>;
using Halves = Vector<uint16_t, 2 * LANES>;
using Bytes = Vector<uint8_t, 4 * LANES>;

constexpr int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }
template <class T>
FREESAM_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}
template <class T>
FREESAM_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

// The same in one instruction, which the compiler does not find when a is a constant. NaN in b is kept.
FREESAM_INLINE Floats larger(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);  // GCC 12 warns of its own header for the plain one
#elif !defined(FREESAM_WIDE)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};
template <class V>
FREESAM_INLINE V load(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}
template <class V>
FREESAM_INLINE void store(void* to, V value) {
  static_cast<Unaligned<V>*>(to)->value = value;
}

#if defined(__AVX512BW__) && !defined(__SANITIZE_ADDRESS__)  // which cannot see through a mask
#define FREESAM_MASKS
FREESAM_INLINE uint64_t first_bytes(int64_t count) { return count > 0 ? (uint64_t(1) << count) - 1 : 0; }
#endif

// For the end of a row: only the first `count` values, if that is fewer than all. The others load as zero.
template <class V, class T>
FREESAM_INLINE V load(const T* from, int64_t count) {
  if (count * int64_t(sizeof(T)) >= int64_t(sizeof(V))) return load<V>(from);
#ifdef FREESAM_MASKS
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(first_bytes(count * sizeof(T)), from));
#endif
  V value = {};
  if (count > 0) std::memcpy(&value, from, count * sizeof(T));
  return value;
}

template <class V, class T>
FREESAM_INLINE void store(T* to, V value, int64_t count) {
  if (count * int64_t(sizeof(T)) >= int64_t(sizeof(V))) return store(to, value);
#ifdef FREESAM_MASKS
  if constexpr (sizeof(V) == 64)
    return _mm512_mask_storeu_epi8(to, first_bytes(count * sizeof(T)), __m512i(value));
#endif
  V copy = value;  // so that only this branch needs it in memory
  if (count > 0) std::memcpy(to, &copy, count * sizeof(T));
}

// Start to bring `count` floats into L2.
FREESAM_INLINE void prefetch(const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}

template <class V, class T>
FREESAM_INLINE V all(T value) {
  return value - V{};
}

#ifdef FREESAM_WIDE
constexpr Words LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#else
constexpr Words LANE = {0, 1, 2, 3, 4, 5, 6, 7};
#endif

// The lanes of a, followed by those of b, at a constant `index`.
template <class V>
FREESAM_INLINE V pick(V a, V b, Words index) {
#ifdef __clang__
  V picked;
  FREESAM_UNROLL for (int i = 0; i < LANES; i++) picked[i] = (index[i] < LANES ? a : b)[index[i] % LANES];
  return picked;
#else
  return __builtin_shuffle(a, b, index);
#endif
}

template <class V, class Join>
FREESAM_INLINE auto reduce(V x, Join join) {
  FREESAM_UNROLL for (int step = LANES / 2; step; step /= 2) x = join(x, pick(x, x, LANE ^ step));
  return x[0];
}

template <class V>
FREESAM_INLINE auto sum(V values) {
  return reduce(values, [](V a, V b) { return a + b; });
}

FREESAM_INLINE Words magnitude(Floats x) { return Words(x) & INT32_MAX; }  // as integers, NaN is the largest

FREESAM_INLINE float largest(Words magnitudes) {
  const int32_t bits = reduce(magnitudes, [](Words a, Words b) { return larger(a, b); });
  return load<float>(&bits);
}

// The largest of a 2 x 2 patch of vectors, of which `count` lanes exist. NaN in any of them is kept.
FREESAM_INLINE Floats largest_of_four(const float* x, int64_t across, int64_t down, int64_t count) {
  auto join = [](Floats a, Floats b) { return a != a ? a : larger(a, b); };
  auto pair = [=](const float* at) {
    return join(load<Floats>(at, count), load<Floats>(at + across, count));
  };
  return join(pair(x), pair(x + down));
}

FREESAM_INLINE void transpose(Words (&x)[LANES]) {
  FREESAM_UNROLL for (int step = 1; step < LANES; step *= 2) FREESAM_UNROLL for (int i = 0; i < LANES; i++) {
    if (i & step) continue;
    const Words a = x[i], b = x[i + step], first = LANE + (((LANE & step) != 0) & (LANES - step));
    x[i] = pick(a, b, first), x[i + step] = pick(a, b, first + step);
  }
}

// `to` [columns][rows] gets from [rows][columns]. Both must have room for whole vectors, and whole squares
// of `from` are read.
template <class T>
void transpose(const T* from, int64_t from_pitch, int64_t rows, int64_t columns, T* to, int64_t to_pitch) {
  for (int64_t row = 0; row < rows; row += LANES)
    for (int64_t column = 0; column < columns; column += LANES) {
      Words x[LANES];
      FREESAM_UNROLL for (int i = 0; i < LANES; i++) x[i] =
          load<Words>(from + (row + i) * from_pitch + column);
      transpose(x);
      FREESAM_UNROLL for (int i = 0; i < LANES; i++) {
        if (column + i < columns) store(to + (column + i) * to_pitch + row, x[i]);
      }
    }
}

// x, computed here and now. Otherwise the compiler delays a tile's additions, and runs out of registers.
FREESAM_INLINE Words settled(Words x) {
#if defined(__AVX512F__) || !defined(FREESAM_WIDE)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// The dot product of each word's two int16.
FREESAM_INLINE Words dot_int16(Words a, Words b) {
#if defined(__AVX512BW__)
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif !defined(FREESAM_WIDE)
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  auto low = [](Words x) { return Words(Bits(x) << 16) >> 16; };
  return Words(Bits(low(a) * low(b)) + Bits((a >> 16) * (b >> 16)));
#endif
}

// The same, added to acc.
FREESAM_INLINE Words dot_int16(Words acc, Words a, Words b) {
#if defined(__AVX512VNNI__)
  return Words(_mm512_dpwssd_epi32(__m512i(acc), __m512i(a), __m512i(b)));
#elif defined(__AVXVNNI__)
  return Words(_mm256_dpwssd_avx_epi32(__m256i(acc), __m256i(a), __m256i(b)));
#else
  return settled(Words(Bits(acc) + Bits(dot_int16(a, b))));
#endif
}

// Two words of a, broadcast, times two rows of two vectors of b, in int16 and by Winograd's identity
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1,
// which trades half of the multiplications for additions, for which a core has more units. The caller
// subtracts the excess, a0 a1 + b0 b1. In assembly, since the compiler adds a fifth more instructions.
template <class V>
FREESAM_INLINE void winograd_step(const int32_t* a, const V (&b)[2][2], V* acc) {
  V first = all<V>(a[0]), second = all<V>(a[1]), x, y;
  asm("vpaddw %[b10], %[first], %[x]\n  vpaddw %[b00], %[second], %[y]\n"
      "vpaddw %[b11], %[first], %[first]\n  vpaddw %[b01], %[second], %[second]\n"
      "vpmaddwd %[x], %[y], %[x]\n  vpmaddwd %[first], %[second], %[y]\n"
      "vpaddd %[x], %[left], %[left]\n  vpaddd %[y], %[right], %[right]"
      : [left] "+x"(acc[0]), [right] "+x"(acc[1]), [first] "+&x"(first), [second] "+&x"(second), [x] "=&x"(x),
        [y] "=&x"(y)
      : [b00] "x"(b[0][0]), [b01] "x"(b[0][1]), [b10] "x"(b[1][0]), [b11] "x"(b[1][1]));
}

constexpr Words UNSIGNED = int32_t(0x80808080) - Words{};  // xor with this adds 128 to each int8

// acc + the dot product of each word's four uint8 in a and four int8 in b. Only with FREESAM_VNNI.
FREESAM_INLINE Words dot_int8(Words acc, Words a, Words b) {
#if defined(__AVX512VNNI__)
  return Words(_mm512_dpbusd_epi32(__m512i(acc), __m512i(a), __m512i(b)));
#elif defined(__AVXVNNI__)
  return Words(_mm256_dpbusd_avx_epi32(__m256i(acc), __m256i(a), __m256i(b)));
#else
  for (int shift = 0; shift < 32; shift += 8)
    acc = Words(Bits(acc) + Bits((a >> shift & 255) * (Words(Bits(b) << (24 - shift)) >> 24)));
  return acc;
#endif
}

// The dot product of two uint8 in a and two int8 in b, in each half of a word. It saturates.
FREESAM_INLINE Words dot_pairs(Words a, Words b) {
#if defined(__AVX512BW__)
  return Words(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#elif !defined(FREESAM_WIDE)
  return Words(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#else
  auto product = [&](int at) { return Bytes(a)[at] * int8_t(Bytes(b)[at]); };
  Shorts sums = {};
  for (int i = 0; i < 2 * LANES; i++)
    sums[i] = larger(INT16_MIN, smaller(INT16_MAX, product(2 * i) + product(2 * i + 1)));
  return Words(sums);
#endif
}

// acc + the dot product of each word's two bf16. Only with FREESAM_BF16.
FREESAM_INLINE Floats dot_bf16(Floats acc, Words a, Words b) {
#if defined(__AVX512BF16__)
  return Floats(_mm512_dpbf16_ps(__m512(acc), __m512bh(a), __m512bh(b)));
#else
  return acc + Floats(a & -65536) * Floats(b & -65536) + Floats(Bits(a) << 16) * Floats(Bits(b) << 16);
#endif
}

// Adding this to a float of magnitude under 2^22 leaves the nearest integer, ties to even, in its low bits.
constexpr float ROUNDER = 12582912.0f;

FREESAM_INLINE Bits nearest(Floats x) { return Bits(x + ROUNDER) - Bits(all<Floats>(ROUNDER)); }

// 2^x within 2e-7, for x up to 127. Anything under -126 counts as that, and NaN stays NaN.
FREESAM_INLINE Floats exp2(Floats x) {
  x = larger(all<Floats>(-126.0f), x);
  const Floats shifted = x + (ROUNDER + 127), f = x - (shifted - (ROUNDER + 127));
  const Floats fraction =
      ((((1.32764720e-3f * f + 9.67554133e-3f) * f + 5.55071327e-2f) * f + 2.40221197e-1f) * f +
       6.93146967e-1f) *
          f +
      1.00000007f;
  return fraction * Floats(Bits(shifted) << 23);
}

// 2^x within 1e-4, likewise, but under -60 counts as that. The AMX build's lazy softmax also passes more than
// 127, which there gives at least 2^126.
FREESAM_INLINE Floats coarse_exp2(Floats x) {
  x = larger(all<Floats>(-60.0f), x);
#ifdef __AVX512DQ__
  const Floats f = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Floats fraction = ((0.07802452f * f + 0.22606716f) * f + 0.69583354f) * f + 0.99992522f;
  return _mm512_maskz_scalef_ps(0xffff, fraction, x);
#else
#ifdef FREESAM_AMX
  x = smaller(all<Floats>(127.0f), x);
#endif
  const Floats shifted = x + (ROUNDER + 127), f = x - (shifted - (ROUNDER + 127));
  const Floats fraction = ((0.05517167f * f + 0.24261112f) * f + 0.69326099f) * f + 0.99992807f;
  return fraction * Floats(Bits(shifted) << 23);
#endif
}

}  // namespace freesam
