// An fp32 matmul with a fixed accumulation order on any number of threads, which BLAS does not promise.
#include "simd.h"

using namespace freesam;

namespace {

constexpr int ROWS = 6, COLUMNS = 2 * LANES, DEPTH = 256, BLOCK = 16 * ROWS;

// `rows` rows of a times a packed panel, added to `columns` columns of out unless `first`.
__attribute__((noinline)) void multiply_tile(const float* a, int64_t down, int64_t across, int64_t rows,
                                             const float* panel, int64_t depth, bool first, float* out,
                                             int64_t pitch, int64_t columns) {
  Floats acc[ROWS][2];
  const float* left[ROWS];
  FREESAM_UNROLL for (int i = 0; i < ROWS; i++) {
    acc[i][0] = acc[i][1] = Floats{};
    left[i] = a + smaller<int64_t>(i, rows - 1) * down;
  }
  int64_t at = 0;
  const float* end = panel + depth * COLUMNS;
  do {
    const Floats low = load<Floats>(panel), high = load<Floats>(panel + LANES);
    FREESAM_UNROLL for (int i = 0; i < ROWS; i++) {
      acc[i][0] += left[i][at] * low;
      acc[i][1] += left[i][at] * high;
    }
    at += across, panel += COLUMNS;
  } while (panel < end);
  float done[ROWS][COLUMNS];
  FREESAM_UNROLL for (int i = 0; i < 2 * ROWS; i++) store(done[i / 2] + i % 2 * LANES, acc[i / 2][i % 2]);
  for (int64_t i = 0; i < rows; i++)
    for (int64_t j = 0; j < columns; j += LANES) {
      float* to = out + i * pitch + j;
      const Floats y = load<Floats>(done[i] + j);
      store(to, first ? y : y + load<Floats>(to, columns - j), columns - j);
    }
}

}  // namespace

// out [m, n] = a [m, k], with the given strides, times b [k, n].
FREESAM_API freesam_float_product(const float* a, int64_t down, int64_t across, const float* b, float* out,
                                  int64_t m, int64_t n, int64_t k, int64_t threads) {
#pragma omp parallel for collapse(2) num_threads(threads) schedule(static) if (m * n * k > 1 << 18)
  for (int64_t top = 0; top < m; top += BLOCK)
    for (int64_t column = 0; column < n; column += COLUMNS) {
      alignas(64) float panel[DEPTH * COLUMNS];
      const int64_t columns = smaller<int64_t>(COLUMNS, n - column);
      for (int64_t start = 0; start < k; start += DEPTH) {
        const int64_t depth = smaller<int64_t>(DEPTH, k - start);
        for (int64_t i = 0; i < depth; i++)
          for (int j = 0; j < COLUMNS; j += LANES) {
            const float* from = b + (start + i) * n + column;
            store(panel + i * COLUMNS + j, j < columns ? load<Floats>(from + j, columns - j) : Floats{});
          }
        for (int64_t row = top; row < smaller(top + BLOCK, m); row += ROWS)
          multiply_tile(a + row * down + start * across, down, across, smaller<int64_t>(ROWS, m - row), panel,
                        depth, start == 0, out + row * n + column, n, columns);
      }
    }
  return 0;
}
