"""The int8 recipe: shift, smooth, rotate, round."""

from torch import Tensor

from freesam.kernels.operands import Smoothing
from freesam.kernels.reference.quantize import rotate, round_rows
from freesam.layers.linear import FloatLinear, Int8Linear
from freesam.quantize.rounding import round_compensated
from freesam.quantize.statistics import Statistics


def _floored(sizes: Tensor, fraction: float) -> Tensor:
    return sizes.hypot(fraction * sizes.median()).clamp_min(1e-6 * float(sizes.max()) + 1e-12)


def to_int8(layer: FloatLinear, seen: Statistics) -> Int8Linear:
    """After the rotation, a matmul's rounding noise is proportional to the input's norm times the weights'
    norm. Dividing channel c by sqrt(deviation[c] / |weight[:, c]|) minimizes it."""
    weight = layer.weight.float()
    # A channel that is small on the calibration image may not be on others, so floor all at the median.
    deviation = _floored(seen.deviation, 1.0)
    gain = (_floored(weight.norm(dim=0), 0.01) / deviation).sqrt()
    # The kernels rotate in fp16. Keep smoothed values well inside its range, even if a layer that was
    # nearly zero on the calibration image is active on another.
    gain /= max(16 * float((gain * deviation).square().mean().sqrt()), float(gain.max()) / 32)
    rotated = rotate(weight / gain)
    values, (scales,), _ = round_rows(rotated)
    if (covariance := seen.covariance) is not None:
        covariance = rotate(rotate(covariance * gain * gain[:, None]).T)
        values = round_compensated(rotated / scales.clamp_min(1e-30)[:, None], covariance)
    return Int8Linear(values, scales, Smoothing(gain, -seen.mean * gain), weight @ seen.mean, layer.bias)
