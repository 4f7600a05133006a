"""Scoring models on a task, and comparing them."""

import copy
import gc
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn

from tutelage.api.options import LOADING, EvaluationOptions
from tutelage.api.scores import Evaluation, Scores, Values, pass_at
from tutelage.errors import require
from tutelage.model.chat import Chat
from tutelage.model.loading import Source, name_of
from tutelage.model.policy import Policy
from tutelage.rollout.collect import Collector, Job, Setup
from tutelage.rollout.options import BatchOptions
from tutelage.rollout.types import Group, Rollout
from tutelage.runs.display import Display
from tutelage.runs.result import Comparison, Run
from tutelage.sampling.options import SamplingOptions
from tutelage.sampling.sampler import LocalSampler
from tutelage.tasks.task import Task
from tutelage.training.metrics import mean

Model = Source | Policy | Run
_SAMPLES_AT_ONCE = 1024


def evaluate(models: Model | Sequence[Model], task: Task, *, tokenizer: Any = None, **options: Any) -> Evaluation:
    """Score each model on the task's held-out prompts, or on all rows if it has none, and compare it with the first.

    A model is a Hub name, a loaded model, a `Policy`, a `Run`, or the folder of a model, an adapter, a run or a
    checkpoint. They are loaded one at a time. The options are those of `EvaluationOptions`.
    """
    settings = EvaluationOptions.from_dict(options)
    require(isinstance(task, Task), f"The task must be a tutelage.Task, not {type(task).__name__}.")
    require(task.reward_names, "There is nothing to score the models with. Give the task a reward (--reward).")
    require(
        settings.success_reward in (None, "total", *task.reward_names),
        f"success_reward must be 'total' or one of {task.reward_names}, not {settings.success_reward!r}.",
    )
    given: list[Any] = list(models) if isinstance(models, list | tuple) else [models]
    require(given, "There is no model to evaluate. Name one or more.")
    entries = [_Entry(model, task, tokenizer, settings, set(options)) for model in given]
    results: list[Scores] = []
    with Display(0, quiet=settings.quiet) as display:
        for note in task.notes if task.heldout else (n for n in task.notes if not n.startswith("Evaluation is off")):
            display.warn(note)
        for entry in entries:
            results.append(entry.score(results[0] if results else None, display))
            gc.collect()  # The next model may need this one's memory.
    return Evaluation(results, len(task.heldout or task.train), settings.eval_samples, bool(task.heldout))


class _Entry:
    """One model. All that can be refused without its weights is refused at once, before any other model has run."""

    def __init__(self, model: Model, task: Task, tokenizer: Any, options: EvaluationOptions, named: set[str]) -> None:
        self._task, self._options, self._tokenizer = task, options, tokenizer
        model = model.folder if isinstance(model, Run) else model
        self._source = _located(model)
        self._is_checkpoint = isinstance(self._source, Path) and (self._source / "state.json").is_file()
        if isinstance(self._source, Policy):
            loading = sorted(named & set(LOADING) - {"seed"}) + ["tokenizer"] * (tokenizer is not None)
            require(not loading, f"The policy is loaded already. Give {', '.join(loading)} to Policy() instead.")
            self._setup(self._source.chat)
            self._name = self._source.name or "policy"
        else:
            require(
                not self._is_checkpoint or tokenizer is None, "A checkpoint has its tokenizer. Leave tokenizer out."
            )
            if not self._is_checkpoint:
                self._tokenizer = self._setup(Chat(self._source, tokenizer)).chat
            self._name = os.fspath(model) if isinstance(model, str | os.PathLike) else name_of(self._source) or "model"

    def score(self, first: Scores | None, display: Display) -> Scores:
        display.say(f"Loading {self._name}")
        policy, options = self._load(), self._options
        collector = Collector(self._setup(policy.chat), policy, LocalSampler(policy, options))
        examples, size = self._task.heldout or self._task.train, max(1, _SAMPLES_AT_ONCE // (options.eval_samples + 1))
        by_prompt: dict[str, Values] = {}
        lengths, truncated, unscored = [], 0, 0
        for start in range(0, len(examples), size):
            display.say(f"Sampling prompts {start + 1} to {min(start + size, len(examples))} of {len(examples)}")
            jobs = [
                Job(example, [None, *((options.seed, 0, slot, index) for index in range(options.eval_samples))])
                for slot, example in enumerate(examples[start : start + size], start)
            ]
            for group in collector.collect(jobs):
                for name, value in self._figures(group[0], group[1:]).items():
                    by_prompt.setdefault(name, []).append(value)
                lengths += [rollout.length for rollout in group[1:]]
                truncated += sum(rollout.truncated for rollout in group[1:])
                unscored += sum(rollout.reward is None for rollout in group[1:])
        while policy.notes:
            display.warn(policy.notes.pop(0))
        figures = {name: mean(values) for name, values in by_prompt.items()}
        differences = {name: Comparison.of(first.by_prompt[name], by_prompt[name]) for name in figures} if first else {}
        return Scores(self._name, figures, by_prompt, differences, truncated / len(lengths), unscored, fmean(lengths))

    def _figures(self, greedy: Rollout, sampled: Group) -> dict[str, float | None]:
        options, names = self._options, self._task.reward_names
        judged = (rollout.rewards.get(options.success_reward or names[0], rollout.reward) for rollout in sampled)
        passes = [value >= options.success_threshold for value in judged if value is not None]
        return {
            "mean": mean(rollout.reward for rollout in sampled),
            "greedy": greedy.reward,
            **{f"pass@{k}": pass_at(k, sum(passes), len(passes)) for k in options.pass_at},
            **{f"reward/{name}": mean(r.rewards[name] for r in sampled) for name in names if len(names) > 1},
        }

    def _setup(self, chat: Chat) -> Setup:
        sampling = {option.name: getattr(self._options, option.name) for option in fields(SamplingOptions)}
        setup = Setup(self._task, chat, BatchOptions(**sampling))
        setup.check()
        return setup

    def _load(self) -> Policy:
        source, loading = self._source, {name: getattr(self._options, name) for name in LOADING}
        if isinstance(source, Policy):
            return source
        if isinstance(source, Path) and self._is_checkpoint:
            from tutelage.api.export import load_checkpoint

            # A checkpoint's run has settings of its own, which only a value that the user chose may override.
            chosen = {name: value for name, value in loading.items() if value != getattr(EvaluationOptions, name)}
            chosen.pop("seed", None)
            return load_checkpoint(source, **chosen)
        return Policy(borrowed(source), tokenizer=self._tokenizer, **loading)


def borrowed(model: Source) -> Source:
    """A `Policy` takes over a loaded model and gives it an adapter, so a look at one needs a copy."""
    return copy.deepcopy(model) if isinstance(model, nn.Module) else model


def _located(model: Source | Policy) -> Source | Policy:
    """A run stands for its final model."""
    if not isinstance(model, str | os.PathLike) or not (path := Path(model)).is_dir():
        return model
    if (path / "state.json").is_file() or not (path / "run.json").is_file():
        return path
    saved = sorted(str(state.parent) for state in path.glob("checkpoints/step-*/state.json"))
    advice = f"Name one of its checkpoints: {', '.join(saved)}." if saved else "Finish the run first."
    require((path / "model").is_dir(), f"The run {path} has not finished, so it has no model yet. {advice}")
    return path / "model"
