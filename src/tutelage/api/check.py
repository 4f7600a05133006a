"""A dry run: a few batches at a learning rate of 0, and what they say about the real one."""

import gc
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from tutelage.api import findings
from tutelage.api.evaluate import borrowed
from tutelage.api.findings import Check, Finding
from tutelage.api.options import CheckOptions
from tutelage.model.chat import text_of
from tutelage.model.loading import Source
from tutelage.model.policy import Policy
from tutelage.rollout.collect import Collector, Job, Setup
from tutelage.rollout.types import Batch, Rollout
from tutelage.runs.display import Display
from tutelage.runs.result import Comparison
from tutelage.sampling.sampler import LocalSampler
from tutelage.signals.base import Metrics, Signal
from tutelage.signals.grpo import GRPO
from tutelage.signals.opd import OPD
from tutelage.signals.sdpo import SDPO
from tutelage.tasks.task import Task
from tutelage.training.metrics import mean
from tutelage.training.options import RunOptions, TrainerOptions
from tutelage.training.trainer import Trainer, chat_of, checked_signals


@dataclass(frozen=True)
class _Probe:
    """A prompt on which a signal taught, to be answered afresh with and without the signal's advantage."""

    job: Job
    hint_prompt: list[int] | None


def check(
    model: Source | Policy,
    task: Task,
    signals: Signal | Sequence[Signal] | None = None,
    *,
    tokenizer: Any = None,
    batches: int = CheckOptions.batches,
    **options: Any,
) -> Check:
    """Try the first `batches` of what `train` would do with these arguments, and say whether it can learn.

    No weight changes and no file is written.
    """
    settings, count = RunOptions.from_dict(options), CheckOptions(batches=batches).batches
    setup = Setup(task, chat_of(model, tokenizer), settings, may_be_stale=False)
    named = checked_signals(GRPO() if signals is None else signals, setup)
    own = {field.name: options[field.name] for field in fields(TrainerOptions) if field.name in options}
    with Display(0, quiet=settings.quiet) as display:
        display.say("Loading the model")
        student, chat = (model, tokenizer) if isinstance(model, Policy) else (borrowed(model), setup.chat)
        trial = _Trial(Trainer(student, task, list(named.values()), tokenizer=chat, **own | {"lr": 0.0}), display)
        del student
        return trial.run(min(count, settings.steps), named, settings)


class _Trial:
    def __init__(self, trainer: Trainer, display: Display) -> None:
        self._trainer, self._display = trainer, display
        self._probes: dict[str, list[_Probe]] = {name: [] for name in trainer.signals}

    def run(self, batches: int, signals: Mapping[str, Signal], options: RunOptions) -> Check:
        """`signals` are copies that were never started, and so hold no weights."""
        setup, device = self._trainer.setup, self._trainer.policy.network.device
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        steps = [self._step(step, batches) for step in range(1, batches + 1)]
        rollouts = [rollout for batch, _ in steps for rollout in batch.sampled]
        names = dict.fromkeys(name for _, metrics in steps for name in metrics if name not in ("step", "lr"))
        figures = {name: mean(metrics.get(name) for _, metrics in steps) for name in names}
        figures |= _sample_figures(rollouts, setup.task, signals) | _cost(figures, setup.task, options, device)
        notes = [Finding("note", text) for text in (*setup.task.notes, *self._trainer.policy.notes)]
        self._trainer.policy.notes.clear()
        comparisons = self._compare(signals, setup) if setup.task.reward_names else {}
        found = [
            *findings.of_samples(figures, len(rollouts), options.max_new_tokens),
            *(
                one
                for name in signals
                for one in findings.of_signal(name, signals[name], figures, comparisons.get(name))
            ),
            *findings.of_cost(figures, options.steps, str(device), len(setup.task.heldout)),
            *notes,
        ]
        shown = max(rollouts, key=lambda rollout: (rollout.reward is not None, rollout.reward))
        example = text_of(setup.style.messages(shown.example.prompt)[-1]), shown.completion
        return Check(findings.can_learn(figures, signals), found, figures, comparisons, example)

    def _step(self, step: int, batches: int) -> tuple[Batch, Metrics]:
        trainer, size = self._trainer, self._trainer.options.group_size
        self._display.say(f"Trying batch {step} of {batches}")
        batch = trainer.sample()
        metrics = trainer.update(batch)
        for named in trainer.annotate(batch, batch.groups).terms:
            if isinstance(trainer.signals[named.signal], OPD | SDPO):
                taught = {r.group: r for r, weight in zip(batch.rollouts, named.term.weights, strict=True) if weight}
                # Fresh samples, since a hint exists because of how the first ones scored. Their game stays the same.
                for slot, rollout in taught.items():
                    seeds = [(trainer.options.seed, step, slot, size + index) for index in range(size)]
                    hinted = isinstance(trainer.signals[named.signal], SDPO)
                    prompt = named.term.teacher_prompt(rollout) if hinted else None
                    self._probes[named.signal].append(_Probe(Job(rollout.example, seeds), prompt))
        return batch, metrics

    def _compare(self, signals: Mapping[str, Signal], setup: Setup) -> dict[str, Comparison]:
        """The student's rewards against those with a hint, and against each teacher's. Ends the trainer's life."""
        probes = {name: some for name, some in self._probes.items() if some and not _is_served(signals[name])}
        comparisons, alone = {}, {}
        for name, some in probes.items():
            self._display.say(f"Comparing with and without {name.upper()}'s teacher")
            alone[name] = _rewards(self._trainer.source.collector, [probe.job for probe in some])
            if isinstance(signals[name], SDPO):
                hinted = [replace(probe.job, prompt_ids=probe.hint_prompt) for probe in some]
                comparisons[name] = Comparison.of(alone[name], _rewards(self._trainer.source.collector, hinted))
        loading = self._trainer.policy.options
        del self._trainer
        for name, some in probes.items():
            if isinstance(signal := signals[name], OPD):
                gc.collect()  # The teacher is loaded again, to sample, in the memory that training has left.
                device, precision = signal.device or loading.device, signal.precision or loading.precision
                taught = _teacher_rewards(signal, setup, [probe.job for probe in some], device, precision)
                comparisons[name] = Comparison.of(alone[name], taught)
        return comparisons


def _is_served(signal: Signal) -> bool:
    return isinstance(signal, OPD) and isinstance(signal.teacher, str) and "://" in signal.teacher


def _rewards(collector: Collector, jobs: list[Job]) -> list[float | None]:
    return [mean(rollout.reward for rollout in group) for group in collector.collect(jobs)]


def _teacher_rewards(signal: OPD, setup: Setup, jobs: list[Job], device: str, precision: str) -> list[float | None]:
    nameless = getattr(signal.teacher, "name_or_path", None) == "" and signal.tokenizer is None
    tokenizer = setup.chat.tokenizer if nameless else signal.tokenizer
    teacher = Policy(borrowed(signal.teacher), tokenizer=tokenizer, device=device, precision=precision)
    style = replace(setup.style, system_prompt=signal.system_prompt) if signal.system_prompt else setup.style
    collector = Collector(replace(setup, chat=teacher.chat), teacher, LocalSampler(teacher, setup.options))
    return _rewards(
        collector, [replace(job, prompt_ids=teacher.chat.encode(job.example.prompt, style)) for job in jobs]
    )


def _sample_figures(rollouts: list[Rollout], task: Task, signals: Mapping[str, Signal]) -> Metrics:
    """A pass is what SDPO takes for a success."""
    figures: Metrics = {}
    if task.reward_names:
        sdpo = next((signal for signal in signals.values() if isinstance(signal, SDPO)), SDPO())
        judged = (r.rewards.get(sdpo.success_reward or task.reward_names[0], r.reward) for r in rollouts)
        figures["pass_rate"] = mean(value >= sdpo.success_threshold for value in judged if value is not None)
        figures["pass_threshold"] = sdpo.success_threshold
        figures["unscored_share"] = mean(rollout.reward is None for rollout in rollouts)
    if task.tools or task.environment:
        figures["turns"] = mean(rollout.turns for rollout in rollouts)
    if task.tools:
        calls, errors = sum(r.tool_calls for r in rollouts), sum(r.tool_errors for r in rollouts)
        figures["tool_use"] = mean(rollout.tool_calls > 0 for rollout in rollouts)
        figures["tool_error_share"] = errors / calls if calls else None
    return figures


def _cost(figures: Metrics, task: Task, options: RunOptions, device: torch.device) -> Metrics:
    per_sample = (figures["sampling_seconds"] or 0) / (options.prompts_per_step * options.group_size)
    every = getattr(options, "eval_every", None)
    evaluations = 2 + ((options.steps - 1) // every if every else 0)
    evaluating = evaluations * len(task.heldout) * (options.eval_samples + 1) * per_sample
    return {"run_seconds": options.steps * (figures["seconds"] or 0) + evaluating, "peak_bytes": _peak_bytes(device)}


def _peak_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
