"""Error-compensated rounding (GPTQ, by Frantar and others)."""

import torch
from torch import Tensor

_DAMPING = 0.01  # of the mean variance, so that directions unseen in calibration still have some weight
_PANEL = 128


def round_compensated(steps: Tensor, covariance: Tensor) -> Tensor:
    """Round weights [N, K], given in steps, to int8 so that the error in the layer's output is least.

    With covariance = V @ V.T and V upper triangular, that error is |(steps - rounded) @ V|, whose column i
    involves the first i columns alone. So each is rounded in turn, to cancel what those before it left.
    """
    damped = covariance.clone()
    damped.diagonal().add_(_DAMPING * damped.diagonal().mean() + 1e-20)
    upper = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
    carry = (upper / upper.diagonal()).T.contiguous()  # [i, j]: how much of column j's error column i takes
    exact = steps.T.contiguous()
    rounded, error = torch.empty_like(exact), torch.zeros_like(exact)
    for start in range(0, len(exact), _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = torch.addmm(exact[panel], carry[panel, :start], error[:start])
        own = error[panel].T  # still zero from the current column on
        for aim, factors, column, result, left in zip(
            wanted, carry[panel, panel], exact[panel], rounded[panel], error[panel], strict=True
        ):
            torch.addmv(aim, own, factors, out=result).round_().clamp_(-127, 127)
            torch.sub(column, result, out=left)
    return rounded.T.to(torch.int8).contiguous()
