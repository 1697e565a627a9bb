"""The statistics of a layer's input that calibration collects."""

from torch import Tensor


class Statistics:
    """The mean and variance of each channel and, with `pairs`, their covariance."""

    def __init__(self, pairs: bool = False) -> None:
        self._pairs, self._count = pairs, 0

    def add(self, rows: Tensor) -> None:
        """Add fp32 rows [M, K]."""
        mean = rows.mean(0)
        centred = rows - mean
        spread = centred.T @ centred if self._pairs else centred.square_().sum(0)
        if self._count == 0:
            self.mean, self._spread = mean, spread
        else:
            # Merging centred sums keeps a small deviation around a large mean, which raw squares would lose.
            step, fraction = mean - self.mean, len(rows) / (self._count + len(rows))
            self._spread += spread + self._count * fraction * (
                step.outer(step) if self._pairs else step.square()
            )
            self.mean += fraction * step
        self._count += len(rows)

    @property
    def deviation(self) -> Tensor:
        return ((self._spread.diagonal() if self._pairs else self._spread) / self._count).sqrt()

    @property
    def covariance(self) -> Tensor | None:
        return self._spread / self._count if self._pairs else None
