"""Means and comparisons of rewards, in a way that a reward which fails cannot flatter.

A model can make a reward fail, for instance by hanging it, and may do so on just the answers that would score low.
So a failed sample counts as a low score. That must not make a baseline look worse than it is, so a comparison leaves
out the prompts on which the baseline had a failure.

An agent's failure is the model's own doing. It counts as the same low score on both sides, and leaves nothing out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean

from tutelage.runs.result import Comparison


@dataclass(frozen=True)
class PromptScores:
    """The scores of one prompt's samples."""

    values: Sequence[float | None]
    failed: Sequence[bool]
    """For each sample, whether a reward failed on it. Any other None was returned on purpose, and is left out."""
    forfeited: Sequence[bool] = ()
    """For each sample, whether its agent failed. It may stay empty without an agent."""

    def mean(self, floor: float) -> float | None:
        counted = []
        for value, failed, forfeited in zip_longest(self.values, self.failed, self.forfeited):
            if forfeited:
                counted.append(floor)
            elif value is not None:
                counted.append(value)
            elif failed:
                counted.append(floor)
        return fmean(counted) if counted else None


def means(prompts: Sequence[PromptScores], baseline: Sequence[PromptScores] = ()) -> list[float | None]:
    """For each prompt. A failed sample counts as the least of 0 and all scores here and in the `baseline`."""
    floor = 0.0
    for prompt in (*prompts, *baseline):
        floor = min([floor, *(value for value in prompt.values if value is not None)])
    return [prompt.mean(floor) for prompt in prompts]


def compare(before: Sequence[PromptScores], after: Sequence[PromptScores]) -> Comparison:
    """Of the same prompts in the same order."""
    means_before = means(before, after)
    baseline = [None if any(prompt.failed) else mean for prompt, mean in zip(before, means_before, strict=True)]
    return Comparison.of(baseline, means(after, before))


def gain_may_be_chance(comparison: Comparison) -> bool:
    """Whether it shows a gain, but one whose interval includes 0."""
    if comparison.change is None or comparison.interval is None:
        return False
    low, _ = comparison.interval
    return low <= 0 < comparison.change
