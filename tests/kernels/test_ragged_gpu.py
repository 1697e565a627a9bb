"""Every GPU kernel on shapes that fill no tile, in few enough variants to run under a memory checker:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 pytest tests/kernels/test_ragged_gpu.py

Without torch's cache each tensor is an allocation of its own, so a step past its end is seen.
"""

import numpy as np
import pytest
import torch
from contract_cases import assert_attention, exact_matmul, int8, math_attention, rel_inputs, seed  # noqa: F401
from kernel_cases import (
    DEVICE,
    assert_near,
    backend,
    dequantized,
    int8_weight,
    randn,
    random_norm,
    random_smoothing,
)

import freesam.freesam as freesam
from freesam.int8_ops import igemmlt
from freesam.kernels import dispatch, reference
from freesam.kernels.backend import REFERENCE
from freesam.kernels.decoder_operands import Affine, Image, Upscaling
from freesam.kernels.mask_frame import Frame, Place
from freesam.kernels.memory_operands import Bank
from freesam.kernels.operands import GELU, Positions, Weight

pytestmark = pytest.mark.gpu

FP32, FP16 = torch.float32, torch.float16
PORTABLE, HOPPER = "cuda", "cuda.hopper"
on_both = pytest.mark.parametrize("kernels", [PORTABLE, HOPPER], indirect=True)


@pytest.fixture
def kernels(request):
    name = getattr(request, "param", PORTABLE)
    if name == HOPPER and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")
    chosen = backend(name)
    with dispatch.using(chosen):
        yield chosen


@pytest.mark.parametrize(
    ("kernels", "size", "causal"),
    [(PORTABLE, 40, True), (HOPPER, 64, True), (HOPPER, 128, False)],
    indirect=["kernels"],
)
def test_flash_attn(kernels, size, causal):
    q, k, v = (randn(2, 3, length, size, dtype=FP16) for length in (333, 205, 205))
    out, lse = freesam.flash_attn(q, k, v, causal=causal, return_lse=True)
    want, want_lse = math_attention(q, k, v, size**-0.5, causal=causal)
    assert_attention(out, want, FP16)
    assert_near(lse, want_lse, 1e-4)


@pytest.mark.parametrize(
    ("kernels", "grid", "size", "dtype"),
    [(PORTABLE, (5, 23), 20, FP32), (PORTABLE, (7, 9), 72, FP16), (HOPPER, (14, 14), 80, FP16)],
    indirect=["kernels"],
)
def test_flash_attn_rel(kernels, grid, size, dtype):
    q, k, v, *biases = rel_inputs(1, 3, grid, size, dtype, DEVICE)
    want, _ = math_attention(q, k, v, size**-0.5, biases)
    assert_attention(freesam.flash_attn_rel(q, k, v, *biases), want, dtype)


def test_gemm(kernels):
    a, b = randn(131, 45), randn(45, 67)
    assert_near(freesam.gemm(a, b, 0), a.double() @ b.double(), 1e-6)


def test_igemmlt(kernels):
    a, b = int8(131, 45, device=DEVICE), int8(67, 45, device=DEVICE)
    assert torch.equal(igemmlt(a, b)[0], exact_matmul(a, b))


def test_layer_norm(kernels):
    x, norm = randn(7, 200, dtype=FP16), random_norm(200)
    assert_near(kernels.layer_norm(x, norm), reference.layer_norm(x, norm), 1e-3)


@pytest.mark.parametrize(("kernels", "width"), [(PORTABLE, 200), (HOPPER, 768)], indirect=["kernels"])
def test_quantize(kernels, width):
    arguments = randn(9, width, dtype=FP16), random_smoothing(width), random_norm(width)
    got, want = kernels.quantize(*arguments), reference.quantize(*arguments)
    assert_near(got.scales, want.scales, 1e-3)
    assert (got.values.int() - want.values.int()).abs().max() <= 1


@on_both
def test_float_linear(kernels):
    arguments = randn(131, 200, dtype=FP16), Weight(randn(328, 200, dtype=FP16) / 14), randn(328)
    options = {"dtype": FP16, "activation": GELU, "residual": randn(131, 328, dtype=FP16)}
    assert_near(kernels.linear(*arguments, **options), reference.linear(*arguments, **options), 1e-3)


@pytest.mark.parametrize(("kernels", "hidden"), [(PORTABLE, 300), (HOPPER, 512)], indirect=["kernels"])
def test_int8_mlp(kernels, hidden):
    x = reference.quantize(randn(197, 136), random_smoothing(136))
    first = int8_weight(hidden, 136), randn(hidden), random_smoothing(hidden)
    got = kernels.linear_quantize(x, *first)
    assert_near(
        dequantized(got), dequantized(reference.linear_quantize(x, *first, group=got.group)), 4e-3, 1e-2
    )
    second = got, int8_weight(136, hidden), randn(136)
    options = {"dtype": FP16, "residual": randn(197, 136, dtype=FP16)}
    assert_near(kernels.linear(*second, **options), reference.linear(*second, **options), 1e-3)


@pytest.mark.parametrize(
    ("kernels", "grid", "window"),
    [(PORTABLE, (5, 7), (3, 4)), (HOPPER, (16, 15), (14, 14)), (HOPPER, (64, 64), (64, 64))],
    indirect=["kernels"],
)
def test_grid_attention(kernels, grid, window):
    positions = Positions(*(0.2 * randn(2 * side - 1, 80, dtype=FP16) for side in window))
    arguments = randn(1, *grid, 3, 1, 80, dtype=FP16), positions, 80**-0.5, 0.1 * randn(80)
    assert_near(kernels.grid_attention(*arguments), reference.grid_attention(*arguments), 1e-3)


@pytest.mark.parametrize("kernels", [HOPPER], indirect=True)
@pytest.mark.parametrize(("grid", "window", "size"), [((9, 23, 31), 14, 56), ((20, 7, 40), 16, 88)])
def test_many_windows(kernels, grid, window, size):
    arguments = randn(*grid, 3, 5, size, dtype=FP16), (window, window), size**-0.5, 0.1 * randn(5 * size)
    assert_as_reference(kernels, "window_attention", *arguments)


@pytest.mark.parametrize("kernels", [HOPPER], indirect=True)
def test_a_grid_whose_rows_do_not_divide_among_three_warp_groups(kernels):
    positions = Positions(*0.2 * randn(2, 127, 64, dtype=FP16))
    arguments = randn(1, 64, 64, 3, 6, 64, dtype=FP16), positions, 0.125, 0.1 * randn(6 * 64)
    assert_as_reference(kernels, "grid_attention", *arguments)


def test_conv_norm(kernels):
    arguments = randn(2, 5, 9, 72, dtype=FP16), randn(24, 3, 3, 72, dtype=FP16), random_norm(24)
    assert_near(kernels.conv_norm(*arguments, last=True), reference.conv_norm(*arguments, last=True), 1e-3)


@on_both
def test_int8_linear_of_many_deep_rows(kernels):
    arguments = (
        reference.quantize(randn(2051, 1024), random_smoothing(1024)),
        int8_weight(584, 1024),
        randn(584),
    )
    options = {"dtype": FP16, "residual": randn(2051, 584, dtype=FP16)}
    assert_near(kernels.linear(*arguments, **options), reference.linear(*arguments, **options), 1e-3)


@on_both
def test_tiled_attention(kernels):
    arguments = randn(7, 1, 205, 3, 11, 56, dtype=FP16), (1, 205), 56**-0.5
    assert_near(kernels.tiled_attention(*arguments), REFERENCE.tiled_attention(*arguments), 1e-3)


def layer(*shape, inputs, outputs):
    return Affine(randn(*shape) / inputs**0.5, randn(outputs))


def assert_as_reference(kernels, name, *arguments, within=1e-3, **options):
    got, want = (getattr(one, name)(*arguments, **options) for one in (kernels, REFERENCE))
    assert_near(got, want, within)


def half_layer(n, k):
    return Weight(randn(n, k, dtype=FP16) / k**0.5), randn(n)


def test_norm_linear(kernels):
    x = randn(1, 6, 10, 112, dtype=FP16)
    assert_as_reference(kernels, "norm_linear", x, random_norm(112), *half_layer(200, 112), pooled=True)


@on_both
def test_narrow_mlp(kernels):
    x, layers = randn(131, 112, dtype=FP16), (*half_layer(448, 112), *half_layer(112, 448))
    assert_as_reference(kernels, "mlp", x, random_norm(112), *layers)


@pytest.mark.parametrize("kernels", [HOPPER], indirect=True)
def test_norm_attention(kernels):
    arguments = (
        randn(1, 8, 24, 112, dtype=FP16),
        random_norm(112),
        *half_layer(336, 112),
        2,
        4,
        56**-0.5,
        False,
    )
    assert_as_reference(kernels, "norm_attention", *arguments, within=2e-3)


def test_stem(kernels):
    images, weight, added = (randn(*x, dtype=FP16) for x in ((2, 3, 20, 36), (112, 3, 8, 8), (5, 9, 112)))
    assert_as_reference(kernels, "stem", images, weight, added)


def test_memory_attention(kernels):
    bank = Bank(
        torch.tensor([[36, 36], [144, 156]], dtype=torch.int32, device=DEVICE), randn(36, 64), randn(2, 7, 64)
    )
    x, memories = randn(1, 36, 256, dtype=FP16), randn(2, 156, 64, dtype=FP16)
    (q,) = kernels.rotary_linear(x, randn(1, 256, 256, dtype=FP16) / 16, randn(1, 256), 6, rounded=True)
    (k,) = kernels.rotary_linear(
        memories, randn(1, 256, 64, dtype=FP16) / 8, randn(1, 256), 6, bank, rounded=True
    )
    assert_as_reference(kernels, "memory_attention", q, k, memories, bank, within=2e-3)


def test_attention_in_splits(kernels):
    q, k, v = (randn(1, 2, length, 24, dtype=FP16) for length in (5, 2100, 2100))
    assert_attention(freesam.flash_attn(q, k, v), math_attention(q, k, v, 24**-0.5)[0], FP16)


def test_the_memory_encoder(kernels):
    assert_as_reference(kernels, "mask_stem", randn(2, 6, 6), 24, randn(4, 3, 3, 1), randn(4), random_norm(4))
    assert_as_reference(kernels, "depthwise", randn(2, 5, 9, 128, dtype=FP16), randn(7, 7, 128), randn(128))


def test_resizing(kernels):
    pixels, statistics = (
        np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8),
        randn(2, 3, 1, 1).exp(),
    )
    assert_as_reference(
        kernels, "encoder_input", [pixels[..., ::-1]], [(17, 24)], *statistics, 24, within=1e-6
    )
    assert_as_reference(kernels, "stretch", pixels, *statistics, 24, within=1e-5)


def test_masks(kernels):
    logits, frame = 4 * randn(3, 12, 12), Frame(48, (34, 48), (37, 53))
    assert_as_reference(kernels, "enlarge", logits, frame, None, within=1e-5)
    for name, more in {"measure": (), "edges": (Place(2, 3, 41),)}.items():
        assert_as_reference(kernels, name, logits, frame, 0.0, 1.0, *more, within=0)
    assert_as_reference(kernels, "small_regions", logits > 1, 3, within=0)


def test_the_decoders_prompt_tokens(kernels):
    prompts = torch.rand(3, 8, 4, device=DEVICE) * torch.tensor([1, 1, 0, 0], device=DEVICE)
    assert_as_reference(kernels, "embed", prompts, randn(2, 128), randn(10, 256), within=1e-5)
    assert_as_reference(kernels, "attend_among_tokens", *randn(3, 3, 8, 256), prompts, 8, within=1e-5)
    arguments = [randn(3, 7, 200)], [layer(37, 200, inputs=200, outputs=37)]
    assert_near(*(one.project(*arguments)[0] for one in (kernels, REFERENCE)), 1e-5)


DECODER_GRIDS = [(PORTABLE, (5, 7)), (HOPPER, (16, 24)), (HOPPER, (32, 24))]


@pytest.mark.parametrize(("kernels", "grid"), DECODER_GRIDS, indirect=["kernels"])
@pytest.mark.parametrize("images", [1, 51])
def test_the_decoders_cross_attention(kernels, grid, images):
    image = Image(randn(images, grid[0] * grid[1], 256), randn(grid[0] * grid[1], 256))
    (k, v), prompts = randn(2, 51, 8, 128), torch.zeros(51, 8, 4, device=DEVICE)
    prompts[::2, -1, 3] = -torch.inf
    inward, outward = layer(128, 256, inputs=256, outputs=128), layer(256, 128, inputs=128, outputs=256)
    arguments = image, k, v, prompts, inward, outward, random_norm(256), 8
    assert_near(kernels.attend_to_tokens(*arguments), REFERENCE.attend_to_tokens(*arguments), 1e-5)
    arguments = k, image, inward, inward, 8
    assert_near(kernels.attend_to_image(*arguments), REFERENCE.attend_to_image(*arguments), 1e-5)


@pytest.mark.parametrize(("kernels", "grid"), DECODER_GRIDS, indirect=["kernels"])
def test_the_decoders_upscaling(kernels, grid):
    skips = tuple(randn(1, n * grid[0], n * grid[1], 128 // n) for n in (4, 2))
    first, second = layer(256, 64, 2, 2, inputs=256, outputs=64), layer(64, 32, 2, 2, inputs=64, outputs=32)
    layers, scores = Upscaling(first, random_norm(64), second, skips), randn(29, 3)
    arguments = randn(29, grid[0] * grid[1], 256), grid, layers, randn(29, 3, 32), scores, 0.5
    got, want = (one.upscale(*arguments)[scores > 0.5] for one in (kernels, REFERENCE))
    assert_near(got, want, 1e-5)
