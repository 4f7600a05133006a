"""Scoring models on a task, and comparing them."""

import gc
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from statistics import fmean
from typing import Any

from tutelage import notices
from tutelage.chat.loading import is_hub_name
from tutelage.distributed.ranks import Ranks
from tutelage.errors import require
from tutelage.evaluation.heldout import has_failed, sample_heldout
from tutelage.evaluation.models import Candidate, Model
from tutelage.evaluation.options import LOADING, EvaluationOptions
from tutelage.evaluation.scores import Evaluation, ModelScores, pass_at
from tutelage.model.options import ModelOptions
from tutelage.model.policy import Policy, ranks_for
from tutelage.rollout.types import Group, rewards_of
from tutelage.runs.display import Display
from tutelage.runs.prompt_scores import PromptScores, compare, means
from tutelage.signals.diagnosis import Success
from tutelage.tasks.mixture import AnyTask, about, counted_overall, require_task
from tutelage.training.metrics import mean


def evaluate(models: Model | Sequence[Model], task: AnyTask, *, tokenizer: Any = None, **options: Any) -> Evaluation:
    """Score each model on the task's held-out prompts, or on all rows if it has none, and compare it with the first.

    A model is a Hub name, a loaded model, a `Policy`, a `Run`, or the folder of a model, an adapter, a run or a
    checkpoint. They are loaded one at a time. A mixture's `tasks` each get an evaluation of their own too.
    The options are those of `EvaluationOptions`.
    """
    settings = EvaluationOptions.from_dict(options)
    _require_rewards(task, settings)
    given: list[Any] = list(models) if isinstance(models, list | tuple) else [models]
    require(given, "There is no model to evaluate. Name one or more.")
    on_the_hub = any(map(is_hub_name, given))
    require(on_the_hub or not settings.revision, "revision has no effect, since no model is a Hub name. Leave it out.")
    loading = {name: getattr(settings, name) for name in LOADING if name in options}
    ranks = given[0].ranks if isinstance(given[0], Policy) else ranks_for(ModelOptions(device=settings.device))
    date = ranks.first(datetime.now)
    candidates = [Candidate(model, task, tokenizer, settings, loading, date) for model in given]

    results = []
    with Display(0, quiet=settings.quiet, silent=ranks.rank > 0) as display, notices.sent_to(display.warn):
        for note in task.notes:
            if "Evaluation is off" not in note:  # That holds only for a run.
                notices.notify(note)
        for name, member in task.members.items():
            if not member.reward_names:
                notices.notify(about(name, "It has no reward, so it is left out."))
        for candidate in candidates:
            results.append(_score(candidate, task, settings, ranks, display))
            gc.collect()  # The next model may need this one's memory.

    by_task = {}
    for name in filter(None, results[0]):
        by_task[name] = _compared([result[name] for result in results], task, [name], settings)
    overall = _compared([result[None] for result in results], task, _overall(task), settings)
    return replace(overall, tasks=by_task)


def _overall(task: AnyTask) -> list[str]:
    """The members that count in the overall figures: as in a run, if it had rewards to go by."""
    if task.metric == "reward":
        return counted_overall(task)
    return [name for name, member in task.members.items() if member.reward_names]


def _compared(
    results: Sequence["_Results"], task: AnyTask, names: Sequence[str], options: EvaluationOptions
) -> Evaluation:
    baseline, *others = results
    scores = [baseline.summarise(None), *(result.summarise(baseline) for result in others)]
    members = [task.members[name] for name in names]
    prompts = sum(len(member.heldout or member.train) for member in members)
    return Evaluation(scores, prompts, options.eval_samples, all(member.heldout for member in members))


def _require_rewards(task: AnyTask, options: EvaluationOptions) -> None:
    require_task(task)
    require(task.reward_names, "There is nothing to score the models with. Give the task a reward (--reward).")
    require(
        options.success_reward in (None, "total", *task.reward_names),
        f"success_reward must be 'total' or one of {task.reward_names}, not {options.success_reward!r}.",
    )


def _score(
    candidate: Candidate, task: AnyTask, options: EvaluationOptions, ranks: Ranks, display: Display
) -> dict[str | None, "_Results"]:
    """By task, and overall under None."""
    name = candidate.name
    if candidate.has_seen_prompts:
        notices.notify(f"{name} had some of these prompts among its training rows. Use the run's own holdout.")
    display.say(f"Loading {name}")
    sampler = candidate.load(ranks)
    overall = _Results(name, task.reward_names if "" in task.members else [], options)
    results: dict[str | None, _Results] = {None: overall}
    failures = []
    for task_name, member in task.members.items():
        if not member.reward_names:
            continue
        examples = member.heldout or member.train
        display.say(about(task_name, f"Sampling {len(examples)} prompts"))
        receivers = [overall] if task_name in _overall(task) else []
        if task_name:
            results[task_name] = _Results(name, member.reward_names, options)
            receivers.append(results[task_name])
        for group in sample_heldout(sampler, examples, seed=options.seed, samples=options.eval_samples):
            for receiver in receivers:
                receiver.add(group)
            failures += [rollout.failure for rollout in group if rollout.failure]
    if failures:
        what = "The agent" if all(failure.kind == "agent" for failure in failures) else "Scoring"
        notices.notify(
            f"{what} failed on {len(failures)} answer(s) of {name}, which count as low scores. {failures[0].message}"
        )
    sampler.close()
    return results


class _Results:
    """One model's scores, gathered a prompt at a time so that the rollouts need not be kept."""

    def __init__(self, model: str, reward_names: Sequence[str], options: EvaluationOptions) -> None:
        self._model = model
        self._reward_names = reward_names
        self._pass_at = options.pass_at
        self._success = Success(options.success_threshold, options.success_reward)
        self._by_metric: dict[str, list[PromptScores]] = defaultdict(list)
        self._lengths: list[int] = []
        self._truncated = 0
        self._unscored = 0

    def add(self, group: Group) -> None:
        """`group` has the greedy answer first."""
        greedy, *sampled = group
        rewards = rewards_of(sampled)
        self._by_metric["mean"].append(rewards)
        self._by_metric["greedy"].append(rewards_of([greedy]))

        verdicts = [False if has_failed(rollout) else self._success.of(rollout) for rollout in sampled]
        judged = [verdict for verdict in verdicts if verdict is not None]
        for k in self._pass_at:
            chance = pass_at(k, sum(judged), len(judged))
            self._by_metric[f"pass@{k}"].append(PromptScores([chance], [any(rewards.failed)]))

        if len(self._reward_names) > 1:
            for name in self._reward_names:
                values = [rollout.rewards[name] for rollout in sampled]
                self._by_metric[f"reward/{name}"].append(PromptScores(values, rewards.failed, rewards.forfeited))

        self._lengths += [rollout.length for rollout in sampled]
        self._truncated += sum(rollout.truncated for rollout in sampled)
        self._unscored += sum(rollout.reward is None for rollout in sampled)

    def summarise(self, baseline: "_Results | None") -> ModelScores:
        by_prompt = {}
        differences = {}
        for metric, prompts in self._by_metric.items():
            if baseline is None:
                by_prompt[metric] = means(prompts)
            else:
                by_prompt[metric] = means(prompts, baseline._by_metric[metric])
                differences[metric] = compare(baseline._by_metric[metric], prompts)
        return ModelScores(
            model=self._model,
            figures={metric: mean(values) for metric, values in by_prompt.items()},
            by_prompt=by_prompt,
            differences=differences,
            truncated=self._truncated / len(self._lengths),
            unscored=self._unscored,
            length=fmean(self._lengths),
        )
