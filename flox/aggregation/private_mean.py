"""A mean that hides any one endpoint's update (McMahan et al., 2018)."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY, dataclass

from flox.aggregation.base import Fold
from flox.aggregation.unrounded import PreciseFold, Unrounded
from flox.aggregation.weighted_mean import WeightedMean
from flox.core.arguments import real_number
from flox.core.errors import MissingExtraError, WeightsError
from flox.core.trainer import Update
from flox.core.weights import Weights, is_integral, widened
from flox.privacy.mechanism import add_noise, buffer_complaint, clipped_change


@dataclass(frozen=True)
class PrivateMean:
    """The sum of the clipped changes, plus noise of deviation noise_multiplier * clip_norm.

    It is divided by the number of endpoints that were selected, which no update can alter.
    """

    clip_norm: float
    noise_multiplier: float
    _: KW_ONLY
    delta: float = 1e-5
    max_epsilon: float | None = None

    def __post_init__(self) -> None:
        real_number("clip_norm", self.clip_norm, above=0)
        real_number("noise_multiplier", self.noise_multiplier, minimum=0)
        real_number("delta", self.delta, above=0, below=1)
        if self.max_epsilon is not None:
            real_number("max_epsilon", self.max_epsilon, above=0)

    def begin(
        self, model: Weights, *, trained: Collection[str] | None = None, selected: int | None = None
    ) -> Fold:
        """Only the `trained` tensors may change. By default all floats are, and none failed."""
        if trained is None:
            trained = [name for name, tensor in model.items() if not is_integral(tensor)]
        return _PrivateFold(self, model, trained, selected)


def epsilon_of(releases: Iterable[tuple[float, int]], delta: float) -> float:
    """For so many releases at each noise multiplier. Sampling earns no credit: it is recorded."""
    try:
        from dp_accounting import GaussianDpEvent, rdp
    except ModuleNotFoundError as error:
        raise MissingExtraError("PrivateMean", "privacy", error) from error

    accountant = rdp.RdpAccountant()
    for noise_multiplier, count in releases:
        accountant.compose(GaussianDpEvent(noise_multiplier), count)
    return float(accountant.get_epsilon(delta))


class _PrivateFold(PreciseFold):
    def __init__(
        self, mean: PrivateMean, model: Weights, trained: Collection[str], selected: int | None
    ) -> None:
        super().__init__(model)
        self._mean = mean
        self._selected = selected
        self._added = 0
        self._trained = {name: model[name] for name in trained}
        self._changes = WeightedMean().begin(widened(self._trained))

    def add(self, update: Update) -> None:
        # Rejected alone, it counts as zero. To end the run for it would tell of one endpoint.
        if complaint := buffer_complaint(self._model, update.weights, self._trained):
            raise WeightsError(f"PrivateMean refuses this model: {complaint}")
        change = clipped_change(self._model, update.weights, self._trained, self._mean.clip_norm)
        self._changes.add(Update(change, 1))
        self._added += 1

    def unrounded(self) -> Unrounded:
        changes, divisor = self._changes.result(), self._selected or self._added
        for change in changes.values():
            change *= self._added / divisor
            add_noise(change, self._mean.noise_multiplier * self._mean.clip_norm / divisor)
        return Unrounded(dict(self._model), changes)
