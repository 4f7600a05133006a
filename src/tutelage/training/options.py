"""All the options of a trainer, and those that only a whole run has."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from tutelage.errors import require
from tutelage.model.options import ModelOptions
from tutelage.options import Options, option
from tutelage.rollout.options import BatchOptions, ServingOptions


@dataclass(kw_only=True)
class OptimizerOptions(Options):
    """The length of a run, its optimiser and its learning rate."""

    steps: int | None = option(100, free_on_resume=True)
    """Sampled batches. With max_minutes there is no limit unless you set one."""
    lr: float | None = None
    """The learning rate. Default: 1e-4 with LoRA, 1e-5 for all weights. Auto chooses its own."""
    warmup_steps: int = 0
    """Steps over which the rate rises to lr."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up the rate stays, or falls toward 0 at one step after the last, or at max_minutes."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """AdamW has betas of 0.9 and 0.999 and an epsilon of 1e-8; SGD has no momentum."""
    weight_decay: float = 0.0
    """Applies to all trained weights."""
    max_grad_norm: float | None = 1.0
    """The gradient is scaled down to this norm; None leaves it as it is."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_grad_norm == math.inf:
            self.max_grad_norm = None
        self._positive("steps", "max_grad_norm")
        self._at_least(0, "lr", "warmup_steps", "weight_decay")
        require(self.steps or self._has_time_limit(), "steps can be None only in a run with max_minutes.")
        require(
            self.schedule == "constant" or self.warmup_steps < self.step_limit,
            f"The {self.schedule} schedule would never begin: warmup_steps must be below steps.",
        )

    @property
    def step_limit(self) -> int:
        """`steps`, or without it a number that no run reaches."""
        return self.steps or sys.maxsize

    def rate_factor(self, step: int, time_share: float = 0.0) -> float:
        """The share of `lr` for a step, counted from 1, that begins once `time_share` of max_minutes is spent.

        The decay follows the steps or the time, whichever is nearer its end.
        """
        warmup = min(1.0, step / self.warmup_steps) if self.warmup_steps else 1.0
        if self.schedule == "constant":
            return warmup
        require(step <= self.step_limit, f"The {self.schedule} schedule ended at step {self.steps}. Raise steps.")
        step_share = (step - 1 - self.warmup_steps) / (self.step_limit - self.warmup_steps)
        progress = max(step_share, time_share)
        if self.schedule == "linear":
            return warmup * (1 - progress)
        return warmup * (1 + math.cos(math.pi * progress)) / 2

    def _has_time_limit(self) -> bool:
        return False


@dataclass(kw_only=True)
class TrainerOptions(ServingOptions, ModelOptions, OptimizerOptions, BatchOptions):
    """All the options of a `Trainer`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampler:
            self._refuse_those_of_built_in_sampler("with a served sampler")

    def require_fit_for_own_sampler(self) -> None:
        self._refuse_those_of_built_in_sampler("with a sampler of your own")
        require(
            not self.sharded,
            f"A sampler of your own needs whole weights, which engine={self.engine} shards. Use engine=ddp.",
        )

    def _refuse_those_of_built_in_sampler(self, reason: str) -> None:
        self._unused(reason, "cache_tokens", "lockstep")
        if self.reuse_tokens:
            self._unused(reason, "reuse_tokens")


@dataclass(kw_only=True)
class RunOptions(TrainerOptions):
    """All the options of `train`: a trainer's, and those about its end, checkpoints, evaluations and logs."""

    max_minutes: float | None = option(None, free_on_resume=True)
    """End the run once its steps have taken this long in all. Loading, evaluating and saving do not count."""
    patience: int | None = option(None, free_on_resume=True)
    """End the run at a plateau: once this many evaluations in a row have not beaten the best. Needs eval_every."""
    save_every: int = option(25, free_on_resume=True)
    """Steps between checkpoints. One is also written at the best evaluation, at the end, and if the run is stopped."""
    keep_checkpoints: int = option(2, free_on_resume=True)
    """How many of the newest checkpoints stay, besides the best."""
    eval_every: int | None = option(None, free_on_resume=True)
    """Steps between evaluations, the best of which keeps its checkpoint. By default only before and after."""
    max_log_mb: float = option(1000.0, free_on_resume=True)
    """Megabytes for rollouts.jsonl, which is thinned to fit, and as many for the text of evaluations.jsonl."""
    trackers: tuple[str, ...] = option((), free_on_resume=True)
    """Trackers of accelerate's that get the metrics too, such as tensorboard or wandb."""
    quiet: bool = option(False, free_on_resume=True)
    """Show no progress; warnings still appear."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("max_minutes", "patience", "save_every", "keep_checkpoints", "eval_every")
        self._at_least(0, "max_log_mb")
        if self.eval_every is None:
            self._unused("without eval_every (--eval-every)", "patience")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        if values.get("max_minutes") is not None:
            values = {"steps": None, **values}
        return super().from_dict(values)

    def expected_steps(self, seconds_per_step: float) -> int:
        """The length of the run at this pace, unless it ends early."""
        if self.max_minutes is None:
            return self.step_limit
        return math.ceil(min(self.step_limit, 60 * self.max_minutes / seconds_per_step))

    def _has_time_limit(self) -> bool:
        return self.max_minutes is not None
