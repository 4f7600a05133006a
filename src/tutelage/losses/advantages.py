"""Rewards relative to their group."""

import statistics
from collections.abc import Sequence
from typing import Literal

Rewards = Sequence[float | None]


def advantages(groups: Sequence[Rewards], scale: Literal["group", "batch", "none"]) -> list[list[float]]:
    """(R - group mean) / (s + 1e-4), with s the sample deviation of the group or the batch, or no division.

    A reward of None is left out of mean and deviation and gets 0. `statistics` works in exact fractions, so equal
    rewards give exactly 0.
    """
    scored = [[reward for reward in group if reward is not None] for group in groups]
    whole = _deviation([reward for group in scored for reward in group]) if scale == "batch" else 0.0
    result = []
    for group, rewards in zip(groups, scored, strict=True):
        mean = statistics.mean(rewards or [0.0])
        divisor = 1.0 if scale == "none" else (_deviation(rewards) if scale == "group" else whole) + 1e-4
        result.append([0.0 if reward is None else (reward - mean) / divisor for reward in group])
    return result


def tied(rewards: Rewards) -> bool:
    """Whether every advantage in the group is 0."""
    return len(set(rewards) - {None}) < 2


def _deviation(rewards: Sequence[float]) -> float:
    return statistics.stdev(rewards) if len(rewards) > 1 else 0.0
