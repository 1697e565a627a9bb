"""The CPU and Triton mask kernels against the reference, and the reference against segment-anything."""

import importlib
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import DEVICE, assert_near, on_gpu
from segment_anything.modeling import Sam
from segment_anything.utils import amg

from freesam.errors import FreesamError
from freesam.kernels.cpu import masks as cpu
from freesam.kernels.mask_frame import Frame, Place, column_edges
from freesam.kernels.reference import masks as reference
from freesam.masks.edges import Edges, box_of, header_size
from freesam.masks.rle import run_lengths

PHOTOGRAPH = Frame(1024, (683, 1024), (1200, 1800))


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    """The kernels, and the device of their tensors."""
    if request.param == "cpu":
        return cpu, "cpu"
    pytest.importorskip("triton")
    return importlib.import_module("freesam.kernels.cuda.masks"), DEVICE


def blobs(count, low, seed=0):
    """Logits with wide regions far from zero, and a little noise."""
    random = torch.Generator().manual_seed(seed)
    coarse = 12 * torch.randn(count, 1, 3, 3, generator=random)
    noise = 0.3 * torch.randn(count, low, low, generator=random)
    return F.interpolate(coarse, (low, low), mode="bilinear")[:, 0] + noise


def check(kernels, logits, frame, threshold=0.0, offset=1.0):
    """The values are the reference's but for rounding, and all else follows from them exactly."""
    values = kernels.enlarge(logits, frame, None).cpu()
    assert_near(values, reference.enlarge(logits.cpu(), frame, None), 2e-5, 2e-4)
    masks = values > threshold
    assert torch.equal(kernels.enlarge(logits, frame, threshold).cpu(), masks)
    areas = [(values > level).sum((1, 2)) for level in (threshold + offset, threshold, threshold - offset)]
    measures = torch.column_stack([*areas, amg.batched_mask_to_box(masks)])
    assert torch.equal(kernels.measure(logits, frame, threshold, offset).cpu(), measures)
    some = torch.arange(len(logits)) % 2 == 1
    fewer = kernels.measure(logits, frame, threshold, offset, some.to(logits.device))
    assert torch.equal(fewer.cpu(), measures * some[:, None])
    place = Place(2, 3, frame.size[0] + 2)
    wanted = [column_edges(mask.numpy(), place).tolist() for mask in masks]
    numbers = kernels.edges(logits, frame, threshold, offset, place, sum(map(len, wanted)) + 3)
    edges = Edges.of(numbers.cpu().numpy(), len(logits))
    assert [each.tolist() for each in edges.by_mask()] == wanted
    assert edges.areas.tolist() == measures[:, 0:3:2].tolist()
    boxes = [
        [x + 3, y + 2, r - x, b - y] if area else [0] * 4 for _, area, _, x, y, r, b in measures.tolist()
    ]
    assert [box_of(each, place.height) for each in edges.by_mask()] == boxes


@pytest.mark.parametrize("place", [Place(0, 0, 30), Place(4, 5, 40), Place(10, 0, 40)])
def test_the_reference_is_stock(place):
    logits, frame = (
        torch.cat([blobs(3, 16), torch.ones(1, 16, 16), -torch.ones(1, 16, 16)]),
        Frame(64, (43, 64), (30, 45)),
    )
    model = SimpleNamespace(image_encoder=SimpleNamespace(img_size=64))
    values = Sam.postprocess_masks(model, logits[:, None], frame.input_size, frame.size)[:, 0]
    assert torch.equal(reference.enlarge(logits, frame, None), values)
    measures = reference.measure(logits, frame, 0.0, 2.0)
    stability = amg.calculate_stability_score(values, 0.0, 2.0)
    assert torch.equal(measures[:, 0] / measures[:, 2], stability)
    assert torch.equal(measures[:, 3:], amg.batched_mask_to_box(values > 0))
    width = 45 + place.left
    whole = amg.uncrop_masks(values > 0, [place.left, place.top, width, place.top + 30], place.height, width)
    edges = Edges.of(reference.edges(logits, frame, 0.0, 2.0, place).numpy(), len(logits))
    assert edges.areas.tolist() == measures[:, 0:3:2].tolist()
    runs = [run_lengths(each, place.height * width).tolist() for each in edges.by_mask()]
    assert runs == [rle["counts"] for rle in amg.mask_to_rle_pytorch(whole)]


@pytest.mark.parametrize(
    ("low", "frame"),
    [
        (24, Frame(96, (96, 11), (48, 6))),
        (16, Frame(64, (9, 64), (7, 37))),
        (16, Frame(64, (64, 64), (9, 37), direct=True)),
        on_gpu(256, Frame(1024, (1024, 1024), (1200, 1800), direct=True)),
        on_gpu(256, Frame(1024, (1024, 1024), (100, 333), direct=True)),
        on_gpu(12, Frame(12, (12, 7), (5, 3))),
        on_gpu(32, Frame(128, (128, 128), (1, 1))),
        on_gpu(32, Frame(128, (128, 85), (64, 43))),
        on_gpu(256, PHOTOGRAPH),
        on_gpu(256, Frame(1024, (1024, 768), (640, 480))),
        on_gpu(256, Frame(1024, (1, 1024), (1, 2000))),
        on_gpu(256, Frame(1024, (1024, 1024), (33, 33))),
        on_gpu(256, Frame(1024, (768, 1024), (3000, 4000))),
    ],
)
def test_kernels_match_the_reference(backend, low, frame):
    kernels, device = backend
    logits = blobs(2 if DEVICE.type == "cpu" else 6, low)
    logits[0, : low * 3 // 4] = 9  # so that whole tiles are skipped, either way
    logits[1, low // 4 :] = -9
    check(kernels, logits.to(device), frame)


@given(st.integers(3, 20), st.integers(1, 5), st.integers(1, 90), st.integers(1, 90), st.integers(0, 999))
def test_cpu_kernels_at_any_size(low, factor, height, width, seed):
    side = low * factor
    inner = tuple(max(1, round(each * side / max(height, width))) for each in (height, width))
    check(cpu, blobs(2, low, seed), Frame(side, inner, (height, width)), seed % 3 - 1, seed % 5 - 1)


@given(st.integers(3, 20), st.integers(1, 90), st.integers(1, 90))
def test_a_direct_frame_is_one_interpolation(low, height, width):
    logits, frame = blobs(2, low), Frame(4 * low, (4 * low, 4 * low), (height, width), direct=True)
    wanted = F.interpolate(logits[None], (height, width), mode="bilinear")[0]
    assert_near(reference.enlarge(logits, frame, None), wanted, 1e-6)
    check(cpu, logits, frame)


def test_logits_on_the_threshold_and_not_finite(backend):
    kernels, device = backend
    logits = torch.tensor([0.3, 0.3000001, torch.nan, torch.inf], device=device)[:, None, None].expand(
        4, 8, 8
    )
    frame = Frame(32, (20, 32), (13, 21))
    with np.errstate(invalid="ignore"):
        areas = (kernels.enlarge(logits, frame, None) > 0.3).sum((1, 2))
        assert torch.equal(kernels.measure(logits, frame, 0.3, 0.0)[:, 1], areas)


def test_no_masks(backend):
    kernels, device = backend
    logits = torch.zeros(0, 256, 256, device=device)
    assert kernels.enlarge(logits, PHOTOGRAPH, 0.0).shape == (0, 1200, 1800)
    assert kernels.measure(logits, PHOTOGRAPH, 0.0, 1.0).shape == (0, 7)
    assert kernels.edges(logits, PHOTOGRAPH, 0.0, 1.0, Place(0, 0, 1200)).tolist() == [0]


@pytest.mark.parametrize("capacity", [5, 400, None])
def test_edges_into_a_buffer_and_past_32_bits(backend, capacity):
    kernels, device = backend
    logits, frame, place = blobs(2, 8), Frame(32, (20, 32), (12, 20)), Place(7, 70_000, 70_000)
    wanted, header = reference.edges(logits, frame, 0.0, 1.0, place).tolist(), header_size(2)
    found = kernels.edges(logits.to(device), frame, 0.0, 1.0, place, capacity).tolist()
    assert 5 < wanted[0] < 400 and len(found) == header + (capacity or wanted[0])
    assert found[:header] == wanted[:header]
    assert Counter(found[header : len(wanted)]) <= Counter(wanted[header:])
    assert capacity or found == wanted


def test_logits_larger_than_the_frame_are_refused(backend):
    kernels, device = backend
    with pytest.raises(FreesamError, match="h and w from 3 to 8"):
        kernels.enlarge(torch.zeros(1, 16, 16, device=device), Frame(8, (8, 8), (4, 4)), 0.0)


@pytest.mark.gpu
def test_masks_past_32_bit_offsets():
    from freesam.kernels.cuda import masks

    logits = blobs(2, 256).cuda()
    many = masks.enlarge(logits.repeat(500, 1, 1), PHOTOGRAPH, 0.0)
    assert many.numel() > 2**31
    assert torch.equal(many[-2:], masks.enlarge(logits, PHOTOGRAPH, 0.0))


@pytest.mark.gpu
def test_the_gpu_is_not_waited_for():
    from freesam.kernels.cuda import masks

    def work():
        return (
            masks.enlarge(logits, PHOTOGRAPH, 0.0),
            masks.measure(logits, PHOTOGRAPH, 0.0, 1.0),
            masks.edges(logits, PHOTOGRAPH, 0.0, 1.0, Place(0, 0, 1200), 1 << 17).sort().values,
        )

    logits = blobs(3, 256).cuda()
    wanted = work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which refuses any wait
        got = work()
    graph.replay()
    assert all(torch.equal(a, b) for a, b in zip(got, wanted, strict=True))
