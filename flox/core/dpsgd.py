"""The settings of DP-SGD, which a trainer obeys and a site's policy can require."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from flox.core.arguments import real_number


@dataclass
class DPSGD:
    """Differential privacy for each row, as `TorchTrainer(privacy=...)`.

    Args:
        clip_norm: The largest norm that one row's gradient may have.
        noise_multiplier: The deviation of the noise in each step, in units of `clip_norm`.
        delta: The delta at which epsilon is given.
        max_epsilon: An endpoint refuses a task that would take its epsilon in this run past this.
    """

    clip_norm: float
    noise_multiplier: float
    _: KW_ONLY
    delta: float = 1e-5
    max_epsilon: float | None = None

    def __post_init__(self) -> None:
        self.clip_norm = real_number("clip_norm", self.clip_norm, above=0)
        self.noise_multiplier = real_number("noise_multiplier", self.noise_multiplier, above=0)
        self.delta = real_number("delta", self.delta, above=0, below=1)
        if self.max_epsilon is not None:
            self.max_epsilon = real_number("max_epsilon", self.max_epsilon, above=0)
