"""The loop. It knows no method: signals say what each token should learn."""

import copy
import math
import time
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from itertools import count, pairwise
from typing import Any

import torch

from tutelage.errors import require
from tutelage.model.chat import Chat
from tutelage.model.loading import Source
from tutelage.model.options import ModelOptions
from tutelage.model.policy import Policy
from tutelage.model.tree import Trace
from tutelage.rollout.collect import Collector, Job, Setup
from tutelage.rollout.order import Order
from tutelage.rollout.types import Batch, Group
from tutelage.sampling.sampler import LocalSampler
from tutelage.signals.base import Metrics, Signal, Update
from tutelage.tasks.task import Task
from tutelage.training import metrics
from tutelage.training.objective import NamedTerm, Objective
from tutelage.training.optimizer import Optimizer
from tutelage.training.options import TrainerOptions


class Trainer:
    """Trains `model` on `task` from one or more `signals`. The options are those of `TrainerOptions`."""

    def __init__(
        self,
        model: Source | Policy,
        task: Task,
        signals: Signal | Sequence[Signal],
        *,
        tokenizer: Any = None,
        **options: Any,
    ) -> None:
        model_options = {field.name for field in fields(ModelOptions)} & set(options)
        if isinstance(model, Policy):
            given = sorted(model_options - {"seed"}) + ["tokenizer"] * (tokenizer is not None)
            require(not given, f"The policy is loaded already. Give {', '.join(given)} to Policy() instead.")
            options = vars(model.options) | options
        self.options, self.task = TrainerOptions.from_dict(options), task
        self.setup = Setup(task, chat_of(model, tokenizer), self.options)
        self.signals = checked_signals(signals, self.setup)
        """The trainer's own copies, by the names under which their metrics appear."""
        if not isinstance(model, Policy):
            model = Policy(model, tokenizer=self.setup.chat, **{name: options[name] for name in model_options})
        self.policy = model
        for signal in self.signals.values():
            signal.start(self.policy)
        self.optimizer = Optimizer(self.policy, self.options)
        self.collector = Collector(self.setup, self.policy, LocalSampler(self.policy, self.options))
        self.order = Order(len(task.train), self.options.seed)
        self.batches_sampled = self.steps_done = 0

    def step(self) -> Metrics:
        return self.update(self.sample())

    def sample(self) -> Batch:
        """Sample and score a group for each of the next prompts."""
        started = time.perf_counter()
        self.batches_sampled += 1
        batch = Batch([])
        wanted = self.options.prompts_per_step
        for attempt in count():
            first = len(batch.groups) + len(batch.replaced)
            for group in self._groups(range(first, first + wanted)):
                replace = any(signal.wants_replaced(group, attempt) for signal in self.signals.values())
                (batch.replaced if replace else batch.groups).append(group)
            if not (wanted := self.options.prompts_per_step - len(batch.groups)):
                break
        batch.seconds = time.perf_counter() - started
        return batch

    def update(self, batch: Batch) -> Metrics:
        """Learn from a batch in `updates_per_batch` steps of the optimiser, and return the step's metrics."""
        started, version = time.perf_counter(), self.policy.version
        lr = self.optimizer.lr * self.options.rate_factor(self.steps_done + 1)
        updates = [self._learn(self.annotate(batch, groups), lr) for groups in self._shares(batch)]
        if self.policy.version > version:
            for signal in self.signals.values():
                signal.finish_batch()
        self.steps_done += 1
        return {
            "step": self.steps_done,
            **metrics.of_batch(batch),
            **metrics.of_updates(updates),
            "lr": lr,
            "sampling_seconds": batch.seconds,
            "seconds": batch.seconds + time.perf_counter() - started,
        }

    def backward(self, batch: Batch) -> Metrics:
        """Leave the gradient of the whole batch's loss in the weights' `grad`, and change no weight."""
        return self.run(self.annotate(batch, batch.groups))

    def annotate(self, batch: Batch, groups: list[Group]) -> Objective:
        """Ask every signal for its terms of the loss on these groups of the batch."""
        update = Update([rollout for group in groups for rollout in group], batch, self.options.max_new_tokens)
        terms = [
            NamedTerm(name, signal.weight, term)
            for name, signal in self.signals.items()
            for term in signal.annotate(update)
        ]
        # In half precision, sampler and trainer round differently enough to push a true ratio of 1 into the clip.
        fresh = all(rollout.version == self.policy.version for rollout in update.rollouts)
        exact = fresh and self.policy.network.dtype != torch.float32
        return Objective(update.rollouts, terms, self.options.temperature, exact)

    def run(self, objective: Objective) -> Metrics:
        """Compute an objective, and its gradient unless gradients are switched off."""
        longest = max((len(objective.rollouts[member].trace) for member in objective.members), default=1)
        return self.policy.within_memory(partial(self._run, objective), longest=longest)

    def _run(self, objective: Objective) -> Metrics:
        network, members = self.policy.network, objective.members
        network.zero_grad()
        started = time.perf_counter()
        objective.consult_teachers(members)
        teacher_seconds = time.perf_counter() - started
        traces, losses = [objective.rollouts[member].trace for member in members], []
        for part in network.plan(traces, self.policy.micro_batch_tokens) or [[]]:
            inputs = [traces[index] for index in part] or [Trace([0], [0])]
            loss = network(inputs, partial(objective.loss, [members[index] for index in part]))
            if loss.requires_grad:
                loss.backward()
            losses.append(loss.detach())
        for index, marks in objective.marks().items():
            objective.rollouts[index].annotations["signals"] = marks
        return {
            "loss": float(torch.stack(losses).sum()),
            **objective.metrics(),
            "trained_tokens": sum(objective.rollouts[member].length for member in members),
            "teacher_seconds": teacher_seconds,
        }

    def _learn(self, objective: Objective, lr: float) -> Metrics:
        idle: Metrics = {"loss": 0.0, "grad_norm": 0.0, "trained_tokens": 0, "teacher_seconds": 0, "skipped_updates": 0}
        if not objective.members:  # Even a zero gradient would let momentum and weight decay move the weights.
            return idle | objective.metrics()
        figures = idle | self.run(objective)
        norm = self.optimizer.step(lr)
        if math.isfinite(norm):
            self.policy.version += 1
            return figures | {"grad_norm": norm}
        self.policy.notes.append(
            f"Step {self.steps_done + 1}: a gradient was not finite, so its update was skipped. If this goes on, lower lr."
        )
        finite = {
            name: value if value is not None and math.isfinite(value) else None for name, value in figures.items()
        }
        return finite | {"grad_norm": None, "skipped_updates": 1}

    def _groups(self, slots: range) -> list[Group]:
        key, samples = (self.options.seed, self.batches_sampled), range(self.options.group_size)
        jobs = [Job(self.task.train[self.order.take()], [(*key, slot, index) for index in samples]) for slot in slots]
        groups = self.collector.collect(jobs)
        for slot, group in zip(slots, groups, strict=True):
            for rollout in group:
                rollout.group = slot
        return groups

    def _shares(self, batch: Batch) -> list[list[Group]]:
        total, updates = len(batch.groups), self.options.updates_per_batch
        require(total >= updates, f"A batch of {total} group(s) cannot feed {updates} update(s).")
        shares = [batch.groups[a:b] for a, b in pairwise(-(-total * index // updates) for index in range(updates + 1))]
        for index, share in enumerate(shares):
            for rollout in (rollout for group in share for rollout in group):
                rollout.update = index
        return shares


def chat_of(model: Source | Policy, tokenizer: Any) -> Chat:
    if isinstance(model, Policy):
        return model.chat
    return tokenizer if isinstance(tokenizer, Chat) else Chat(model, tokenizer)


def checked_signals(signals: Signal | Sequence[Signal], setup: Setup) -> dict[str, Signal]:
    """Copies of the signals by name, once they and the prompts have been found fit for this run."""
    named: dict[str, Signal] = {}
    require(isinstance(setup.task, Task), f"The task must be a tutelage.Task, not {type(setup.task).__name__}.")
    for signal in signals if isinstance(signals, list | tuple) else [signals]:
        valid = Signal in type(signal).__mro__
        require(valid, f"{signal!r} is not a signal. Pass one such as GRPO(), or an instance of your own subclass.")
        kind = type(signal).__name__.lower()
        name = next(name for name in (kind + str(number or "") for number in count()) if name not in named)
        named[name] = copy.copy(signal)
        named[name].check(setup)
    require(named, "There is no signal to learn from. Pass one, such as GRPO().")
    setup.check()
    return named
