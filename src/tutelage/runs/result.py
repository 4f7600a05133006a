"""The verdict on a run: before against after, on the same held-out prompts."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class Comparison:
    """Means over the prompts that could be scored both times. All are None if fewer than two could."""

    before: float | None = None
    after: float | None = None
    change: float | None = None
    interval: tuple[float, float] | None = None
    """The 95% interval for the change, from the prompts' own differences."""
    prompts: int = 0

    @classmethod
    def of(cls, before: Sequence[float | None], after: Sequence[float | None]) -> Self:
        """Student's interval, with a little added to the sum of squares where rewards come in steps.

        Right-or-wrong rewards on few prompts often show no difference at all, or the same one every time, and the plain
        interval then shrinks to a point. The addition, 1.5 squared steps, stands for differences that were possible but
        not seen; its size comes from simulation. It fades with more prompts or finer rewards.
        """
        from scipy.special import stdtrit

        pairs = [(a, b) for a, b in zip(before, after, strict=True) if a is not None and b is not None]
        if len(pairs) < 2:
            return cls(prompts=len(pairs))
        differences = [b - a for a, b in pairs]
        change = statistics.fmean(differences)
        values = [value for pair in pairs for value in pair]
        step = _step([0.0, *differences]) or _step(values) or float(values[0] in (0, 1))
        variance = statistics.variance(differences) + 1.5 * step**2 / (len(pairs) - 1)
        margin = float(stdtrit(len(pairs) - 1, 0.975)) * math.sqrt(variance / len(pairs))
        first, second = (statistics.fmean(side) for side in zip(*pairs, strict=True))
        return cls(first, second, change, (change - margin, change + margin), len(pairs))

    def __str__(self) -> str:
        if self.interval is None:
            return "too few prompts could be scored"
        low, high = self.interval
        return (
            f"before {self.before:.3f}   after {self.after:.3f}   "
            f"change {self.change:+.3f} (95% interval {low:+.3f} to {high:+.3f})"
        )


def _step(values: Sequence[float]) -> float:
    """The smallest gap between the values that rounding does not explain, or 0."""
    noise = 1e-9 * max(map(abs, values))
    return min((b - a for a, b in pairwise(sorted(values)) if b - a > noise), default=0.0)


@dataclass(frozen=True, kw_only=True)
class Run(Comparison):
    """A finished run. Its own figures are for sampled answers."""

    folder: Path
    metric: str
    """`reward`, or without a reward `divergence`: from the teacher, in nats per token."""
    greedy: Comparison

    @property
    def model(self) -> Path:
        return self.folder / "model"

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "folder"}

    def __str__(self) -> str:
        verdict = (
            f"Mean {self.metric} on {self.prompts} held-out prompts\n"
            f"  sampled   {super().__str__()}\n"
            f"  greedy    {self.greedy}"
        )
        return f"{verdict if self.prompts else 'No held-out prompt was scored.'}\nModel: {self.model}"
