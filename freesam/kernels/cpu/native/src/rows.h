// The operations on one row of activations between two matmuls. The row stays in the cache throughout.
#pragma once

#include <cmath>

#include "simd.h"

namespace freesam {

constexpr int ROTATION = 64;

// The exact GELU, with erfc by formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
FREESAM_INLINE Floats gelu(Floats x) {
  const Floats size = Floats(Words(x) & INT32_MAX), t = 1.0f / (1.0f + 0.3275911f * float(M_SQRT1_2) * size);
  const Floats series =
      ((((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f) * t;
  const Floats half_tail = 0.5f * series * exp2(larger(all<Floats>(-64.0f), float(-0.5 * M_LOG2E) * x * x));
  return larger(Floats{}, x) - size * half_tail;
}

// `to` gets x, centred and scaled to unit variance, times weight plus bias.
inline void normalise(const float* x, const float* weight, const float* bias, float eps, float* to,
                      int64_t count) {
  Floats total = {}, squares = {}, lane = {};
  for (int i = 0; i < LANES; i++) lane[i] = i;
  for (int64_t i = 0; i < count; i += LANES) total += load<Floats>(x + i, count - i);
  const float mean = sum(total) / count;
  for (int64_t i = 0; i < count; i += LANES) {
    const Floats centred = lane < float(count - i) ? load<Floats>(x + i, count - i) - mean : Floats{};
    squares += centred * centred;
    store(to + i, centred);
  }
  const float scale = 1 / std::sqrt(sum(squares) / count + eps);
  for (int64_t i = 0; i < count; i += LANES)
    store(to + i, load<Floats>(to + i) * scale * load<Floats>(weight + i, count - i) +
                      load<Floats>(bias + i, count - i));
}

// 64 channels times the regular Hadamard matrix, which is the third Kronecker power of the 4 x 4 matrix that
// takes x[i] to sum(x) / 2 - x[3 - i].
FREESAM_INLINE void rotate(float* block) {
  using Four = Vector<float, 4>;
  Four x[16];
  FREESAM_UNROLL for (int i = 0; i < 16; i++) {
    const Four own = load<Four>(block + 4 * i), mirror = Four(_mm_permute_ps(own, 0x1b)),
               pairs = own + mirror;
    x[i] = (pairs + Four(_mm_permute_ps(pairs, 0xb1))) * 0.5f - mirror;
  }
  auto mix = [](Four* y, int step) {
    const Four a = y[0], b = y[step], c = y[2 * step], d = y[3 * step], half = (a + b + (c + d)) * 0.5f;
    y[0] = half - d, y[step] = half - c, y[2 * step] = half - b, y[3 * step] = half - a;
  };
  FREESAM_UNROLL for (int i = 0; i < 4; i++) mix(x + 4 * i, 1);
  FREESAM_UNROLL for (int i = 0; i < 4; i++) mix(x + i, 4);
  FREESAM_UNROLL for (int i = 0; i < 16; i++) store(block + 4 * i, x[i]);
}

// Smooth, rotate and round x, and give its scale. `work`, which may be x, and `out` have the padded width.
inline float quantize(const float* x, const float* gain, const float* offset, float* work,
                      int8_t* __restrict out, int64_t count) {
  const int64_t width = round_up(count, ROTATION);
  int64_t i = 0;
  for (; i < count; i += LANES)
    store(work + i, load<Floats>(x + i, count - i) * load<Floats>(gain + i, count - i) +
                        load<Floats>(offset + i, count - i));
  for (; i < width; i += LANES) store(work + i, Floats{});
  for (i = 0; i < width; i += ROTATION) rotate(work + i);
  Words peaks = {};  // as integers, among which NaN is the largest and so reaches the scale
  for (i = 0; i < width; i += LANES) peaks = larger(peaks, load<Words>(work + i) & INT32_MAX);
  int32_t bits = 0;
  for (int lane = 0; lane < LANES; lane++) bits = larger(bits, peaks[lane]);
  const float peak = load<float>(&bits), factor = 127 / larger(peak, 1e-30f);
  for (i = 0; i < width; i++) {
    const float shifted = work[i] * factor + ROUNDER;
    out[i] = int8_t(load<int32_t>(&shifted));
  }
  return peak / 127;
}

}  // namespace freesam
