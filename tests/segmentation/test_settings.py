"""The limits of the mask generator's settings."""

import numpy as np
import pytest
from segment_anything.utils import amg
from tiny import tiny_sam

import freesam
from freesam.segmentation.settings import AutomaticSettings


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"points_per_side": 100_000}, "points_per_side must be at most 4096"),
        ({"points_per_side": 10**400}, "points_per_side must be at most 4096"),
        ({"crop_n_layers": 11}, "crop_n_layers must be at most 10"),
        ({"crop_n_layers": 10**12, "crop_n_points_downscale_factor": 2}, "crop_n_layers must be at most 10"),
        ({"crop_n_layers": 9}, "357,913,600 points, and the limit is 100,000,000"),
        ({"points_per_side": 4096, "crop_n_layers": 2}, "the limit is 100,000,000"),
        ({"crop_n_layers": 2, "crop_n_points_downscale_factor": 1e-200}, "more than 4096 points per side"),
        ({"crop_n_layers": 2, "crop_n_points_downscale_factor": 1e200}, "without points"),
        ({"points_per_side": None, "point_grids": [np.zeros((999, 2))] * 11, "crop_n_layers": 10}, "limit"),
        (
            {"points_per_side": None, "point_grids": [np.zeros((1, 2))] * 31, "crop_n_layers": 30},
            "at most 10",
        ),
    ],
)
def test_what_cannot_run_is_refused_before_a_grid_is_built(settings, cause, monkeypatch):
    monkeypatch.setattr(amg, "build_point_grid", lambda side: pytest.fail("built a grid"))
    with pytest.raises(freesam.FreesamError, match=cause):
        freesam.SamAutomaticMaskGenerator(tiny_sam(), **settings)


@pytest.mark.parametrize(("side", "layers", "factor"), [(1024, 0, 1), (256, 4, 1), (32, 8, 1), (1024, 10, 2)])
def test_large_settings_that_can_run_are_accepted(side, layers, factor):
    grids = AutomaticSettings.with_grid(side, factor, crop_n_layers=layers).point_grids
    assert [len(grid) for grid in grids] == [(side // factor**layer) ** 2 for layer in range(layers + 1)]
