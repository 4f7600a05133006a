"""What the passes over an objective report besides the gradient."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tutelage.model.tree import Ints
from tutelage.rollout.types import Rollout


@dataclass
class Tally:
    """Stays on the device until `on_host`, since every look at a value stalls a GPU."""

    rollouts: int
    losses: list[Tensor] = field(default_factory=list)
    logged: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    """For each term and name, the sums of what `Tokens.log` was given, by rollout."""
    marked: list[tuple[str, str, Ints, Ints, Tensor]] = field(default_factory=list)

    def log(self, term: int, rollouts: Tensor, name: str, values: Tensor) -> None:
        sums = self.logged.setdefault((term, name), torch.zeros(self.rollouts, device=values.device))
        sums.index_add_(0, rollouts, values.detach().float())

    def mark(self, signal: str, rollouts: Ints, offsets: Ints, name: str, values: Tensor) -> None:
        self.marked.append((signal, name, rollouts, offsets, values.detach()))

    def on_host(self) -> "Totals":
        return Totals(
            math.fsum(map(float, self.losses)),
            {key: sums.cpu().numpy() for key, sums in self.logged.items()},
            [
                (signal, name, rollouts, offsets, values.tolist())
                for signal, name, rollouts, offsets, values in self.marked
            ],
        )


@dataclass
class Totals:
    loss: float = 0.0
    logged: dict[tuple[int, str], NDArray[np.float32]] = field(default_factory=dict)
    marked: list[tuple[str, str, Ints, Ints, list[float]]] = field(default_factory=list)

    def __add__(self, other: "Totals") -> "Totals":
        """A name need not be known to both."""
        both = {key: self.logged[key] + other.logged[key] for key in self.logged if key in other.logged}
        return Totals(self.loss + other.loss, self.logged | other.logged | both, self.marked + other.marked)

    def write_marks(self, rollouts: list[Rollout]) -> None:
        for signal, name, owners, offsets, values in self.marked:
            for owner, offset, value in zip(owners.tolist(), offsets.tolist(), values, strict=True):
                named = rollouts[owner].annotations.setdefault("signals", {}).setdefault(signal, {})
                if name not in named:
                    named[name] = [None] * len(rollouts[owner].completion_ids)
                named[name][offset] = round(value, 4) if math.isfinite(value) else None
