"""Scoring the policy on the held-out prompts."""

from tutelage.rollout.collect import Job
from tutelage.rollout.types import Group
from tutelage.training.trainer import Trainer


def sample_heldout(trainer: Trainer) -> list[Group]:
    """For each held-out prompt, the greedy answer and then the sampled ones.

    Every evaluation of a run uses the same random numbers, and none that training uses: its steps count from 1.
    """
    seed, samples = trainer.options.seed, range(trainer.options.eval_samples)
    jobs = [
        Job(example, [None, *((seed, 0, slot, index) for index in samples)])
        for slot, example in enumerate(trainer.task.heldout)
    ]
    return trainer.collector.collect(jobs)
