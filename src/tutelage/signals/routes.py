"""What can teach one task under `Auto`, and which of it a group gets."""

from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from tutelage.rollout.groups import GroupSampler
from tutelage.rollout.setup import TaskSetup
from tutelage.rollout.types import Group, Rollout, is_tied
from tutelage.signals.diagnosis import Success
from tutelage.signals.hint_trial import HintTrial, HintVerdict
from tutelage.signals.hints import Hinter
from tutelage.signals.options import AutoOptions
from tutelage.signals.pauses import Pauses

Route = Literal["reward", "demonstration", "teacher", "hint"]
ROUTES: tuple[Route, ...] = ("reward", "demonstration", "teacher", "hint")

_STRONG_HINT = 0.5
"""A hint is weak if the model passes less often than this with it."""
_WEAKLY_HINTED = 2
"""The samples of a group that get a weak hint. More steps teach more than a whole group does."""
_STARVED = 0.25
"""The reward is starved while it teaches less than this share of the groups that are not solved."""

_NO_HINT = -1
"""In place of the index of the hint's wording."""


class TaskRoutes:
    """The routes of one task. All that it learns during a run is in `state`, so a resumed run routes alike."""

    def __init__(self, setup: TaskSetup, options: AutoOptions, *, has_teacher: bool) -> None:
        task = setup.task
        self._has_reward = bool(task.reward_names)
        self._has_teacher = has_teacher
        demonstrations = task.advisable_demonstrations
        self._demonstration_column = demonstrations.column if demonstrations else None
        self._success = Success(options.success_threshold, options.success_reward)

        # What the user has named is always used. A reward's feedback is the last resort.
        hint_column = options.hint_column if options.hint_column in task.columns else None
        has_surer_route = demonstrations or has_teacher
        self.has_any = bool(self._has_reward or has_surer_route or hint_column)
        """Whether the task offers a route at all."""
        self.may_hint = bool(hint_column or not has_surer_route)
        self._trial = HintTrial(setup, hint_column, self._success)
        self._verdict: HintVerdict | None = None
        self._pauses = Pauses(setup, self._success) if demonstrations else None
        self._first_pause = 0

        self._measured = torch.tensor(0, device="cpu")
        hints_unmeasured = self.may_hint and not self._has_reward
        self._wording = torch.tensor(0 if hints_unmeasured else _NO_HINT, device="cpu")
        self._hint_is_weak = torch.tensor(0, device="cpu")
        self._paused_after = torch.tensor(-1, device="cpu")
        self._paused_until = torch.tensor(0, device="cpu")
        """The batches between these two numbers are not sampled."""

    def state(self) -> dict[str, Tensor]:
        return {
            "measured": self._measured,
            "wording": self._wording,
            "hint_is_weak": self._hint_is_weak,
            "paused_after": self._paused_after,
            "paused_until": self._paused_until,
        }

    def measure(self, sampler: GroupSampler, seed: int) -> None:
        """Once in a run: whether the hint helps, and whether to imitate before anything is sampled."""
        if self._measured or not self._has_reward:
            return
        if self.may_hint:
            self._verdict = self._trial.run(sampler, seed)
            is_weak = self._verdict.pass_rate < _STRONG_HINT
            is_needless = is_weak and self._demonstration_column  # Imitating brings the first successes sooner.
            self._wording.fill_(self._verdict.wording if self._verdict.helps and not is_needless else _NO_HINT)
            self._hint_is_weak.fill_(is_weak)
        if self._pauses and self._failures_teach_nothing:
            self._first_pause = self._pauses.at_start(sampler, seed)
            self._paused_until.fill_(self._first_pause)
        self._measured.fill_(1)

    @property
    def hinter(self) -> Hinter | None:
        """None unless hints are in use."""
        return self._trial.hinters[int(self._wording)] if self._wording >= 0 else None

    def of(self, group: Group) -> list[Route]:
        if group[0].demonstrated:
            return ["demonstration"]
        if not is_tied(group):
            return ["reward"]
        if not self._success.none_in(group):
            return []
        routes: list[Route] = []
        if self._demonstration_column:
            routes.append("demonstration")
        if self._has_teacher:
            routes.append("teacher")
        if any(self._has_hint(rollout, group) for rollout in group):
            routes.append("hint")
        return routes

    def of_batch(self, groups: Sequence[Group]) -> dict[Rollout, list[Route]]:
        """For the rollouts of the task's groups in a batch."""
        by_group = [self.of(group) for group in groups]
        rewarded = by_group.count(["reward"])
        unsolved = sum(not is_tied(group) or self._success.none_in(group) for group in groups)
        is_starved = rewarded < _STARVED * unsolved
        offered = {}
        for group, routes in zip(groups, by_group, strict=True):
            hinted = self._to_hint(group, is_starved=is_starved) if "hint" in routes else []
            for rollout in group:
                offered[rollout] = [route for route in routes if route != "hint" or rollout in hinted]
        return offered

    def needs_samples(self, batch_number: int) -> bool:
        if not self._has_reward:
            return not self._failures_teach_nothing
        return not self._paused_after < batch_number < self._paused_until

    def note_groups(self, groups: Sequence[Group], batch_number: int) -> None:
        """Pause the sampling while imitating teaches more for its cost."""
        if not self._pauses or not self._failures_teach_nothing:
            return
        if pause := self._pauses.after(groups):
            self._paused_after.fill_(batch_number)
            self._paused_until.fill_(batch_number + 1 + pause)

    def plan(self) -> Iterator[str]:
        """In sentences for the user."""
        where = "Where every sample fails" if self._has_reward else "On every prompt"
        if self._has_reward:
            yield "Where the rewards of a group differ, they teach (GRPO)."
        if self._demonstration_column:
            yield f"{where}, the model imitates the column {self._demonstration_column!r} (SFT)."
        if self._has_teacher:
            yield f"{where}, the teacher teaches (OPD)."
        if self.may_hint:
            yield self._hint_plan(where)
        if self.hinter and self._hint_is_weak:
            yield "Even with the hint it mostly fails, so the hint is used sparingly, until the reward teaches."
        if self._first_pause:
            yield f"Many trial answers failed or ran on, so the first {self._first_pause} steps ask for no samples."
        if self._has_reward and self._failures_teach_nothing:
            yield "While samples fail and the reward adds little, most steps imitate and ask for no samples."

    @property
    def _failures_teach_nothing(self) -> bool:
        """Whether a group that fails gets only the demonstration, for which its samples were not needed."""
        return bool(self._demonstration_column) and not self._has_teacher and int(self._wording) == _NO_HINT

    def _to_hint(self, group: Group, *, is_starved: bool) -> list[Rollout]:
        """A weak hint serves only to bring the first successes. It teaches less than the reward, and costs more."""
        with_hint = [rollout for rollout in group if self._has_hint(rollout, group)]
        if not self._hint_is_weak:
            return with_hint
        return with_hint[:_WEAKLY_HINTED] if is_starved else []

    def _has_hint(self, rollout: Rollout, group: Group) -> bool:
        return self.hinter is not None and bool(self.hinter.hints(rollout, group))

    def _hint_plan(self, where: str) -> str:
        use = f"{where}, the model learns from itself with the hint (SDPO)." if self.hinter else "No hint is used."
        if not self._has_reward:
            return f"{use} Without a reward, whether the hint helps cannot be measured."
        if self._verdict is None:
            return f"{use} That was decided when the run began."
        comparison = self._verdict.comparison
        if comparison.interval is None:
            return f"{use} Too few of the samples that were tried failed and had feedback or a hint."
        scores = f"It scored {comparison.after:.2f} with the hint and {comparison.before:.2f} without"
        reason = ""
        if not self._verdict.helps:
            reason = ", which is no clear gain"
        elif not self.hinter:
            reason = ", which is too little beside demonstrations"
        return f"{use} {scores} on {comparison.prompts} prompts that it had failed{reason}."
