// The C interface to float layers with narrow rows. All arrays are fp32 and contiguous, and an optional one
// is null when absent. Only the stem multiplies in fp32. A null workspace asks for its size in bytes.
#include "dense.h"
#include "windows.h"

using namespace freesam;

namespace {

constexpr int PATCH = 8;  // the side of a square of TOKENS

// Each thread makes its own worker(shared arena, own arena), and calls it with the indexes of some blocks.
template <class Make>
int64_t for_blocks(int64_t blocks, int64_t threads, char* workspace, Make worker) {
  return in_parallel(threads, workspace, [&](Arena& shared, Arena& own) {
    auto work = worker(shared, own);
    if (!shared.base) return;
    const AmxScope tiles_in_use;
#pragma omp for schedule(dynamic, larger<int64_t>(1, blocks / (16 * threads))) nowait
    for (int64_t block = 0; block < blocks; block++) work(block);
  });
}

int64_t blocks_of(int64_t tokens) { return round_up(tokens, TOKENS) / TOKENS; }

}  // namespace

// out [m, n] = norm(x [m, k]) @ weight.T + bias + residual. With a pooled_width, x is lines of that many
// tokens, and out [m / 4, n] has the maximum of each 2 x 2 patch, without a residual.
FREESAM_API freesam_narrow_linear(const float* x, const float* norm_weight, const float* norm_bias, float eps,
                                  const float* weight, const float* bias, const float* residual, float* out,
                                  int64_t m, int64_t n, int64_t k, int64_t pooled_width, int64_t threads,
                                  char* workspace) {
  const Layer layer{weight, bias, n, k, norm_weight, norm_bias, eps};
  return for_blocks(blocks_of(m), threads, workspace, [&](Arena& shared, Arena& own) {
    return [&, dense = Dense<Fastest>(shared, own, layer)](int64_t block) mutable {
      const int64_t first = block * TOKENS, count = smaller<int64_t>(TOKENS, m - first);
      if (!pooled_width) {
        dense.run(count, [&](int64_t row) { return x + (first + row) * k; });
        return dense.write(count, residual ? residual + first * n : nullptr, out + first * n);
      }
      dense.run(count, [&](int64_t row) {  // a patch's tokens are adjacent rows
        const int64_t patch = (first + row) / 4, line = patch / (pooled_width / 2);
        return x + ((line + row / 2 % 2) * pooled_width + 2 * patch + row % 2) * k;
      });
      for (int64_t row = 0; row < count; row += 4)
        for (int64_t i = 0; i < n; i += LANES)
          store(out + (first + row) / 4 * n + i,
                largest_of_four(dense.y + row * dense.pitch + i, dense.pitch, 2 * dense.pitch, LANES), n - i);
    };
  });
}

// out [m, k] = x + gelu(norm(x) @ first.T + first_bias) @ second.T + bias, for first [hidden, k].
FREESAM_API freesam_mlp(const float* x, const float* norm_weight, const float* norm_bias, float eps,
                        const float* first, const float* first_bias, const float* second, const float* bias,
                        float* out, int64_t m, int64_t hidden, int64_t k, int64_t threads, char* workspace) {
  return for_blocks(blocks_of(m), threads, workspace, [&](Arena& shared, Arena& own) {
    Dense<Fastest> up(shared, own, {first, first_bias, hidden, k, norm_weight, norm_bias, eps});
    Dense<Fastest> down(shared, own, {second, bias, k, hidden});
    return [&, up, down](int64_t block) mutable {
      const int64_t top = block * TOKENS, count = smaller<int64_t>(TOKENS, m - top);
      up.run(count, [&](int64_t row) { return x + (top + row) * k; });
      down.run(count, [&](int64_t row) {
        float* y = up.y + row * up.pitch;
        for (float *at = y, *end = y + hidden; at < end; at += LANES) store(at, gelu(load<Floats>(at)));
        return y;
      });
      down.write(count, x + top * k, out + top * k);
    };
  });
}

// The norm of x [lines, W, k], its qkv by weight [3 heads size, k], and attention in square windows, a patch
// at a time: out [lines / step, W / step, heads size]. The windows tile a patch, and patches the grid.
FREESAM_API freesam_norm_attention(const float* x, const float* norm_weight, const float* norm_bias,
                                   float eps, const float* weight, const float* bias, float* out,
                                   int64_t lines, int64_t W, int64_t k, int64_t heads, int64_t size,
                                   int64_t side, int64_t step, float scale, int64_t threads,
                                   char* workspace) {
  const int64_t channels = heads * size, out_down = W / step * channels;
  return for_blocks(lines * W / TOKENS, threads, workspace, [&](Arena& shared, Arena& own) {
    Dense<Fastest> qkv(shared, own, {weight, bias, 3 * channels, k, norm_weight, norm_bias, eps});
    Windows<Fastest> windows(own, heads, size, side, side, step, scale);
    return [&, qkv, windows](int64_t patch) mutable {
      const int64_t top = patch / (W / PATCH) * PATCH, left = patch % (W / PATCH) * PATCH;
      qkv.run(TOKENS, [&](int64_t row) { return x + ((top + row / PATCH) * W + left + row % PATCH) * k; });
      for (int64_t row = 0; row < PATCH; row += side)
        for (int64_t column = 0; column < PATCH; column += side) {
          float* to = out + (top + row) / step * out_down + (left + column) / step * channels;
          const Window window{qkv.y + (row * PATCH + column) * qkv.pitch,
                              qkv.pitch,
                              PATCH * qkv.pitch,
                              to,
                              out_down,
                              side,
                              side};
          for (int64_t h = 0; h < heads; h++) {
            windows.set_keys(window, h);
            for (int64_t first = 0; first < side * side; first += QUERIES)
              windows.attend(window, h, first, nullptr);
          }
        }
    };
  });
}

// images [batch, 3, 4 H, 4 W] by weight [n, 3, 8, 8] at a stride of 4, padded by 4 above and to the left,
// plus added [H, W, n]: out [batch, H, W, n].
FREESAM_API freesam_stem(const float* images, const float* weight, const float* added, float* out,
                         int64_t batch, int64_t H, int64_t W, int64_t n, int64_t threads, char* workspace) {
  using Four = Vector<float, 4>;
  const int64_t each = blocks_of(H * W);
  return for_blocks(batch * each, threads, workspace, [&](Arena& shared, Arena& own) {
    return [&, dense = Dense<Fp32>(shared, own, {weight, nullptr, n, 3 * 8 * 8})](int64_t block) mutable {
      const int64_t image = block / each, first = block % each * TOKENS,
                    count = smaller<int64_t>(TOKENS, H * W - first);
      dense.run(count, [&](int64_t row) {
        const int64_t y = (first + row) / W, x = (first + row) % W;
        float* to = dense.normed;
        for (int64_t colour = 0; colour < 3; colour++)
          for (int64_t line = 4 * y - 4; line < 4 * y + 4; line++, to += 8) {
            const int64_t at = ((image * 3 + colour) * 4 * H + line) * 4 * W + 4 * x;
            store(to, line >= 0 && x ? load<Four>(images + at - 4) : Four{});
            store(to + 4, line >= 0 ? load<Four>(images + at) : Four{});
          }
        return dense.normed;
      });
      dense.write(count, added + first * n, out + (image * H * W + first) * n);
    };
  });
}
