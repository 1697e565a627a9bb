"""Calibration on the user's images."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import tiny_sam

from freesam.models.sam.convert import convert_sam
from freesam.quantize.rounding import round_compensated
from freesam.quantize.statistics import Statistics

CPU = torch.device("cpu")


@given(sizes=st.lists(st.integers(1, 30), min_size=1, max_size=4), pairs=st.booleans())
def test_statistics_of_parts_are_those_of_the_whole(sizes, pairs):
    rows = torch.randn(sum(sizes), 5, generator=torch.Generator().manual_seed(0)) + 1000
    seen = Statistics(pairs)
    for part in rows.split(sizes):
        seen.add(part.clone())
    torch.testing.assert_close(seen.mean, rows.mean(0))
    torch.testing.assert_close(seen.deviation, rows.double().std(0, correction=0).float(), atol=1e-3, rtol=0)
    if pairs:
        torch.testing.assert_close(
            seen.covariance, rows.double().T.cov(correction=0).float(), atol=2e-3, rtol=0
        )


def test_compensation_beats_the_nearest_step_on_correlated_inputs():
    torch.manual_seed(0)
    inputs = torch.randn(2000, 40) @ torch.randn(40, 300) + 0.3 * torch.randn(2000, 300)
    steps = (30 * torch.randn(50, 300)).clamp(-127, 127)
    compensated = round_compensated(steps, inputs.T.cov())
    assert compensated.dtype == torch.int8
    assert (inputs @ (compensated - steps).T).norm() < 0.6 * (inputs @ (steps.round() - steps).T).norm()


@pytest.mark.parametrize("covariance", [torch.eye(130), torch.zeros(130, 130)])
def test_with_nothing_to_compensate_rounding_is_to_the_nearest(covariance):
    steps = 20 * torch.randn(7, 130, generator=torch.Generator().manual_seed(0))
    assert torch.equal(round_compensated(steps, covariance), steps.round().to(torch.int8))


@pytest.mark.parametrize("width", [128, 80])
def test_own_images_give_a_truer_model_and_progress_is_told(width):
    random = np.random.default_rng(0)
    # Blocks of one colour: far from the drawn picture, and of low rank.
    images = [random.integers(0, 256, (8, 8, 3), np.uint8).repeat(16, 0).repeat(16, 1) for _ in range(9)]
    stock, told = tiny_sam(embed_dim=width), []
    x = stock.preprocess(torch.from_numpy(images.pop()).permute(2, 0, 1))[None]
    with torch.no_grad():
        wanted = stock.image_encoder(x)

    def error(**options):
        sam = convert_sam(tiny_sam(embed_dim=width), precision="int8", device=CPU, **options)
        return (sam.image_encoder(x) - wanted).norm()

    assert error(images=images, progress=lambda *counts: told.append(counts)) < 0.95 * error()
    assert told == [(1, 2), (2, 2)]
