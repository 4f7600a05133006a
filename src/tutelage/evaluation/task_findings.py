"""What `check` says about each task, whose troubles the means over all batches and tasks would hide."""

from collections.abc import Sequence

from tutelage.evaluation.findings import sample_findings, sample_metrics
from tutelage.rollout.setup import Setup, TaskSetup
from tutelage.rollout.types import Batch, Group
from tutelage.signals.base import Metrics
from tutelage.signals.diagnosis import Finding, Success
from tutelage.tasks.mixture import about
from tutelage.training.metrics import mean, of_batch


def task_findings(setup: Setup, groups: Sequence[Group], success: Success) -> tuple[Metrics, list[Finding]]:
    """The metrics are each task's own under task/NAME/, and the overall `pass_rate`."""
    metrics: Metrics = {}
    findings = []
    pass_rates = []
    for name, part in setup.parts.items():
        own_groups = [group for group in groups if group[0].example.task == name]
        own_metrics, own_findings = _of_task(part, Batch(own_groups), success)
        metrics |= {f"task/{name}/{key}": value for key, value in own_metrics.items()}
        findings += [Finding(finding.level, about(name, finding.text)) for finding in own_findings]
        pass_rates += [own_metrics.get("pass_rate")] * len(own_groups)
    return metrics | {"pass_rate": mean(pass_rates)}, findings


def extra_sample_findings(setup: Setup, groups: Sequence[Group], success: Success) -> tuple[Metrics, list[Finding]]:
    """Of the small groups that were sampled for tasks which the batches only imitated."""
    metrics: Metrics = {}
    findings = []
    for name, part in setup.parts.items():
        batch = Batch([group for group in groups if group[0].example.task == name])
        if not batch.groups:
            continue
        of_samples = sample_metrics(batch.sampled, part.task, success)
        prefix = f"task/{name}/" if name else ""
        metrics |= {prefix + key: value for key, value in of_samples.items()}
        shown = of_batch(batch) | of_samples | {"identical": None}  # So few samples are often alike by chance.
        own_findings = sample_findings(shown, batch.sampled, part.task, setup.options.max_new_tokens)
        findings += [Finding(finding.level, about(name, finding.text)) for finding in own_findings]
    return metrics, findings


def _of_task(setup: TaskSetup, batch: Batch, success: Success) -> tuple[Metrics, list[Finding]]:
    if not batch.groups:
        return {}, [Finding("warning", "None of its prompts came up. Raise batches (--batches) to try it.")]
    rollouts = batch.sampled
    if not rollouts:
        return {}, [Finding("note", "These batches only imitated its demonstrations.")]
    of_samples = sample_metrics(rollouts, setup.task, success)
    metrics = of_batch(batch) | of_samples
    findings = list(sample_findings(metrics, rollouts, setup.task, setup.options.max_new_tokens))
    if metrics["tied"] == 1:
        findings.append(Finding("warning", "Every group ties, so its reward alone teaches nothing."))
    return of_samples, findings
