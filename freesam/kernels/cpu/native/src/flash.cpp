// The C interface to attention. All arrays are fp32. A null workspace asks for its size in bytes.
#include "windows.h"

using namespace freesam;

namespace {

constexpr int64_t MANY_KEYS = 1024;  // over which the errors of rounding to bytes average out

// kind: 0 multiplies in fp32, 1 as `Rounded`, and 2 in bf16 if this build can, else in fp32.
template <class Rounded, class Run>
int64_t with_kind(int64_t kind, Run run) {
#ifdef FREESAM_BF16
  if (kind == 2) return run(Bf16{});
#endif
  return kind == 1 ? run(Rounded{}) : run(Fp32{});
}

// Each thread makes its own worker(arena), and calls it for runs of tiles with (group, tile, whether the
// group is new to this thread). So a head's keys are rarely packed twice.
template <class Make>
int64_t distribute(int64_t groups, int64_t tiles, int64_t threads, char* workspace, Make worker) {
  const int64_t items = groups * tiles, run = smaller(tiles, larger<int64_t>(1, items / (4 * threads)));
  return in_parallel(threads, workspace, [&](Arena&, Arena& own) {
    auto work = worker(own);
    if (!own.base) return;
    const AmxScope tiles_in_use;
    int64_t packed = -1;
#pragma omp for schedule(dynamic, run) nowait
    for (int64_t item = 0; item < items; item++) {
      work(item / tiles, item % tiles, item / tiles != packed);
      packed = item / tiles;
    }
  });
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
  return with_kind<Int16>(kind, [&](auto chosen) {
    return distribute(batch * heads, round_up(n, QUERIES) / QUERIES, threads, workspace, [&](Arena& arena) {
      return [&, head = Head<decltype(chosen)>(arena, size, count, height, width, scale)](
                 int64_t group, int64_t tile, bool fresh) mutable {
        const int64_t b = group / heads, h = group % heads, first = tile * QUERIES;
        const int64_t lanes = smaller<int64_t>(QUERIES, n - first);
        auto token = [&](int lane) { return smaller(first + lane, n - 1); };
        if (fresh)
          head.set_keys([&](int64_t i) { return keys.at(b, h, i); },
                        [&](int64_t i) { return values.at(b, h, i); });
        head.set_queries(lanes, [&](int lane) { return queries.at(b, h, token(lane)); });
        for (int lane = 0; width && lane < QUERIES; lane++)
          for (int64_t i = 0; i < height + width; i++)
            head.terms[i * QUERIES + lane] =
                i < height ? rows.at(b, h, token(lane))[i] : columns.at(b, h, token(lane))[i - height];
        float tile_lse[QUERIES];
        head.attend(causal ? first : -1, tile_lse);
        const float* output = head.output(lanes);
        for (int lane = 0; lane < lanes; lane++) {
          std::memcpy(results.at(b, h, first + lane), output + lane * head.line, 4 * size);
          lse[group * n + first + lane] = tile_lse[lane];
        }
      };
    });
  });
}

// qkv [batch, H, W, 3, heads, size] to out [batch, H, W, heads, size], in windows of height x width.
// tables [2 height - 1 + 2 width - 1, size] holds the rows' relative positions and then the columns', or is
// null. A step of 2 pools the queries, and halves out's H and W. Pooling takes no tables. With VNNI, kind 1
// multiplies in 8 bits if a window has MANY_KEYS, unless AMX can take it.
FREESAM_API freesam_grid_attention(const float* qkv, const float* tables, const float* value_bias, float* out,
                                   int64_t batch, int64_t H, int64_t W, int64_t heads, int64_t size,
                                   int64_t height, int64_t width, int64_t step, float scale, int64_t kind,
                                   int64_t threads, char* workspace) {
  const int64_t down = round_up(H, height) / height, across = round_up(W, width) / width,
                channels = heads * size;
  const int64_t tiles = round_up(smaller(H, height) * smaller(W, width) / (step * step), QUERIES) / QUERIES;
  auto run = [&](auto chosen) {
    return distribute(batch * down * across * heads, tiles, threads, workspace, [&](Arena& arena) {
      return [&, windows = Windows<decltype(chosen)>(arena, heads, size, height, width, step, scale, tables)](
                 int64_t group, int64_t tile, bool fresh) mutable {
        const int64_t h = group % heads, index = group / heads, image = index / (down * across);
        const int64_t top = index / across % down * height, left = index % across * width,
                      row = image * H + top;
        const Window window{qkv + (row * W + left) * 3 * channels,
                            3 * channels,
                            W * 3 * channels,
                            out + (row / step * W + left) / step * channels,
                            W / step * channels,
                            smaller(height, H - top),
                            smaller(width, W - left)};
        if (fresh) windows.set_keys(window, h);
        windows.attend(window, h, tile * QUERIES, value_bias);
      };
    });
  };
#ifdef FREESAM_VNNI
  if (kind == 1 && height * width >= MANY_KEYS && (tables || !HAS_AMX)) return run(Int8{});
#endif
  return tables ? with_kind<Int16>(kind, run) : with_kind<Fastest>(kind, run);
}
