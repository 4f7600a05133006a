"""A whole run: evaluate, train, evaluate again, and write it all to a folder."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from itertools import count
from pathlib import Path
from typing import Any

from tutelage.api import records
from tutelage.errors import require
from tutelage.model.chat import text_of
from tutelage.model.loading import Source, name_of
from tutelage.model.policy import Policy
from tutelage.rollout.collect import Setup
from tutelage.runs.display import Display
from tutelage.runs.files import replacing, write_json
from tutelage.runs.folder import RunFolder
from tutelage.runs.result import Comparison, Run
from tutelage.signals.base import Metrics, Signal
from tutelage.signals.grpo import GRPO
from tutelage.tasks.task import Task
from tutelage.training.advice import Advisor
from tutelage.training.evaluation import measure, metric_of, sample_heldout
from tutelage.training.options import RunOptions, TrainerOptions
from tutelage.training.trainer import Trainer, chat_of, checked_signals


def train(
    model: Source | Policy,
    task: Task,
    signals: Signal | Sequence[Signal] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    callback: Callable[[Metrics], object] | None = None,
    **options: Any,
) -> Run:
    """Train `model` on `task` from `signals`, by default `GRPO()`, and return the verdict.

    The run is written to `out`, by default a new folder under runs/. `callback` gets each step's metrics. The options
    are those of `RunOptions`.
    """
    settings = RunOptions.from_dict(options)
    setup = Setup(task, chat_of(model, tokenizer), settings, may_be_stale=False)
    named = checked_signals(GRPO() if signals is None else signals, setup)
    path = Path(out) if out is not None else next(p for n in count(1) if not (p := Path("runs", str(n))).exists())
    description = {
        "model": model.name if isinstance(model, Policy) else name_of(model),
        **asdict(settings),
        "task": task.describe(),
        "signals": {name: records.of_signal(signal) for name, signal in named.items()},
    }
    own = {field.name: options[field.name] for field in fields(TrainerOptions) if field.name in options}
    with RunFolder(path) as folder, Display(settings.steps, quiet=settings.quiet) as display:
        require(not any(folder.lengths().values()), f"{path} holds a run already. Choose another folder (--out).")
        display.say(f"Loading {description['model'] or 'the model'}")
        chat = None if isinstance(model, Policy) and tokenizer is None else setup.chat
        trainer = Trainer(model, task, list(named.values()), tokenizer=chat, **own)
        folder.describe(description, task.fingerprint, records.of_defaults(trainer))
        folder.rewind({})
        return _Loop(trainer, folder, display, callback).run()


class _Loop:
    def __init__(
        self, trainer: Trainer, folder: RunFolder, display: Display, callback: Callable[[Metrics], object] | None
    ) -> None:
        self._trainer, self._folder, self._display, self._callback = trainer, folder, display, callback
        self._advisor = Advisor(trainer.signals, trainer.options.steps)

    def run(self) -> Run:
        trainer = self._trainer
        self._warn(trainer.task.notes)
        self._evaluate()
        while trainer.steps_done < trainer.options.steps:
            self._step()
        self._evaluate()
        with replacing(self._folder.path / "model") as partial:
            trainer.policy.save(partial)
        run = self._verdict()
        write_json(self._folder.path / "summary.json", run.summary())
        return run

    def _step(self) -> None:
        batch = self._trainer.sample()
        metrics = self._trainer.update(batch)
        step, chat = self._trainer.steps_done, self._trainer.setup.chat
        self._folder.append("rollouts", (records.of_rollout(r, step, chat) for r in batch.sampled))
        self._folder.append("metrics", [metrics])
        shown = batch.rollouts[0]
        self._display.step(
            metrics, text_of(self._trainer.setup.style.messages(shown.example.prompt)[-1]), shown.completion
        )
        self._warn(self._advisor.watch(metrics))
        if self._callback:
            self._callback(metrics)

    def _evaluate(self) -> None:
        trainer = self._trainer
        if trainer.task.heldout:
            self._display.say(f"Evaluating on {len(trainer.task.heldout)} held-out prompts")
            groups = sample_heldout(trainer)
            values = measure(trainer, groups)
            self._folder.append("evaluations", records.of_evaluation(groups, values, trainer.steps_done))

    def _verdict(self) -> Run:
        evaluations = list(self._folder.read("evaluations"))
        sides = [[line for line in evaluations if line["step"] == step] for step in (0, self._trainer.steps_done)]
        sampled, greedy = (
            Comparison.of(*([line[key] for line in side] for side in sides)) for key in ("sampled", "greedy")
        )
        return Run(**vars(sampled), folder=self._folder.path, metric=metric_of(self._trainer), greedy=greedy)

    def _warn(self, sentences: list[str]) -> None:
        for sentence in [*sentences, *self._trainer.policy.notes]:
            self._display.warn(sentence)
        self._trainer.policy.notes.clear()
