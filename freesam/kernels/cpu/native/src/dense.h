// A float layer with narrow rows, for a block of tokens that stays in the cache from its input to its output.
#pragma once

#include "rows.h"
#include "tiles.h"

namespace freesam {

constexpr int TOKENS = 64;  // in a block

// `norm(x) @ weight.T + bias` for weight [n, k]. The norm's weight, and the bias, may be null.
struct Layer {
  const float *weight, *bias;
  int64_t n, k;
  const float *norm_weight = nullptr, *norm_bias = nullptr;
  float eps = 0;
};

// One thread's part in a layer. The packed matrix is shared: all threads must construct this together.
template <class Kind>
struct Dense : Layer {
  int64_t words = round_up(k, Kind::DEPTH) / Kind::CHANNELS, panels = round_up(n, QUERIES) / QUERIES;
  int64_t pitch = round_up(n, 32) + 16;  // between the rows of y; an odd number of cache lines
  float limit = limit_for(words * Kind::CHANNELS);
  Columns* matrix;
  float* biases;
  Rows rows;
  float *normed, *tile, *y;

  Dense(Arena& shared, Arena& own, const Layer& layer)
      : Layer(layer),
        matrix(shared.take<Columns>(panels)),
        biases(shared.take<float>(panels * QUERIES)),
        rows(own, TOKENS, round_up(words, 16) | 16),
        normed(own.take<float>(round_up(k, LANES))),
        tile(own.take<float>(TOKENS * QUERIES)),
        y(own.take<float>(TOKENS * pitch)) {
    int32_t* packed = shared.take<int32_t>(panels * words * QUERIES);
    if (!shared.base) return;
#pragma omp for schedule(static)
    for (int64_t panel = 0; panel < panels; panel++) {
      for (int64_t lane = 0, at = panel * QUERIES; lane < QUERIES; lane++, at++) {
        pack_row<Kind>(at < n ? weight + at * k : nullptr, at < n ? k : 0, limit, rows, lane, words);
        biases[at] = bias && at < n ? bias[at] : 0;
      }
      matrix[panel].words = packed + panel * words * QUERIES;
      to_columns<Kind>(rows, QUERIES, words, matrix[panel]);
    }
  }

  // Fills `count` rows of y from the rows that input(i) gives.
  template <class Input>
  void run(int64_t count, Input input) {
    const int64_t whole = round_up(count, Kind::ROWS);
    for (int64_t row = 0; row < whole; row++) {
      const float* x = row < count ? input(row) : nullptr;
      if (x && norm_weight) normalise(x, norm_weight, norm_bias, eps, normed, k), x = normed;
      pack_row<Kind>(x, x ? k : 0, limit, rows, row, words);
    }
    for (int64_t panel = 0; panel < panels; panel++) {
      const Columns columns = matrix[panel];
      const float* added = biases + panel * QUERIES;
      float* to = y + panel * QUERIES;
      if constexpr (Kind::AMX) {
        for (int64_t row = 0; row < whole; row += Kind::ROWS)
          amx_block(rows.words + row * rows.pitch, rows.pitch, columns.words, words, added, 0,
                    to + row * pitch, pitch);
      } else {
        multiply<Kind>(rows, 0, whole, columns, words, tile);
        const Floats terms[2] = {load<Floats>(added), load<Floats>(added + LANES)};
        const float *from = tile, *scales = rows.scales;
        for (int64_t row = 0, line = pitch; row < count; row++, to += line)
          FREESAM_UNROLL for (int half = 0; half < 2; half++, from += LANES) {
            store(to + half * LANES,
                  scaled_at<Kind>(from, scales + row) * columns.scales[half] + terms[half]);
          }
      }
    }
  }

  // out [count, n] = y + residual, which may be null.
  void write(int64_t count, const float* residual, float* out) const {
    const int64_t width = n;
    for (int64_t row = 0; row < count; row++) {
      const float* from = y + row * pitch;
      for (int64_t i = 0, at = row * width; i < width; i += LANES, at += LANES) {
        const Floats added = residual ? load<Floats>(residual + at, width - i) : Floats{};
        store(out + at, load<Floats>(from + i) + added, width - i);
      }
    }
  }
};

}  // namespace freesam
