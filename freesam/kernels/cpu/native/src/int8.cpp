// The C interface to quantization and int8 matmuls. Arrays are contiguous, sizes are positive, and an
// optional operand is null when absent. Nothing is allocated here.
#include <sys/syscall.h>
#include <unistd.h>

#include "matmul.h"
#include "rows.h"

using namespace freesam;

namespace {

struct Dequantization {
  const float *row_scales, *column_scales, *bias;

  // LANES values of a row, from column `at` on, of which `count` exist.
  FREESAM_INLINE Floats operator()(const int32_t* acc, int64_t row, int64_t at, int64_t count) const {
    const Floats y = __builtin_convertvector(load<Words>(acc + at, count), Floats) *
                     load<Floats>(column_scales + at, count) * row_scales[row];
    return bias ? y + load<Floats>(bias + at, count) : y;
  }

  // The same after the activation, for a result of `width` columns. If gated, the row has twice as many.
  FREESAM_INLINE Floats activated(const int32_t* acc, int64_t row, int64_t at, int64_t width,
                                  int64_t function, bool gated) const {
    const Floats y = activate((*this)(acc, row, at, width - at), function);
    return gated ? y * (*this)(acc, row, width + at, width - at) : y;
  }
};

}  // namespace

FREESAM_API freesam_interface() { return 3; }

// Whether this process may use the build's instructions. Linux gives AMX only to a process that asks.
FREESAM_API freesam_permitted() {
#ifdef __AMX_TILE__
  constexpr int ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
  return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
#else
  return 1;
#endif
}

// x [rows, channels] to values [rows, padded channels] and scales [rows]. work: [threads, padded channels].
FREESAM_API freesam_quantize(const float* x, const float* norm_weight, const float* norm_bias,
                             const float* gain, const float* offset, float eps, int8_t* values, float* scales,
                             float* work, int64_t rows, int64_t channels, int64_t threads) {
  const int64_t width = round_up(channels, ROTATION);
#pragma omp parallel for num_threads(threads) schedule(static) if (rows > 1)
  for (int64_t row = 0; row < rows; row++) {
    float* own = work + omp_get_thread_num() * width;
    const float* source = x + row * channels;
    if (norm_weight) normalise(source, norm_weight, norm_bias, eps, own, channels), source = own;
    scales[row] = quantize(source, gain, offset, own, values + row * width, channels);
  }
  return 0;
}

// The bytes of workspace that each matmul below needs.
FREESAM_API freesam_product_workspace(int64_t m, int64_t n, int64_t k, int64_t threads) {
  return multiply({m, n, k, threads}, nullptr, nullptr, nullptr, [](int64_t, int32_t*) {});
}

FREESAM_API freesam_int8_product(const int8_t* a, const int8_t* b, int64_t m, int64_t n, int64_t k,
                                 int64_t threads, char* workspace, int32_t* out) {
  multiply({m, n, k, threads}, a, b, workspace,
           [=](int64_t row, int32_t* acc) { std::memcpy(out + row * n, acc, 4 * n); });
  return 0;
}

// With a `head` size, the result is q, k and v, and the arguments from there to `halves` are a QueryKey.
FREESAM_API freesam_linear(const int8_t* a, const int8_t* b, int64_t m, int64_t n, int64_t k, int64_t threads,
                           char* workspace, const float* row_scales, const float* column_scales,
                           const float* bias, int64_t function, int64_t gated, const float* residual,
                           int64_t head, const float* norm_weight, const float* norm_bias, float eps,
                           const float* angles, int64_t tokens, int64_t halves, float* out) {
  const Dequantization values{row_scales, column_scales, bias};
  const QueryKey query_key{head, norm_weight, norm_bias, eps, angles, tokens, halves};
  const int64_t width = gated ? n / 2 : n;
  multiply({m, n, k, threads}, a, b, workspace, [=](int64_t row, int32_t* acc) {
    for (int64_t at = 0; at < width; at += LANES) {
      Floats y = values.activated(acc, row, at, width, function, gated);
      if (residual) y += load<Floats>(residual + row * width + at, width - at);
      store(out + row * width + at, y, width - at);
    }
    if (head) query_key.apply(out + row * width, width / 3, row, reinterpret_cast<float*>(acc));
  });
  return 0;
}

// The matmul's activation, quantized for the next one: out [m, padded width] and out_scales [m].
FREESAM_API freesam_linear_quantize(const int8_t* a, const int8_t* b, int64_t m, int64_t n, int64_t k,
                                    int64_t threads, char* workspace, const float* row_scales,
                                    const float* column_scales, const float* bias, int64_t function,
                                    int64_t gated, const float* gain, const float* offset, int8_t* out,
                                    float* out_scales) {
  const Dequantization values{row_scales, column_scales, bias};
  const int64_t width = gated ? n / 2 : n;
  multiply({m, n, k, threads}, a, b, workspace, [=](int64_t row, int32_t* acc) {
    for (int64_t at = 0; at < width; at += LANES)
      store(acc + at, values.activated(acc, row, at, width, function, gated), width - at);
    float* y = reinterpret_cast<float*>(acc);
    out_scales[row] = quantize(y, gain, offset, y, out + row * round_up(width, ROTATION), width);
  });
  return 0;
}
