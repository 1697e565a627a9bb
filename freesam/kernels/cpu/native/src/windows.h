// Attention inside one window of a grid, read in place: with relative positions, pooled queries, or neither.
#pragma once

#include "flash.h"

namespace freesam {

// Where a window is. Its tokens beyond `tall` and `wide` are padding, whose keys and values are zeros.
struct Window {
  const float* qkv;      // of its first token
  int64_t across, down;  // from one token's to the next
  float* out;
  int64_t out_down, tall, wide;
};

template <class Kind>
struct Windows {
  // A term's rounding error is the same for a whole row of keys, and would not average out.
  using Terms = std::conditional_t<IS_INT8<Kind>, Int16, Kind>;

  int64_t heads, size, height, width, step;  // the queries are the maxima of step x step patches
  int64_t offsets;                           // rows of the position tables
  Head<Kind> head;
  Scorer<Terms> table;
  float *by_offset, *pooled;

  Windows(Arena& arena, int64_t heads, int64_t size, int64_t height, int64_t width, int64_t step, float scale,
          const float* tables = nullptr)
      : heads(heads),
        size(size),
        height(height),
        width(width),
        step(step),
        offsets(tables ? 2 * (height + width - 1) : 0),
        head(arena, size, height * width, tables ? height : 0, tables ? width : 0, scale),
        table(arena, size, offsets),
        by_offset(arena.take<float>(round_up(offsets, Kind::ROWS) * QUERIES)),
        pooled(arena.take<float>(head.line)) {
    if (arena.base) table.set_vectors(offsets, [&](int64_t i) { return tables + i * size; });
  }

  void set_keys(const Window& window, int64_t h) {
    auto part = [&](int which) {
      return [&, first = window.qkv + (which * heads + h) * size](uint32_t i) {
        const int64_t y = i / uint32_t(width), x = i % uint32_t(width);
        if (y + 1 < window.tall && x < window.wide)
          prefetch(first + (y + 1) * window.down + x * window.across, size);
        return y < window.tall && x < window.wide ? first + y * window.down + x * window.across : nullptr;
      };
    };
    head.set_keys(part(1), part(2));
  }

  // The tile of queries from `first` on, if the window has that many. value_bias may be null.
  void attend(const Window& window, int64_t h, int64_t first, const float* value_bias) {
    const int64_t wide = window.wide / step,
                  lanes = smaller<int64_t>(QUERIES, window.tall / step * wide - first);
    if (lanes <= 0) return;
    int64_t ys[QUERIES], xs[QUERIES];
    for (int64_t lane = 0, y = first / wide, x = first % wide; lane < QUERIES; lane++) {
      ys[lane] = y, xs[lane] = x;
      if (lane + 1 < lanes && ++x == wide) x = 0, y++;
    }
    const int64_t ahead = round_up(QUERIES, wide) / wide;  // rows, to queries of a later tile
    auto result = [&](int lane) {
      return window.out + ys[lane] * window.out_down + (xs[lane] * heads + h) * size;
    };
    auto query = [&](int lane) {
      const float* q = window.qkv + step * (ys[lane] * window.down + xs[lane] * window.across) + h * size;
      prefetch(result(lane), size);
      if (step * (ys[lane] + ahead) < window.tall) prefetch(q + step * ahead * window.down, size);
      if (step == 1) return q;
      for (int64_t i = 0; i < size; i += LANES)
        store(pooled + i, largest_of_four(q + i, window.across, window.down, size - i));
      return static_cast<const float*>(pooled);
    };
    head.set_queries(lanes, query);
    if (offsets) {
      if constexpr (std::is_same_v<Terms, Kind>) {
        table.queries = head.keys.queries;
      } else {
        table.set_queries(lanes, query);
      }
      set_terms(ys, xs);
    }
    head.attend(-1, nullptr);
    const float* output = head.output(lanes);
    for (int lane = 0; lane < lanes; lane++, output += head.line) {
      float* to = result(lane);
      for (int64_t i = 0, count = size; i < count; i += LANES) {
        const Floats bias = value_bias ? load<Floats>(value_bias + h * count + i, count - i) : Floats{};
        store(to + i, load<Floats>(output + i) + bias, count - i);
      }
    }
  }

 private:
  void set_terms(const int64_t* ys, const int64_t* xs) {
    table.score(0, offsets, by_offset);
    for (int64_t i = 0; i < 2 * offsets; i++) {
      float* at = by_offset + i * LANES;
      store(at, scaled_at<Terms>(at, table.vectors.scales + i / 2) * table.queries.scales[i % 2]);
    }
    for (int lane = 0; lane < QUERIES; lane++) {
      const float* rows = by_offset + (ys[lane] + height - 1) * QUERIES + lane;
      const float* columns = by_offset + (2 * height - 1 + xs[lane] + width - 1) * QUERIES + lane;
      for (int64_t i = 0; i < height; i++) head.terms[i * QUERIES + lane] = rows[-i * QUERIES];
      for (int64_t i = 0; i < width; i++) head.terms[(height + i) * QUERIES + lane] = columns[-i * QUERIES];
    }
  }
};

}  // namespace freesam
