"""The mathematics of a federation: who trains, and how their updates become the next model."""

from typing import TYPE_CHECKING

from flox.core.lazy import lazy_exports

if TYPE_CHECKING:
    from flox.aggregation.krum import Krum
    from flox.aggregation.private_mean import PrivateMean
    from flox.aggregation.trimmed_mean import Median, TrimmedMean
    from flox.aggregation.weighted_mean import WeightedMean
    from flox.strategies.adaptive import FedAdagrad, FedAdam, FedYogi
    from flox.strategies.fedavg import FedAvg
    from flox.strategies.fedavgm import FedAvgM
    from flox.strategies.fednova import FedNova
    from flox.strategies.fedprox import FedProx
    from flox.strategies.flars import Flars
    from flox.strategies.scaffold import Scaffold
    from flox.strategies.selectors.oort import OortSelector
    from flox.strategies.selectors.random import RandomSelector
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "FedAdagrad": "flox.strategies.adaptive",
            "FedAdam": "flox.strategies.adaptive",
            "FedAvg": "flox.strategies.fedavg",
            "FedAvgM": "flox.strategies.fedavgm",
            "FedNova": "flox.strategies.fednova",
            "FedProx": "flox.strategies.fedprox",
            "FedYogi": "flox.strategies.adaptive",
            "Flars": "flox.strategies.flars",
            "Krum": "flox.aggregation.krum",
            "Median": "flox.aggregation.trimmed_mean",
            "OortSelector": "flox.strategies.selectors.oort",
            "PrivateMean": "flox.aggregation.private_mean",
            "RandomSelector": "flox.strategies.selectors.random",
            "Scaffold": "flox.strategies.scaffold",
            "TrimmedMean": "flox.aggregation.trimmed_mean",
            "WeightedMean": "flox.aggregation.weighted_mean",
        },
    )

__all__ = [
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedNova",
    "FedProx",
    "FedYogi",
    "Flars",
    "Krum",
    "Median",
    "OortSelector",
    "PrivateMean",
    "RandomSelector",
    "Scaffold",
    "TrimmedMean",
    "WeightedMean",
]
