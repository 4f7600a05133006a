"""Measuring whether a hint helps a model. A small one often cannot use it, and then has nothing to teach itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from tutelage.rollout.episode import GroupRequest
from tutelage.rollout.groups import GroupSampler
from tutelage.rollout.order import Order
from tutelage.rollout.setup import TaskSetup
from tutelage.rollout.types import Group, Rollout, rewards_of
from tutelage.runs.prompt_scores import compare, gain_may_be_chance
from tutelage.runs.result import Comparison
from tutelage.signals.diagnosis import Success
from tutelage.signals.hints import Hinter
from tutelage.signals.options import SDPOOptions

_PROMPTS_AT_A_TIME = 16
_PROMPTS_AT_MOST = 32
_ENOUGH_FAILURES = 12
_PROMPTS_COMPARED = 16
_SAMPLES_BY_ROUND = ((1, 2), (3, 4))
"""The last numbers of their seeds. The failure itself has 0."""


@dataclass(frozen=True)
class HintVerdict:
    """The best wording of the hint, and how the model scores without it (`before`) and with it (`after`)."""

    wording: int = 0
    comparison: Comparison = Comparison()  # noqa: RUF009 (it is frozen)
    pass_rate: float = 0.0
    """The share of the answers with the hint that succeeded."""

    @property
    def helps(self) -> bool:
        interval = self.comparison.interval
        return interval is not None and interval[0] > 0


@dataclass(frozen=True)
class _Failure:
    """A failed sample that has a hint."""

    slot: int
    rollout: Rollout
    hinted_prompts: list[list[int]]
    """One for each wording."""


class HintTrial:
    """The hints of one task, in two wordings: SDPO's own, and a bare one, which small models follow more often."""

    def __init__(self, setup: TaskSetup, hint_column: str | None, success: Success) -> None:
        # A hint is only for groups in which no sample succeeded, so there is never a sibling to show.
        usual = SDPOOptions(use_sibling=False, hint_column=hint_column)
        bare = replace(usual, template="{question}\n{hint}", feedback_template="{text}")
        if hint_column:
            bare = replace(bare, column_template="{text}")
        self.hinters = [Hinter(usual, setup), Hinter(bare, setup)]
        self._examples = setup.task.train
        self._success = success

    def run(self, sampler: GroupSampler, seed: int) -> HintVerdict:
        """Answer prompts that the model has just failed again, without their hints and with them.

        A second round of samples is paid for only if the first shows a gain that may be chance.
        """
        verdict = HintVerdict()
        failures = self._failures(sampler, seed)
        if len(failures) < 2:
            return verdict
        arms = 1 + len(self.hinters)
        answers: list[Group] = [[] for _ in range(len(failures) * arms)]
        for samples in _SAMPLES_BY_ROUND:
            # In one call, the requests of a question can share its tokens.
            requests = [request for failure in failures for request in self._requests(failure, seed, samples)]
            for so_far, group in zip(answers, sampler.groups(requests, 0, training=False), strict=True):
                so_far += group
            without_hint, *by_wording = (answers[arm::arms] for arm in range(arms))
            verdicts = [self._verdict(wording, without_hint, hinted) for wording, hinted in enumerate(by_wording)]
            verdict = max(verdicts, key=lambda verdict: (verdict.helps, verdict.comparison.change or 0))
            if not gain_may_be_chance(verdict.comparison):
                break
        return verdict

    def _verdict(self, wording: int, without_hint: Sequence[Group], hinted: Sequence[Group]) -> HintVerdict:
        comparison = compare([rewards_of(group) for group in without_hint], [rewards_of(group) for group in hinted])
        pass_rate = fmean(bool(self._success.of(rollout)) for group in hinted for rollout in group)
        return HintVerdict(wording, comparison, pass_rate)

    def _requests(self, failure: _Failure, seed: int, samples: Sequence[int]) -> list[GroupRequest]:
        """Without the hint, and then with it in each wording."""
        rollout = failure.rollout
        # An environment is seeded by all but the last number of a seed, so the game stays that of the failure.
        plain = GroupRequest(rollout.example, [(seed, 0, failure.slot, sample) for sample in samples])
        requests = [plain]
        for hinter, prompt in zip(self.hinters, failure.hinted_prompts, strict=True):
            call_prompt = partial(hinter.call_prompt, rollout, hinter.hints(rollout, [rollout]))
            requests.append(replace(plain, prompt_ids=prompt, call_prompt=call_prompt))
        return requests

    def _failures(self, sampler: GroupSampler, seed: int) -> list[_Failure]:
        order = Order(len(self._examples), seed)
        all_slots = range(min(_PROMPTS_AT_MOST, len(self._examples)))
        failures = []
        for start in all_slots[::_PROMPTS_AT_A_TIME]:
            slots = all_slots[start : start + _PROMPTS_AT_A_TIME]
            requests = [GroupRequest(self._examples[order.row_at(slot)], [(seed, 0, slot, 0)]) for slot in slots]
            for slot, (rollout,) in zip(slots, sampler.groups(requests, 0, training=False), strict=True):
                if not self._success.of(rollout) and (prompts := self._hinted_prompts(rollout)):
                    failures.append(_Failure(slot, rollout, prompts))
            if len(failures) >= _ENOUGH_FAILURES:
                break
        return failures[:_PROMPTS_COMPARED]

    def _hinted_prompts(self, rollout: Rollout) -> list[list[int]]:
        """Empty unless the rollout has a hint, which fits in every wording."""
        hints = self.hinters[0].hints(rollout, [rollout])
        if not hints:
            return []
        prompts = [prompt for hinter in self.hinters if (prompt := hinter.prompt(rollout, hints))]
        return prompts if len(prompts) == len(self.hinters) else []
