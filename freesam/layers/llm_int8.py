"""An LLM.int8 linear layer, for users who want that recipe. Our models do not use it."""

import torch
from torch import Tensor, nn

from freesam.errors import FreesamError
from freesam.kernels import checks, ops
from freesam.layers.base import Layer, frozen


class LLMInt8Linear(Layer):
    """An int8 copy of `linear`. Input channels that hold an outlier are multiplied in floating point.

    A channel is an outlier if any row of the call exceeds `threshold` in it, so **a row's result depends on
    the rest of the batch**, and the layer waits for the GPU to learn which they are. A threshold of 0 turns
    that off: every channel is then int8.
    """

    weight: Tensor  # int8 [out_features, in_features]
    weight_stats: Tensor  # fp32 [out_features]

    def __init__(self, linear: nn.Linear, *, threshold: float = 6.0) -> None:
        super().__init__()
        if not isinstance(linear, nn.Linear):
            raise FreesamError(f"linear must be a torch.nn.Linear, not {type(linear).__name__}")
        if not isinstance(threshold, (int, float)) or not threshold >= 0:
            raise FreesamError(f"threshold must be a number, 0 or more, not {threshold!r}")
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.threshold = threshold
        with torch.inference_mode(False), torch.no_grad():
            weight, _, stats, _ = ops.double_quant(linear.weight.float(), 0.0)
        self.register_buffer("weight", weight)
        self.register_buffer("weight_stats", stats)
        self.bias = None if linear.bias is None else frozen(linear.bias.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        """x [..., in_features] in fp32, fp16 or bf16 gives [..., out_features] in the same dtype."""
        checks.tensors(x=x)
        checks.dtype("x", x, checks.FLOATS)
        checks.same("device", "x", x.device, "the layer", self.weight.device)
        checks.same("last axis", "x", list(x.shape[-1:]), "the layer's input", [self.in_features])
        rows = x.reshape(-1, self.in_features).float()
        if not self.threshold:
            y = self._in_int8(rows)
        else:
            outliers = (rows.abs() > self.threshold).any(0)
            columns = outliers.nonzero()[:, 0]
            weights = ops.extract_outliers(self.weight, columns) * (self.weight_stats[:, None] / 127)
            y = self._in_int8(rows.masked_fill(outliers, 0)).addmm_(rows[:, columns], weights.T)
        return y.to(x.dtype).view(*x.shape[:-1], self.out_features)

    def _in_int8(self, rows: Tensor) -> Tensor:
        values, _, stats, _ = ops.double_quant(rows, 0.0)
        result = ops.igemmlt(values, self.weight)
        return ops.mm_dequant(result, stats, self.weight_stats, self.bias, torch.float32)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, threshold={self.threshold}"
