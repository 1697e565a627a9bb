"""Images of flat shapes, which the toy family segments exactly."""

import numpy as np
import rasterio

# The red shape has a hole of 16 pixels, and a speck of 4 beside it.
RED = np.zeros((96, 96), bool)
RED[8:48, 8:48] = RED[80:82, 4:6] = True
RED[12:16, 12:16] = False
GREEN = np.zeros((96, 96), bool)
GREEN[56:88, 40:80] = True
PIXELS = np.dstack([RED, GREEN, np.zeros_like(RED)]) * np.uint8(255)
BOXES = [(8, 8, 48, 48), (40, 56, 80, 88)]
TOY = {"model": "toy.pt", "device": "cpu", "precision": "fp32"}  # with the fixture `toy`
UTM = "EPSG:32633", rasterio.Affine(10, 0, 500_000, 0, -10, 4_650_000)


def write_scene(path, crs, transform, pixels=PIXELS):
    height, width, bands = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, bands, crs, transform, pixels.dtype) as file:
        file.write(np.moveaxis(pixels, 2, 0))
