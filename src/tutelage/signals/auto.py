"""Giving each rollout the signal that can teach it."""

import copy
import math
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import compress
from typing import Any

from torch import Tensor

from tutelage.data.types import Example
from tutelage.errors import require
from tutelage.model.policy import Policy
from tutelage.notices import notify
from tutelage.rollout.groups import GroupSampler
from tutelage.rollout.setup import Setup
from tutelage.rollout.types import Batch, Group, Rollout
from tutelage.runs.result import Comparison
from tutelage.signals.base import Metrics, Signal, Term, Update
from tutelage.signals.diagnosis import Diagnosis, Finding, Success
from tutelage.signals.grpo import GRPO
from tutelage.signals.hints import Hinter, require_known_names
from tutelage.signals.opd import OPD
from tutelage.signals.options import AutoOptions
from tutelage.signals.routes import ROUTES, Route, TaskRoutes
from tutelage.signals.sdpo import SDPO
from tutelage.signals.sft import SFT
from tutelage.teachers.plan import require_teacher
from tutelage.teachers.source import TeacherSource

# Learning rates of an adapter on a model of up to this width. All weights get a tenth.
_WIDTH = 576
_LR_WITH_DEMONSTRATIONS = 5e-4
_LR_WITHOUT = 3e-4


@dataclass
class Auto(AutoOptions, Signal):
    """Routes each group: to GRPO where its rewards differ, and where all fail to a demonstration, teacher or hint.

    It also chooses the learning rate unless one is given, and avoids samples that could teach nothing.
    """

    teacher: Any = None
    """Anything that `OPD` takes as its teacher."""
    _: KW_ONLY
    url: str | None = field(default=None, init=False, metadata={"free_on_resume": True})
    """As in `OPD`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher is not None:
            require_teacher(self.teacher)

    def check(self, setup: Setup) -> None:
        self._setup = setup
        require_known_names(setup, self.hint_column, self.success_reward)
        self._routes = self._new_routes()
        require(
            self._routes,
            "Auto has nothing to learn from. Give the task a reward (--reward) or a demonstration_column "
            "(--demonstration-column), or give Auto a teacher (--teacher) or a hint_column (--auto.hint-column).",
        )
        self._signals: dict[Route, Signal] = {}
        tasks = [part.task for part in setup.parts.values()]
        if any(task.reward_names for task in tasks):
            self._signals["reward"] = GRPO()
        else:
            self._unused("without a reward", "success_threshold", "success_reward")
        if any(task.advisable_demonstrations for task in tasks):
            self._signals["demonstration"] = SFT()
        if self.teacher is not None:
            self._signals["teacher"] = OPD(self.url or self.teacher)
        for signal in self._signals.values():
            signal.check(setup)
        if isinstance(opd := self._signals.get("teacher"), OPD):
            self.teacher = opd.teacher
            self.url = opd.url
        if any(routes.may_hint for routes in self._routes.values()):
            self._signals["hint"] = SDPO()  # Each task's routes bring their own hints, and have checked them.

    def covers(self, task: str) -> bool:
        return task in self._routes

    def start(self, policy: Policy) -> None:
        # The trainer's copy of this signal is shallow, and the plan's copy must stay without weights or state.
        self._signals = {route: copy.copy(signal) for route, signal in self._signals.items()}
        self._routes = self._new_routes()
        self._has_shown_plan = False
        for signal in self._signals.values():
            signal.start(policy)

    def suggest_lr(self, policy: Policy) -> float:
        """Falls with the square root of the model's width."""
        lr = _LR_WITH_DEMONSTRATIONS if "demonstration" in self._signals else _LR_WITHOUT
        width = getattr(policy.model.config.get_text_config(), "hidden_size", _WIDTH)
        lr *= math.sqrt(_WIDTH / max(width, _WIDTH))
        if not policy.uses_lora:
            lr /= 10
        return float(f"{lr:.2g}")

    def wants_prompt_history(self) -> bool:
        return "reward" in self._signals

    def calibrate(self, sampler: GroupSampler, seed: int) -> None:
        if self._has_shown_plan:
            return
        for name, routes in self._routes.items():
            routes.measure(sampler, seed)
            label = f"Auto, for {name}" if name else "Auto"
            for sentence in routes.plan():
                notify(f"{label}: {sentence}")
        self._has_shown_plan = True

    def uses_demonstrations(self) -> bool:
        return True

    def needs_samples(self, example: Example, batch_number: int) -> bool:
        return self.covers(example.task) and self._routes[example.task].needs_samples(batch_number)

    def note_batch(self, batch: Batch, batch_number: int) -> None:
        for name, routes in self._routes.items():
            groups = [group for group in batch.sampled_groups if group[0].example.task == name]
            routes.note_groups(groups, batch_number)

    def teaches_tied(self, group: Group) -> bool:
        task = group[0].example.task
        return self.covers(task) and bool(self._routes[task].of(group))

    def annotate(self, update: Update) -> list[Term]:
        offered = self._offered(update.batch)
        terms = []
        taken: dict[Rollout, list[Route]] = {rollout: [] for rollout in update.rollouts}
        shares = {f"route_{route}": 0.0 for route in ROUTES}
        for route in self._signals:
            routed = [route in offered[rollout] for rollout in update.rollouts]
            term = self._term(route, update, routed)
            if route == "hint":  # A sample may lack the room for its hint.
                routed = [weight != 0 for weight in term.weights]
            terms.append(term)
            for rollout in compress(update.rollouts, routed):
                taken[rollout].append(route)
            shares[f"route_{route}"] = sum(routed) / len(routed)
        names = ["+".join(routes) or "none" for routes in taken.values()]
        update.record("route", names)
        shares["route_none"] = names.count("none") / len(names)
        terms[0] = replace(terms[0], metrics={**terms[0].metrics, **shares})
        return terms

    def finish_batch(self) -> None:
        if any(routes.hinter for routes in self._routes.values()):
            self._signals["hint"].finish_batch()

    def advise(self, metrics: Metrics) -> str | None:
        if metrics["route_none"] != 1:
            return None
        if metrics["reward"] is None:
            return "No sample has a score or a hint, so Auto has nothing to learn from. Check the reward and the hints."
        return (
            f"Every group ties (mean reward {metrics['reward']:.3g}) and Auto has no other route for it. If that is "
            "the top score, the task is solved: stop, or use harder prompts. If not, name a demonstration_column "
            "(--demonstration-column) or a teacher (--teacher), or give partial credit. A group counts as solved once "
            f"{self._deciding_reward} reaches {self.success_threshold:g}; --auto.success-reward and "
            "--auto.success-threshold change that."
        )

    def diagnose(self, metrics: Metrics, comparison: Comparison | None) -> Diagnosis:
        shares = {route: share for route in ROUTES if (share := metrics.get(f"route_{route}"))}
        listed = ", ".join(f"{share:.0%} from the {route}" for route, share in shares.items())
        findings = [Finding("ok", f"of the rollouts, these learn: {listed}.")]
        useful = set(shares)
        # With this metric, OPD's findings would speak of a hint, and judge its teacher as strictly as one.
        without_hints = {name: value for name, value in metrics.items() if name != "hinted"}
        for route in ("demonstration", "teacher"):
            if route in shares:
                diagnosis = self._signals[route].diagnose(without_hints, comparison)
                findings += diagnosis.findings
                if not diagnosis.teaches:
                    useful.remove(route)
        return Diagnosis(bool(useful), findings, Success(self.success_threshold, self.success_reward))

    def teacher_source(self) -> TeacherSource | None:
        return self._signals["teacher"].teacher_source() if "teacher" in self._signals else None

    def fingerprints(self) -> dict[str, int | str]:
        return self._signals["teacher"].fingerprints() if "teacher" in self._signals else {}

    def state(self) -> dict[str, Tensor]:
        owners = {f"routes/{name}": routes.state() for name, routes in self._routes.items()}
        owners |= {route: signal.state() for route, signal in self._signals.items()}
        return {f"{owner}/{key}": tensor for owner, state in owners.items() for key, tensor in state.items()}

    @property
    def _deciding_reward(self) -> str:
        return f"the reward {self.success_reward!r}" if self.success_reward else "the first reward"

    def _new_routes(self) -> dict[str, TaskRoutes]:
        """For the tasks that offer a route. Any other is left to the run's other signals."""
        has_teacher = self.teacher is not None
        by_task = {name: TaskRoutes(part, self, has_teacher=has_teacher) for name, part in self._setup.parts.items()}
        return {name: routes for name, routes in by_task.items() if routes.has_any}

    def _offered(self, batch: Batch) -> dict[Rollout, list[Route]]:
        offered: dict[Rollout, list[Route]] = {rollout: [] for rollout in batch.rollouts}
        for name, task_routes in self._routes.items():
            groups = [group for group in batch.groups if group[0].example.task == name]
            offered |= task_routes.of_batch(groups)
        return offered

    def _term(self, route: Route, update: Update, routed: list[bool]) -> Term:
        """No route divides by its own groups alone, or a single one of them would weigh as much as a whole update."""
        signal = self._signals[route]
        chosen = set(compress(update.rollouts, routed))
        if isinstance(signal, SFT):
            groups = [group for group in update.groups if group[0] in chosen]
            term = signal.term(update, groups)
            share = len(groups) / len(update.groups)
            return replace(term, weights=[share * weight for weight in term.weights])
        if isinstance(signal, OPD):
            return signal.term(update, routed)
        if isinstance(signal, SDPO):

            def hinter_of(rollout: Rollout) -> Hinter | None:
                return self._routes[rollout.example.task].hinter if rollout in chosen else None

            return signal.term(update, hinter_of)
        (term,) = signal.annotate(update)  # A group that ties has no advantage, so GRPO routes by itself.
        return term
