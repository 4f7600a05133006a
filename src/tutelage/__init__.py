"""Improve a language model on your own task by training it on its own samples."""

import importlib
from typing import TYPE_CHECKING, Any

from tutelage.errors import RewardError, ServerError, UsageError
from tutelage.tasks.types import Score

if TYPE_CHECKING:
    from tutelage.api.check import check
    from tutelage.api.evaluate import evaluate
    from tutelage.api.export import export
    from tutelage.api.findings import Check
    from tutelage.api.scores import Evaluation
    from tutelage.api.train import train
    from tutelage.model.policy import Policy
    from tutelage.rollout.collect import Setup
    from tutelage.rollout.types import Batch, Rollout
    from tutelage.runs.result import Run
    from tutelage.signals.base import Signal, Term, Update
    from tutelage.signals.grpo import GRPO
    from tutelage.signals.opd import OPD
    from tutelage.signals.sdpo import SDPO
    from tutelage.signals.tokens import Tokens
    from tutelage.tasks.environment import Environment
    from tutelage.tasks.task import Task
    from tutelage.teachers.base import Teacher
    from tutelage.training.trainer import Trainer

__all__ = [
    "GRPO",
    "OPD",
    "SDPO",
    "Batch",
    "Check",
    "Environment",
    "Evaluation",
    "Policy",
    "RewardError",
    "Rollout",
    "Run",
    "Score",
    "ServerError",
    "Setup",
    "Signal",
    "Task",
    "Teacher",
    "Term",
    "Tokens",
    "Trainer",
    "Update",
    "UsageError",
    "check",
    "evaluate",
    "export",
    "train",
]

# Imported on first use: torch takes seconds to load, and several commands do not need it.
_MODULES = {
    "Batch": "rollout.types",
    "Check": "api.findings",
    "Environment": "tasks.environment",
    "Evaluation": "api.scores",
    "GRPO": "signals.grpo",
    "OPD": "signals.opd",
    "Policy": "model.policy",
    "Rollout": "rollout.types",
    "Run": "runs.result",
    "SDPO": "signals.sdpo",
    "Setup": "rollout.collect",
    "Signal": "signals.base",
    "Task": "tasks.task",
    "Teacher": "teachers.base",
    "Term": "signals.base",
    "Tokens": "signals.tokens",
    "Trainer": "training.trainer",
    "Update": "signals.base",
    "check": "api.check",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "train": "api.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tutelage' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tutelage.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
