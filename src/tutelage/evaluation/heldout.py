"""Sampling and scoring held-out prompts, for `evaluate` and for a run's own evaluations alike."""

from collections.abc import Iterator, Sequence

import torch

from tutelage.data.types import Example
from tutelage.rollout.episode import GroupRequest
from tutelage.rollout.groups import GroupSampler
from tutelage.rollout.types import Batch, Group, Rollout, rewards_of
from tutelage.training.metrics import mean
from tutelage.training.trainer import Trainer

_SAMPLES_AT_ONCE = 1024


def sample_heldout(sampler: GroupSampler, examples: Sequence[Example], *, seed: int, samples: int) -> Iterator[Group]:
    """For each prompt the greedy answer and then `samples` sampled ones, scored.

    The random numbers follow from `seed` and the prompt's place, so every model and every step gets the same. Rewards
    always see step 0, or one that follows a schedule would show a gain where nothing was learnt.
    """
    requests = [GroupRequest.to_evaluate(example, seed, slot, samples) for slot, example in enumerate(examples)]
    at_once = max(1, _SAMPLES_AT_ONCE // (samples + 1))
    for start in range(0, len(requests), at_once):
        yield from sampler.groups(requests[start : start + at_once], 0, training=False)


def has_failed(rollout: Rollout) -> bool:
    return rollout.failure is not None


class HeldoutEvaluator:
    """The evaluations that a run makes of itself."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def evaluate(self) -> tuple[list[Group], list[list[float | None]]]:
        """A group for each prompt, and each rollout's reward, or without a reward its divergence."""
        trainer = self._trainer
        options = trainer.options
        groups: list[Group] = []
        values: list[list[float | None]] = []
        # Task by task, so that each gets the random numbers that it would get on its own.
        for task in trainer.task.members.values():
            sampled = sample_heldout(
                trainer.group_sampler, task.heldout, seed=options.seed, samples=options.eval_samples
            )
            own = list(sampled)
            groups += own
            if task.reward_names:
                values += [list(rewards_of(group).values) for group in own]
                continue
            for start in range(0, len(own), options.prompts_per_step):
                values += self._divergences(Batch(own[start : start + options.prompts_per_step]))
        return groups, values

    def _divergences(self, batch: Batch) -> list[list[float | None]]:
        """Each rollout's divergence per token, averaged over the teachers that read it.

        Where none did, it is the model's divergence from the prompt's demonstration: its negative log-likelihood.
        """
        objective = self._trainer.annotate(batch, batch.groups)
        with torch.no_grad():
            self._trainer.run(objective)
        by_teacher = dict(zip(objective.rollouts, objective.by_rollout("divergence"), strict=True))
        from_demonstration = {}
        for rollout, losses in zip(objective.rollouts, objective.by_rollout("nll"), strict=True):
            if rollout.demonstrated:
                from_demonstration[id(rollout.example)] = losses
        divergences = []
        for group in batch.groups:
            losses = from_demonstration.get(id(group[0].example), [])
            divergences.append([mean(by_teacher[rollout] or losses) for rollout in group])
        return divergences
