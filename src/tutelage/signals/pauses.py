"""For how many batches `Auto` only imitates. A demonstration costs a fraction of what a group of samples does."""

from collections.abc import Sequence
from statistics import fmean

from tutelage.rollout.demonstrations import Demonstrator
from tutelage.rollout.episode import GroupRequest
from tutelage.rollout.groups import GroupSampler
from tutelage.rollout.order import Order
from tutelage.rollout.setup import TaskSetup
from tutelage.rollout.types import Group, Rollout, is_tied
from tutelage.signals.diagnosis import Success

_LONG_PAUSE = 32
"""Batches at most, where the reward adds little to the demonstrations."""
_PAUSE_PER_GROUP = 4
"""One or two hard prompts say little about the reward, so a long pause rests on several groups."""
_SHORT_PAUSE = 8
"""Batches at most, where it adds more."""
_MANY = 0.25
"""The share of a batch's samples that must fail for a short pause."""
_MOST = 0.75
"""The share that counts as most: of the trial's answers that fail, and of the favoured replies."""

_TRIAL_PROMPTS = 8
_TRIAL_SAMPLES = 2
_SPARE_TOKENS = 16


class Pauses:
    """For a task with a reward and demonstrations."""

    def __init__(self, setup: TaskSetup, success: Success) -> None:
        self._setup = setup
        self._success = success
        self._demonstrator = Demonstrator(setup)

    def at_start(self, sampler: GroupSampler, seed: int) -> int:
        """Judged by a few trial answers. Before the model has learned to stop, one batch can cost dozens of steps."""
        groups = self._trial(sampler, seed)
        rollouts = [rollout for group in groups for rollout in group]
        if not rollouts or any(rollout.reward is None for rollout in rollouts):
            return 0  # The first batch will show what is wrong with the reward.
        if any(rollout.truncated and rollout.reasoning for rollout in rollouts):
            return 0  # Reasoning is not rambling.
        own_limit = self._setup.options.max_new_tokens
        cut_early = fmean(rollout.truncated and rollout.length < own_limit for rollout in rollouts)
        if cut_early >= 0.5:
            return _SHORT_PAUSE  # No longer, since these answers might still have come right.
        if self._failing(groups) >= _MOST and self._reward_adds_little(groups):
            return _LONG_PAUSE
        return 0

    def after(self, groups: Sequence[Group]) -> int:
        """Judged by the task's groups in the batch that was just sampled."""
        failing = self._failing(groups) if groups else 0
        if not failing:
            return 0
        if self._reward_adds_little(groups):
            return min(_LONG_PAUSE, _PAUSE_PER_GROUP * len(groups))
        a_whole_group_failed = any(is_tied(group) and self._success.none_in(group) for group in groups)
        return round(_SHORT_PAUSE * failing) if a_whole_group_failed and failing >= _MANY else 0

    def _failing(self, groups: Sequence[Group]) -> float:
        rollouts = [rollout for group in groups for rollout in group]
        return fmean(self._success.of(rollout) is False for rollout in rollouts)

    def _reward_adds_little(self, groups: Sequence[Group]) -> bool:
        """Whether the replies that it favours, if any, are mostly the demonstration itself.

        The policy gradient then estimates with noise the direction that imitating gives exactly.
        """
        are_shown = []
        for group in groups:
            shown = self._demonstrator.rollout(group[0].example).completion_ids
            are_shown += [rollout.completion_ids == shown for rollout in self._favoured(group)]
        return not are_shown or fmean(are_shown) >= _MOST

    def _favoured(self, group: Group) -> list[Rollout]:
        """The rollouts that succeeded, or scored above another."""
        rewards = {rollout: rollout.reward for rollout in group if rollout.reward is not None}
        lowest = min(rewards.values(), default=0.0)
        return [rollout for rollout, reward in rewards.items() if reward > lowest or self._success.of(rollout)]

    def _trial(self, sampler: GroupSampler, seed: int) -> list[Group]:
        """Answers that may not run far beyond the demonstrations' length. Empty where a batch costs little more."""
        task = self._setup.task
        options = self._setup.options
        if task.tools or task.environment or task.agent or any(example.tools for example in task.train):
            return []  # Several turns may well be longer than a demonstration.
        order = Order(len(task.train), seed)
        examples = [task.train[order.row_at(slot)] for slot in range(_TRIAL_PROMPTS)]
        longest = max(self._demonstrator.rollout(example).length for example in examples)
        limit = min(2 * longest + _SPARE_TOKENS, options.max_new_tokens)
        trial_tokens = _TRIAL_PROMPTS * _TRIAL_SAMPLES * limit
        batch_tokens = options.prompts_per_step * options.group_size * options.max_new_tokens
        if 2 * trial_tokens > batch_tokens:
            return []
        requests = []
        for slot, example in enumerate(examples):
            seeds = [(seed, 0, slot, index) for index in range(_TRIAL_SAMPLES)]
            requests.append(GroupRequest(example, seeds, max_new_tokens=limit))
        return sampler.groups(requests, 0, training=False)
