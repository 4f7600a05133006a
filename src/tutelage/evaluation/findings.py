"""The outcome of a check, and what its samples mean, in words."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tutelage.evaluation.heldout import has_failed
from tutelage.rewards.attacks import AttackResult
from tutelage.rollout.types import Rollout
from tutelage.runs.result import Comparison
from tutelage.signals.base import Metrics
from tutelage.signals.diagnosis import Finding, Level, Success
from tutelage.tasks.task import Task
from tutelage.terminal import one_line
from tutelage.training.metrics import mean

# The shares above which a check warns.
_MOST_PASSING = 0.95
_MOST_UNSCORED = 0.1
_MOST_TRUNCATED = 0.25
_MOST_IDENTICAL = 0.5
_MOST_TOOL_ERRORS = 0.5


@dataclass(frozen=True)
class Check:
    """The outcome of a dry run."""

    can_learn: bool
    """Whether a signal got a useful gradient from the batches. If not, the findings say what would."""
    findings: list[Finding]
    figures: Metrics
    """The means of the steps' metrics, `pass_rate`, and the costs: `run_seconds`, `peak_bytes`, and the bound
    `disk_bytes` with its parts `checkpoint_bytes` and `log_bytes`."""
    comparisons: dict[str, Comparison]
    """By signal: the student's reward (`before`) against the teacher's, or its own with a hint (`after`)."""
    example: tuple[str, str]
    """The prompt and the answer of the sample that scored best."""
    attacks: list[AttackResult] = field(default_factory=list)
    """What the reward gave to each kind of made-up reply, such as an empty one."""

    def summary(self) -> dict[str, Any]:
        attacks = [asdict(attack) | {"pays": attack.pays} for attack in self.attacks]
        return asdict(self) | {"attacks": attacks}

    def __str__(self) -> str:
        prompt, answer = self.example
        lines = [f"prompt   {one_line(prompt)}", f"answer   {one_line(answer)}", ""]
        for finding in self.findings:
            text = one_line(finding.text, 2000)
            lines.append(textwrap.fill(text, 100, initial_indent=f"{finding.level:9}", subsequent_indent=" " * 9))
        return "\n".join([*lines, "", self._verdict()])

    def _verdict(self) -> str:
        if not self.can_learn:
            return "This run cannot learn as it is: the batches that were tried gave nothing useful to learn from."
        if any(finding.level in ("warning", "problem") for finding in self.findings):
            return "This run can learn, but see the warnings and problems above."
        return "This run can learn."


def sample_metrics(rollouts: Sequence[Rollout], task: Task, success: Success) -> Metrics:
    """What the steps' own metrics do not tell of the samples."""
    metrics: Metrics = {}
    if rollouts[0].demonstrated:
        return metrics
    if task.reward_names:
        metrics["pass_rate"] = mean(False if has_failed(rollout) else success.of(rollout) for rollout in rollouts)
        metrics["pass_threshold"] = success.threshold
        metrics["unscored_share"] = mean(rollout.reward is None for rollout in rollouts)
    if task.tools:
        calls = sum(rollout.tool_calls for rollout in rollouts)
        errors = sum(rollout.tool_errors for rollout in rollouts)
        metrics["tool_use"] = mean(rollout.tool_calls > 0 for rollout in rollouts)
        metrics["tool_error_share"] = errors / calls if calls else None
    return metrics


def sample_findings(
    metrics: Metrics, rollouts: Sequence[Rollout], task: Task, max_new_tokens: int
) -> Iterator[Finding]:
    if rollouts[0].demonstrated:
        text = "These batches only imitated, so the estimate of time leaves out all sampling, also in evaluations."
        yield Finding("note", text)
        return
    pass_rate = metrics.get("pass_rate")
    if pass_rate is not None and metrics["reward"] is not None:
        yield _of_passes(pass_rate, metrics, len(rollouts))
    if task.agent:
        yield from _of_agent(rollouts, task)
    if "unscored_share" in metrics:
        yield from _of_unscored(rollouts, task)
    yield _of_lengths(metrics, max_new_tokens, task)
    identical = metrics["identical"] or 0
    if identical > _MOST_IDENTICAL:
        yield Finding("warning", f"In {identical:.0%} of the groups all samples are the same. Raise temperature.")
    if "tool_use" in metrics:
        yield _of_tools(metrics)


def _of_passes(rate: float, metrics: Metrics, count: int) -> Finding:
    text = (
        f"{rate:.0%} of {count} samples pass (reward {metrics['pass_threshold']:g} or more). "
        f"The mean reward is {metrics['reward']:.3f}."
    )
    if rate > _MOST_PASSING:
        return Finding("warning", f"{text} There is little left to learn: use harder prompts or a stricter reward.")
    return Finding("ok" if rate else "note", text)


def _of_agent(rollouts: Sequence[Rollout], task: Task) -> Iterator[Finding]:
    failures = [rollout.failure for rollout in rollouts if rollout.failure and rollout.agent_failed]
    if failures:
        share = len(failures) / len(rollouts)
        text = f"The agent failed in {share:.0%} of the rollouts, which get the lowest reward. {failures[0].message}"
        if share > task.options.max_agent_failures:
            yield Finding("problem", f"{text} That is more than max_agent_failures allows, so the run would stop.")
        else:
            yield Finding(_level(share, 0), text)
    if not any(rollout.calls for rollout in rollouts):
        yield Finding("problem", "The agent got no reply from the endpoint, so there is nothing to train on.")


def _of_unscored(rollouts: Sequence[Rollout], task: Task) -> Iterator[Finding]:
    failures = [rollout.failure for rollout in rollouts if rollout.failure and not rollout.agent_failed]
    declined = sum(rollout.reward is None and not rollout.failure for rollout in rollouts) / len(rollouts)
    if declined:
        text = f"The reward could not score {declined:.0%} of the samples: it returned None."
        yield Finding(_level(declined, _MOST_UNSCORED), text)
    if failures:
        share = len(failures) / len(rollouts)
        text = f"The reward could not score {share:.0%} of the samples, which then teach nothing. {failures[0].message}"
        error_share = sum(failure.kind == "error" for failure in failures) / len(rollouts)
        if error_share > task.options.max_reward_errors:
            yield Finding("problem", f"{text} That is more than max_reward_errors allows, so the run would stop.")
        elif share - error_share > task.options.max_reward_failures:
            yield Finding("problem", f"{text} That is more than max_reward_failures allows, so the run would stop.")
        else:
            yield Finding(_level(share, 0), text)


def _of_lengths(metrics: Metrics, max_new_tokens: int, task: Task) -> Finding:
    truncated = metrics["truncated"] or 0
    turns = metrics["turns"] or 1
    length = f"{metrics['length']:.0f} tokens"
    more_room = f"Raise max_new_tokens above {max_new_tokens}"
    if turns > 1:
        length += f" in {turns:.1f} turns"
    if turns > 1 and not task.agent:
        more_room += " or raise max_turns"
    text = f"{truncated:.0%} of the samples are cut off; on average they have {length}."
    if truncated > _MOST_TRUNCATED:
        text += f" {more_room}, set stop strings, or ask for shorter answers."
    return Finding(_level(truncated, _MOST_TRUNCATED), text)


def _of_tools(metrics: Metrics) -> Finding:
    if not metrics["tool_use"]:
        return Finding(
            "warning",
            "No sample called a tool, so its use cannot be rewarded. Put an example call in the system prompt, "
            "or start from a model that was trained with tools.",
        )
    errors = metrics["tool_error_share"] or 0
    text = f"{metrics['tool_use']:.0%} of the samples call a tool, and {errors:.0%} of the calls fail."
    if errors > _MOST_TOOL_ERRORS:
        return Finding("warning", f"{text} Try the tools by hand, and put an example call in the system prompt.")
    return Finding("ok", text)


def _level(share: float, tolerated: float) -> Level:
    if share == 1:
        return "problem"
    return "warning" if share > tolerated else "ok"
