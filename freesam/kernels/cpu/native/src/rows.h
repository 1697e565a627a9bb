// The operations on one row of activations between two matmuls. The row stays in the cache throughout.
#pragma once

#include <cmath>

#include "simd.h"

namespace freesam {

constexpr int ROTATION = 64;

// The exact GELU. The polynomial is a minimax fit to the binary logarithm of the normal distribution's tail,
// and gives the tail within 1.6e-7.
FREESAM_INLINE Floats gelu(Floats x) {
  const Floats t = larger(all<Floats>(-8.0f), Floats(Words(x) | INT32_MIN));  // minus the magnitude
  const Floats high = ((2.50333875e-5f * t + 6.99159865e-4f) * t + 7.85379508e-3f) * t + 5.30703162e-2f;
  const Floats power = ((high * t - 0.459014053f) * t + 1.15112885f) * t - 0.999999547f;
  return larger(Floats{}, x) + t * exp2(power);
}

enum Function { NONE, GELU, TANH_GELU, QUICK_GELU, SILU };

// GELU's relatives are all x times the sigmoid of a polynomial.
FREESAM_INLINE Floats activate(Floats x, int64_t function) {
  if (function == NONE) return x;
  if (function == GELU) return gelu(x);
  Floats logit = function == QUICK_GELU ? 1.702f * x : x;
  if (function == TANH_GELU) logit = x * (1.5957691216f + 0.0713548163f * x * x);
  const Floats power = float(-M_LOG2E) * logit;
  // The limits keep out denormal numbers, which are slow.
  return x / (1.0f + exp2(larger(all<Floats>(-64.0f), smaller(all<Floats>(64.0f), power))));
}

// `to` gets x, centred and scaled to unit variance, times weight plus bias. Without a bias it is an RMSNorm.
inline void normalise(const float* x, const float* weight, const float* bias, float eps, float* to,
                      int64_t count) {
  Floats total = {}, squares = {};
  for (int64_t i = 0; i < count; i += LANES) total += load<Floats>(x + i, count - i);
  const float mean = bias ? sum(total) / count : 0;
  for (int64_t i = 0; i < count; i += LANES) {
    const Floats centred = LANE < int32_t(count - i) ? load<Floats>(x + i, count - i) - mean : Floats{};
    squares += centred * centred;
    store(to + i, centred);
  }
  const float scale = 1 / std::sqrt(sum(squares) / count + eps);
  for (int64_t i = 0; i < count; i += LANES)
    store(to + i, load<Floats>(to + i) * scale * load<Floats>(weight + i, count - i) +
                      (bias ? load<Floats>(bias + i, count - i) : Floats{}));
}

// Rotary positions on a head. `angles` has the cosine in each pair's first channel, and the sine in its
// second.
inline void turn(float* head, const float* angles, int64_t size, bool halves) {
  const int64_t half = size / 2;
  if (halves)
    for (int64_t i = 0; i < half; i += LANES) {
      auto part = [=](const float* from) { return load<Floats>(from + i, half - i); };
      const Floats first = part(head), second = part(head + half);
      const Floats cos = part(angles), sin = part(angles + half);
      store(head + i, first * cos - second * sin, half - i);
      store(head + half + i, second * cos + first * sin, half - i);
    }
  else
    for (int64_t i = 0; i < size; i += LANES) {
      const Floats y = load<Floats>(head + i, size - i), both = load<Floats>(angles + i, size - i);
      const Floats across = pick(y, y, LANE ^ 1) * pick(both, both, LANE | 1);
      store(head + i, y * pick(both, both, LANE & ~1) + ((LANE & 1) == 0 ? -across : across), size - i);
    }
}

// What happens to each head of q and k: a norm if there is a weight, then rotary positions if there are
// angles.
struct QueryKey {
  int64_t size;
  const float *weight, *bias;  // [2, size]
  float eps;
  const float* angles;  // [tokens, size]
  int64_t tokens, halves;

  // For the `row`-th row of q, k and v, each of `channels`. `work` has room for a head, up to whole vectors.
  void apply(float* qkv, int64_t channels, int64_t row, float* work) const {
    for (int64_t at = 0; at < 2 * channels; at += size) {
      if (weight) {
        const int64_t own = at < channels ? 0 : size;
        normalise(qkv + at, weight + own, bias ? bias + own : nullptr, eps, work, size);
        std::memcpy(qkv + at, work, size * sizeof(float));
      }
      if (angles) turn(qkv + at, angles + row % tokens * size, size, halves);
    }
  }
};

// 64 channels times the regular Hadamard matrix, which is the third Kronecker power of the 4 x 4 matrix that
// takes x[i] to sum(x) / 2 - x[3 - i].
FREESAM_INLINE void rotate(Floats (&x)[ROTATION / LANES]) {
  constexpr int COUNT = ROTATION / LANES;
  FREESAM_UNROLL for (int step = 1; step < ROTATION; step *= 4) {
    // The channels whose index differs by these bits: in other lanes, other vectors, or both.
    auto across = [](const Floats* y, int i, int bits) {
      const Floats other = y[i ^ bits / LANES];
      return pick(other, other, LANE ^ bits % LANES);
    };
    Floats mirror[COUNT], pairs[COUNT];
    FREESAM_UNROLL for (int i = 0; i < COUNT; i++) mirror[i] = across(x, i, 3 * step),
                                                   pairs[i] = x[i] + mirror[i];
    FREESAM_UNROLL for (int i = 0; i < COUNT; i++) x[i] =
        (pairs[i] + across(pairs, i, step)) * 0.5f - mirror[i];
  }
}

// Smooth, rotate and round x, and give its scale. `work`, which may be x, and `out` have the padded width.
inline float quantize(const float* x, const float* gain, const float* offset, float* work,
                      int8_t* __restrict out, int64_t count) {
  const int64_t width = round_up(count, ROTATION);
  Words peaks = {};
  for (int64_t first = 0; first < width; first += ROTATION) {
    Floats block[ROTATION / LANES];
    auto fill = [&](int64_t left) {
      FREESAM_UNROLL for (int i = 0; i < ROTATION; i += LANES) {
        auto part = [=](const float* from) { return load<Floats>(from + first + i, left - i); };
        block[i / LANES] = part(x) * part(gain) + part(offset);
      }
    };
    count - first >= ROTATION ? fill(ROTATION) : fill(count - first);
    rotate(block);
    FREESAM_UNROLL for (int i = 0; i < ROTATION; i += LANES) {
      store(work + first + i, block[i / LANES]);
      peaks = larger(peaks, magnitude(block[i / LANES]));  // so NaN reaches the scale
    }
  }
  const float peak = largest(peaks), factor = 127 / larger(peak, 1e-30f);
  for (int64_t i = 0; i < width; i++) {
    const float shifted = work[i] * factor + ROUNDER;
    out[i] = int8_t(load<int32_t>(&shifted));
  }
  return peak / 127;
}

}  // namespace freesam
