"""One step's gradient: the rows' gradients, clipped, summed, and hidden in noise."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from flox.core.dpsgd import DPSGD
from flox.privacy.mechanism import add_noise
from flox.trainers.torch.dpsgd.gradients import PhysicalBatch
from flox.trainers.torch.tensors import as_array, as_real, upcast

#: Added to each norm, as in Opacus. It covers values so small that their squares round to zero.
_NORM_MARGIN = 1e-6


class NoisySum:
    """A sum of clipped gradients. It is in units of `clip_norm`, so that any such norm is safe."""

    def __init__(self, parameters: Sequence[torch.Tensor], privacy: DPSGD) -> None:
        self._parameters, self._privacy = parameters, privacy
        self._sums = [torch.zeros_like(_flat(p.detach()[None])[0]) for p in parameters]

    def add(self, batch: PhysicalBatch) -> torch.Tensor:
        """Add the rows whose loss and gradient are finite, and return their scores."""
        gradients, scores = list(map(_flat, batch.gradients)), batch.scores.cpu().double()
        # Not `norm`, whose running sum loses digits in a long row.
        squares = torch.stack([each.square().sum(1).cpu().double() for each in gradients])
        norms = squares.sum(0).sqrt() + _NORM_MARGIN
        if not (kept := norms.isfinite() & scores[:, 0].isfinite()).all():
            gradients, norms = [each[kept.to(each.device)] for each in gradients], norms[kept]
        factors = 1 / norms.clamp(min=self._privacy.clip_norm)
        for total, gradient in zip(self._sums, gradients, strict=True):
            # Not a matrix product, which a GPU may be allowed to round to 10 bits.
            total += (gradient * factors.to(gradient)[:, None]).sum(0)
        return scores[kept]

    def mean(self, expected_rows: int) -> list[torch.Tensor]:
        """Each parameter's noisy gradient. The true number of rows is secret, so it is not used."""
        means = []
        for parameter, total in zip(self._parameters, self._sums, strict=True):
            values = as_array(total).astype(np.float64)
            add_noise(values, self._privacy.noise_multiplier)
            mean = torch.from_numpy(values) * (self._privacy.clip_norm / expected_rows)
            like = as_real(parameter)
            means.append(mean.to(like.dtype).to(like.device).reshape(like.shape))
        return means


def _flat(gradients: torch.Tensor) -> torch.Tensor:
    return upcast(as_real(gradients)).reshape(len(gradients), -1)
