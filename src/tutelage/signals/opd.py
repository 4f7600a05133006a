"""Learning from another model."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from torch import Tensor, nn

from tutelage.errors import require
from tutelage.model.chat import Chat
from tutelage.model.loading import Source, choose_device, name_of
from tutelage.model.policy import Policy
from tutelage.rollout.collect import Setup
from tutelage.rollout.types import Rollout
from tutelage.signals.base import Signal, Term, Update
from tutelage.signals.distillation import distil, importance
from tutelage.signals.options import OPDOptions
from tutelage.signals.tokens import Tokens
from tutelage.tasks.types import Row
from tutelage.teachers.local import LocalTeacher, require_same_tokens


@dataclass
class OPD(OPDOptions, Signal):
    """On-policy distillation: moves the student toward a frozen teacher, at every token of the student's samples."""

    teacher: Source
    """A Hub name, a folder or a loaded model."""
    _: KW_ONLY
    tokenizer: Any = None
    """The teacher's tokenizer, if it is not found with the model."""
    where: Callable[[Row], object] | dict[str, Any] | None = None
    """The rows that this teacher teaches: a test, or columns with the value or the list of values to match."""

    def check(self, setup: Setup) -> None:
        nameless = isinstance(self.teacher, nn.Module) and not name_of(self.teacher) and self.tokenizer is None
        self._chat = Chat(self.teacher, setup.chat.tokenizer if nameless else self.tokenizer)
        self._style = replace(setup.style, system_prompt=self.system_prompt) if self.system_prompt else setup.style
        require_same_tokens(setup.chat, self._chat)
        choose_device(self.device or "auto")
        for column in self.where if isinstance(self.where, dict) else ():
            require(column in setup.task.columns, f"where has no column {column!r}. There are: {setup.task.columns}.")
        taught = [example for example in setup.task.train if self._teaches(example.row)]
        require(taught, "OPD's where matches no row to train on, so this teacher would never teach.")
        taught += [example for example in setup.task.heldout if self._teaches(example.row)]
        self._chat.check_lengths(taught, self._style, setup.options.max_new_tokens, "teacher")

    def start(self, policy: Policy) -> None:
        shared = isinstance(self.teacher, nn.Module) and set(self.teacher.parameters()) & set(policy.model.parameters())
        require(not shared, "The teacher is the very model in training, so it would not be frozen. Pass a copy.")
        self._teacher = LocalTeacher(self.teacher, policy, self.device, self.precision)
        if not policy.chat.stop_ids & self._chat.stop_ids:
            policy.notes.append(
                "The teacher ends its answers with another stop token than the student, so it will punish the student "
                "for stopping and answers may grow. Add the teacher's eos_token_id to the student's generation config."
            )

    def annotate(self, update: Update) -> list[Term]:
        weights = update.weights(self.aggregation)
        taught = [w if self._teaches(r.row) else 0.0 for w, r in zip(weights, update.rollouts, strict=True)]
        return [Term(taught, self._loss, self._teacher, self._prompt)]

    def _teaches(self, row: Row) -> bool:
        if not isinstance(self.where, dict):
            return self.where is None or bool(self.where(row))
        choices = {column: value if isinstance(value, list) else [value] for column, value in self.where.items()}
        return all(row.get(column) in values for column, values in choices.items())

    def _prompt(self, rollout: Rollout) -> list[int]:
        return self._chat.encode(rollout.example.prompt, self._style)

    def _loss(self, tokens: Tokens) -> Tensor:
        return distil(self, tokens) * importance(self, tokens) if self.sampled_token else distil(self, tokens)
