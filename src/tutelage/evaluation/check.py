"""A dry run: a few batches at a learning rate of 0, and what they say about the real one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tutelage import notices
from tutelage.chat.chat import text_of
from tutelage.chat.loading import ModelSource
from tutelage.errors import UsageError, require
from tutelage.evaluation.cost import cost_findings
from tutelage.evaluation.findings import Check, sample_findings, sample_metrics
from tutelage.evaluation.options import CheckOptions
from tutelage.evaluation.remedy import remedies
from tutelage.evaluation.task_findings import extra_sample_findings, task_findings
from tutelage.evaluation.trial import Trial, run_trial
from tutelage.model.policy import Policy
from tutelage.rewards.attacks import AttackReport, attack_rewards
from tutelage.rollout.types import Rollout
from tutelage.runs.display import Display
from tutelage.runs.folder import RunFolder
from tutelage.signals.base import Metrics, Signal
from tutelage.signals.diagnosis import Diagnosis, Finding, Success
from tutelage.tasks.mixture import AnyTask, about
from tutelage.tasks.task import Task
from tutelage.training.options import RunOptions
from tutelage.training.plan import RunPlan, plan_run
from tutelage.training.resume import resume_point


def check(
    model: ModelSource | Policy,
    task: AnyTask,
    signals: Signal | Sequence[Signal] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    batches: int = CheckOptions.batches,
    **options: Any,
) -> Check:
    """Try the first `batches` of what `train` would do with these arguments, and say whether it can learn.

    Before any weights load, the reward is attacked with made-up replies. No weight changes, and `out` is only read,
    to see whether `train` would accept it.
    """
    batches = CheckOptions(batches=batches).batches
    notes: list[str] = []
    with notices.sent_to(notes.append):
        plan = plan_run(model, task, signals, out=out, tokenizer=tokenizer, options=options)
        require(
            not (isinstance(model, Policy) and plan.options.sharded),
            "A policy can be sharded only once. Give check the model's name instead.",
        )
        findings = []
        if out is not None:
            findings += plan.ranks.first(lambda: _folder_findings(plan, Path(out)))
        with Display(0, quiet=plan.options.quiet, silent=plan.ranks.rank > 0) as display:
            attacks = plan.ranks.first(lambda: _attack(plan, display))
            trial = run_trial(plan, min(batches, plan.options.step_limit), display)
    findings += [Finding("note", note) for note in notes]
    return _conclude(plan, trial, attacks, findings)


def _attack(plan: RunPlan[RunOptions], display: Display) -> AttackReport:
    """Score replies that deserve nothing, to find the holes in the reward before the model does."""
    results = []
    warnings = []
    notes = []
    for name, part in plan.setup.parts.items():
        task = part.task
        if not task.scorer.names:
            continue
        display.say(about(name, "Attacking the reward"))
        report = attack_rewards(
            task.scorer,
            task.train,
            answer_column=task.options.answer_column,
            tokenize=part.chat.tokenize,
            messages_of=part.render_options.messages,
        )
        if not name:
            return report
        results += [replace(result, name=about(name, result.name)) for result in report.results]
        warnings += [about(name, text) for text in report.warnings]
        notes += [about(name, text) for text in report.notes]
    return AttackReport(results=results, warnings=warnings, notes=notes)


def _folder_findings(plan: RunPlan[RunOptions], out: Path) -> list[Finding]:
    """A refusal is only a warning here: whoever has edited a task checks it before choosing a new folder."""
    folder = RunFolder(out)
    try:
        resume_point(plan, folder)
    except UsageError as error:
        return [Finding("warning", f"train would refuse this folder (--out). {error}")]
    if folder.earlier_run():
        return [Finding("note", f"train would go on with the run in {out}. This check tried the starting weights.")]
    return []


def _conclude(plan: RunPlan[RunOptions], trial: Trial, attacks: AttackReport, further: Sequence[Finding]) -> Check:
    diagnoses = {}
    of_signals = []
    for name, signal in plan.signals.items():
        own_metrics = {key.removeprefix(f"{name}/"): value for key, value in trial.metrics.items()}
        diagnoses[name] = signal.diagnose(own_metrics, trial.comparisons.get(name))
        of_signals += _signal_findings(name, signal.advise(own_metrics), diagnoses[name])

    success = next((diagnosis.success for diagnosis in diagnoses.values() if diagnosis.success), Success())
    metrics, of_samples = _of_samples(plan, trial, success)
    metrics |= trial.cost
    findings = [
        *of_samples,
        *(Finding("warning", text) for text in attacks.warnings),
        *(Finding("note", text) for text in attacks.notes),
        *of_signals,
        *cost_findings(metrics, plan, trial.device),
        *further,
    ]
    can_learn = _can_learn(metrics, plan.signals, diagnoses)
    findings += remedies(plan, metrics, trial.rollouts, can_learn=can_learn)
    return Check(can_learn, findings, metrics, trial.comparisons, _best_example(plan, trial.rollouts), attacks.results)


def _of_samples(plan: RunPlan[RunOptions], trial: Trial, success: Success) -> tuple[Metrics, list[Finding]]:
    if isinstance(plan.task, Task):
        metrics = trial.metrics | sample_metrics(trial.rollouts, plan.task, success)
        findings = list(sample_findings(metrics, trial.rollouts, plan.task, plan.options.max_new_tokens))
    else:
        of_tasks, findings = task_findings(plan.setup, trial.groups, success)
        metrics = trial.metrics | of_tasks
    of_extra, extra_findings = extra_sample_findings(plan.setup, trial.extra_groups, success)
    metrics |= of_extra
    findings += extra_findings
    if metrics["skipped_updates"]:
        findings.append(Finding("problem", "A gradient was not finite. Try precision=float32."))
    return metrics, findings


def _signal_findings(name: str, complaint: str | None, diagnosis: Diagnosis) -> list[Finding]:
    if complaint:
        return [Finding("problem", complaint)]
    return [Finding(finding.level, f"{name.upper()}: {finding.text}") for finding in diagnosis.findings]


def _can_learn(metrics: Metrics, signals: Mapping[str, Signal], diagnoses: Mapping[str, Diagnosis]) -> bool:
    some_signal_teaches = any(signal.weight and diagnoses[name].teaches for name, signal in signals.items())
    return bool(metrics["grad_norm"]) and some_signal_teaches


def _best_example(plan: RunPlan[RunOptions], rollouts: Sequence[Rollout]) -> tuple[str, str]:
    best = max(rollouts, key=lambda rollout: (rollout.reward is not None, rollout.reward))
    last_message = plan.setup.of(best.example).render_options.messages(best.example.prompt)[-1]
    return text_of(last_message), best.completion
