"""The arguments of the built-in signals. docs/methods.md has the formulas."""

import math
from dataclasses import dataclass
from typing import Literal

from tutelage.errors import require
from tutelage.options import Options

Aggregation = Literal["token", "sequence", "constant"]


@dataclass(kw_only=True)
class SignalOptions(Options):
    weight: float = 1.0
    """Multiplies this signal's part of the loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "weight")


@dataclass(kw_only=True)
class GRPOOptions(SignalOptions):
    epsilon: float = 0.2
    """The ratio is clipped below 1 - epsilon, and above 1 + epsilon unless epsilon_high is set."""
    epsilon_high: float | None = None
    """The ratio is clipped above 1 + epsilon_high (DAPO)."""
    delta: float | None = None
    """Also caps the ratio of tokens with a negative advantage (INTELLECT-2). Needs several updates per batch."""
    beta: float = 0.0
    """Weight of the KL divergence from the starting weights."""
    entropy_bonus: float = 0.0
    """Weight of the mean entropy, which is subtracted from the loss."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose sample deviation divides the advantages."""
    aggregation: Aggregation = "token"
    """Mean over tokens (DAPO), over each sequence and then sequences (GRPO), or over max_new_tokens (Dr. GRPO)."""
    ratio: Literal["token", "sequence"] = "token"
    """Each token's own ratio, or the geometric mean over its sequence (GSPO)."""
    objective: Literal["clip", "cispo", "sapo"] = "clip"
    """How the ratio is kept in bounds."""
    cispo_cap: float = 5.0
    """CISPO's cap on the ratio."""
    sapo_tau_positive: float = 1.0
    """SAPO's temperature for positive advantages."""
    sapo_tau_negative: float = 1.05
    """SAPO's temperature for negative advantages."""
    mask_truncated: bool = False
    """Leave completions that were cut off out of the loss. Their rewards still enter the group's mean."""
    replace_tied: int = 0
    """Replace groups whose rewards all tie by groups for fresh prompts, at most this many times a step (DAPO)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.delta = None if self.delta == math.inf else self.delta
        self._at_least(0, "epsilon", "epsilon_high", "beta", "entropy_bonus", "replace_tied")
        self._at_least(1, "cispo_cap")
        self._positive("sapo_tau_positive", "sapo_tau_negative")
        own = {
            "clip": ("epsilon", "epsilon_high", "delta"),
            "cispo": ("cispo_cap",),
            "sapo": ("sapo_tau_positive", "sapo_tau_negative"),
        }
        others = [name for objective, names in own.items() if objective != self.objective for name in names]
        self._unused(f"with objective={self.objective!r}", *others)
        require(
            self.delta is None or self.delta > 1 + self.upper_epsilon,
            f"delta={self.delta} must be above 1 + the upper epsilon, {1 + self.upper_epsilon:g}; "
            "a lower one would also cap tokens with a positive advantage.",
        )

    @property
    def upper_epsilon(self) -> float:
        return self.epsilon if self.epsilon_high is None else self.epsilon_high
