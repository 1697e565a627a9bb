"""An alpha band of any sample type: how opaque it is, and laying an image over white."""

import numpy as np
from PIL import Image

from freesam.io.images.samples import row_blocks

_FULL_SCALES = (1, 255, 1023, 4095, 16383)  # which writers also put into wider samples


def opacity(alpha: np.ndarray, bits: int | None) -> np.ndarray:
    """H x W uint8. `bits` is the depth that the file states, which may be less than its type's."""
    if alpha.dtype == np.uint8:
        return alpha
    opaque, result = _opaque(alpha, bits), np.empty(alpha.shape, np.uint8)
    for rows in row_blocks(*alpha.shape):
        block = np.minimum(np.fmax(alpha[rows], 0), opaque)  # NaN is transparent
        if alpha.dtype.kind == "f" or opaque < 255:
            result[rows] = np.rint(block / opaque * 255)
        else:
            result[rows] = block >> (int(opaque).bit_length() - 8)
    return result


def over_white(colour: np.ndarray, opacity: np.ndarray, premultiplied: bool) -> np.ndarray:
    """H x W x 3 uint8, from one or three bands of uint8. `colour` is overwritten if it is not a view."""
    is_own = colour.shape[2] == 3 and colour.flags.owndata
    result = colour if is_own else np.empty((*opacity.shape, 3), np.uint8)
    for rows in row_blocks(*opacity.shape):
        bands = [Image.fromarray(colour[rows, :, band % colour.shape[2]]) for band in range(3)]
        if opacity[rows].min() == 255:
            image = Image.merge("RGB", bands)
        else:
            layer = Image.merge("RGBa" if premultiplied else "RGBA", [*bands, Image.fromarray(opacity[rows])])
            image = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer.convert("RGBA"))
        result[rows] = np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(result[rows].shape)
    return result


def looks_like_data(opacity: np.ndarray, aerial: bool) -> bool:
    """Whether the band varies like a picture, as near-infrared does. `aerial` says that the file's format is
    usual for such images: in any other, a single opaque pixel settles that the band is alpha."""
    some = opacity[:: max(1, len(opacity) // 256)]
    counts = np.bincount(some.ravel(), minlength=256)
    partly, opaque = counts[1:255], counts[255]
    return bool(np.count_nonzero(partly) > 8 and (partly.sum() > opaque if aerial else opacity.max() < 255))


def _opaque(alpha: np.ndarray, bits: int | None) -> int:
    """GDAL writes the largest value of the stated depth up to 16 bits, and 255 in wider and float samples."""
    peak = float(np.fmax.reduce(alpha, axis=None))
    if alpha.dtype.kind == "f":
        return 65535 if 512 <= peak < np.inf else 255 if 2 <= peak < 512 else 1
    if peak in _FULL_SCALES:
        return int(peak)
    if alpha.itemsize <= 2:
        return 2 ** ((bits or 8 * alpha.itemsize) - (alpha.dtype.kind == "i")) - 1
    return 255 if peak <= 255 else 65535 if peak <= 65535 else int(np.iinfo(alpha.dtype).max)
