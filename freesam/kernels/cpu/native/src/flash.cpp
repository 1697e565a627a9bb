// The C interface to attention. All arrays are fp32. A null workspace asks for its size in bytes.
#include "flash.h"

#include <omp.h>

using namespace freesam;

namespace {

// kind: 0 multiplies in fp32, 1 in int16, and 2 in bf16 if this build can, else in fp32.
template <class Run>
int64_t with_kind(int64_t kind, Run run) {
#ifdef FREESAM_BF16
  if (kind == 2) return run(Bf16{});
#endif
  return kind == 1 ? run(Int16{}) : run(Fp32{});
}

// Each thread makes its own worker(arena), and calls it for runs of tiles with (group, tile, whether the
// group is new to this thread). So a head's keys are rarely packed twice.
template <class Make>
int64_t distribute(int64_t groups, int64_t tiles, int64_t threads, char* workspace, Make worker) {
  Arena measure{nullptr};
  worker(measure);
  if (!workspace) return threads * measure.used;
  const int64_t items = groups * tiles, run = larger<int64_t>(1, items / (4 * threads));
#pragma omp parallel num_threads(threads)
  {
    Arena arena{workspace + omp_get_thread_num() * measure.used};
    auto work = worker(arena);
    int64_t packed = -1;
#pragma omp for schedule(dynamic, run) nowait
    for (int64_t item = 0; item < items; item++) {
      work(item / tiles, item % tiles, item / tiles != packed);
      packed = item / tiles;
    }
  }
  return 0;
}

// An array [batch, heads, tokens, channels] whose channels are adjacent.
struct Strided {
  float* data;
  const int64_t* strides;
  float* at(int64_t batch, int64_t head, int64_t token) const {
    return data + batch * strides[0] + head * strides[1] + token * strides[2];
  }
};

}  // namespace

// strides: three each for q, k, v, by_row, by_column and out. Without a bias, height and width are 0.
FREESAM_API freesam_attention(float* q, float* k, float* v, float* by_row, float* by_column, float* out,
                              float* lse, const int64_t* strides, int64_t batch, int64_t heads, int64_t n,
                              int64_t count, int64_t size, int64_t height, int64_t width, float scale,
                              int64_t causal, int64_t kind, int64_t threads, char* workspace) {
  const Strided queries{q, strides}, keys{k, strides + 3}, values{v, strides + 6}, rows{by_row, strides + 9},
      columns{by_column, strides + 12}, results{out, strides + 15};
  return with_kind(kind, [&](auto chosen) {
    return distribute(batch * heads, round_up(n, QUERIES) / QUERIES, threads, workspace, [&](Arena& arena) {
      return [&, head = Head<decltype(chosen)>(arena, size, count, height, width)](
                 int64_t group, int64_t tile, bool fresh) mutable {
        const int64_t b = group / heads, h = group % heads, first = tile * QUERIES;
        auto token = [&](int lane) { return smaller(first + lane, n - 1); };
        if (fresh)
          head.set_keys([&](int64_t i) { return keys.at(b, h, i); },
                        [&](int64_t i) { return values.at(b, h, i); });
        head.set_queries([&](int lane) { return queries.at(b, h, token(lane)); });
        for (int lane = 0; width && lane < QUERIES; lane++)
          for (int64_t i = 0; i < height + width; i++)
            head.terms[i * QUERIES + lane] =
                i < height ? rows.at(b, h, token(lane))[i] : columns.at(b, h, token(lane))[i - height];
        float tile_lse[QUERIES];
        head.attend(scale, causal ? first : -1, tile_lse);
        for (int lane = 0; lane < QUERIES && first + lane < n; lane++) {
          float* to = results.at(b, h, first + lane);
          for (int64_t i = 0; i < size; i++) to[i] = head.acc[i * QUERIES + lane];
          lse[group * n + first + lane] = tile_lse[lane];
        }
      };
    });
  });
}

// qkv [batch, H, W, 3, heads, size] to out [batch, H, W, heads, size], in windows of height x width.
// tables [2 height - 1 + 2 width - 1, size] holds the rows' relative positions and then the columns'.
FREESAM_API freesam_grid_attention(const float* qkv, const float* tables, const float* value_bias, float* out,
                                   int64_t batch, int64_t H, int64_t W, int64_t heads, int64_t size,
                                   int64_t height, int64_t width, float scale, int64_t kind, int64_t threads,
                                   char* workspace) {
  const int64_t down = round_up(H, height) / height, across = round_up(W, width) / width;
  const int64_t offsets = 2 * (height + width - 1),
                tiles = round_up(smaller(H, height) * smaller(W, width), QUERIES) / QUERIES;
  return with_kind(kind, [&](auto chosen) {
    return distribute(batch * down * across * heads, tiles, threads, workspace, [&](Arena& arena) {
      Head<decltype(chosen)> head(arena, size, height * width, height, width);
      const Rows table = arena.rows(round_up(offsets, ROWS), head.words);
      float* by_offset = arena.take<float>(round_up(offsets, ROWS) * QUERIES);
      if (arena.base) head.pack_vectors(table, offsets, [&](int64_t i) { return tables + i * size; });
      return [&, head, table, by_offset](int64_t group, int64_t tile, bool fresh) mutable {
        const int64_t h = group % heads, window = group / heads, image = window / (down * across);
        const int64_t top = window / across % down * height, left = window % across * width;
        const int64_t tall = smaller(height, H - top), wide = smaller(width, W - left),
                      first = tile * QUERIES;
        auto token = [&](int64_t y, int64_t x) { return (image * H + top + y) * W + left + x; };
        auto vector = [&](int part, int64_t y, int64_t x) {  // padding is zeros
          return y < tall && x < wide ? qkv + ((token(y, x) * 3 + part) * heads + h) * size : nullptr;
        };
        if (fresh)
          head.set_keys([&](int64_t i) { return vector(1, i / width, i % width); },
                        [&](int64_t i) { return vector(2, i / width, i % width); });
        if (first >= tall * wide) return;
        int64_t ys[QUERIES], xs[QUERIES];
        for (int lane = 0; lane < QUERIES; lane++) {
          const int64_t query = smaller(first + lane, tall * wide - 1);
          ys[lane] = query / wide, xs[lane] = query % wide;
        }
        head.set_queries([&](int lane) { return vector(0, ys[lane], xs[lane]); });
        head.score(table, offsets, by_offset);
        for (int lane = 0; lane < QUERIES; lane++) {
          const float* rows = by_offset + (ys[lane] + height - 1) * QUERIES + lane;
          const float* columns = by_offset + (2 * height - 1 + xs[lane] + width - 1) * QUERIES + lane;
          for (int64_t i = 0; i < height; i++) head.terms[i * QUERIES + lane] = rows[-i * QUERIES];
          for (int64_t i = 0; i < width; i++)
            head.terms[(height + i) * QUERIES + lane] = columns[-i * QUERIES];
        }
        head.attend(scale, -1, nullptr);
        for (int lane = 0; lane < QUERIES && first + lane < tall * wide; lane++) {
          float* to = out + (token(ys[lane], xs[lane]) * heads + h) * size;
          for (int64_t i = 0; i < size; i++) to[i] = head.acc[i * QUERIES + lane] + value_bias[h * size + i];
        }
      };
    });
  });
}
