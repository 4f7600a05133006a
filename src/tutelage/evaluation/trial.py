"""The part of `check` that needs weights: its batches, and the teachers' own answers."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tutelage.chat.chat import Chat
from tutelage.chat.loading import ModelSource
from tutelage.evaluation.cost import cost_metrics, reset_peak_memory
from tutelage.evaluation.models import borrowed, load_for_sampling
from tutelage.model.policy import Policy
from tutelage.rollout.calls import CallPrompt
from tutelage.rollout.episode import GroupRequest
from tutelage.rollout.groups import GroupSampler
from tutelage.rollout.types import Batch, Group, Rollout, rewards_of
from tutelage.runs.display import Display
from tutelage.runs.prompt_scores import PromptScores, compare, gain_may_be_chance
from tutelage.runs.result import Comparison
from tutelage.signals.base import Metrics, Signal, Update
from tutelage.tasks.options import TaskOptions
from tutelage.teachers.source import TeacherSource
from tutelage.training.demand import SignalDemand
from tutelage.training.metrics import mean
from tutelage.training.options import RunOptions
from tutelage.training.plan import RunPlan
from tutelage.training.trainer import Trainer

_MORE_FOR_A_HINT = 3
"""Times as many samples again, for a hint whose gain may be chance."""
_EXTRA_SAMPLES = 2


@dataclass(frozen=True)
class Trial:
    """What the batches of a check showed."""

    rollouts: list[Rollout]
    """Those that were sampled, or if none was the demonstrations."""
    metrics: Metrics
    """The means of the steps' metrics."""
    cost: Metrics
    device: str
    comparisons: dict[str, Comparison]
    """By signal: the student's rewards against those of its teacher."""
    groups: list[Group]
    """All that the batches held."""
    extra_groups: list[Group]
    """Samples of the tasks that have a reward, but that the batches only imitated."""


@dataclass(frozen=True)
class _Probe:
    """A prompt on which a signal taught, to be answered afresh by the student and by the teacher."""

    request: GroupRequest
    as_teacher: GroupRequest
    """With the prompts that the teacher reads."""


@dataclass(frozen=True)
class _Pending:
    """The student's half of a comparison with a teacher that has weights of its own."""

    model: ModelSource
    teacher: TeacherSource
    requests: list[GroupRequest]
    student_rewards: list[PromptScores]


def run_trial(plan: RunPlan[RunOptions], batches: int, display: Display) -> Trial:
    """Teachers are loaded again to sample, one at a time, in the memory that the student has left by then."""
    trial, pending = _try_student(plan, batches, display)
    for name, half in pending.items():
        gc.collect()
        display.say(f"Sampling from {name.upper()}'s teacher")
        trial.comparisons[name] = compare(half.student_rewards, _teacher_rewards(half, plan))
    return trial


def _try_student(plan: RunPlan[RunOptions], batches: int, display: Display) -> tuple[Trial, dict[str, _Pending]]:
    display.say(f"Loading {plan.model_name or 'the model'}")
    teachers = _teachers_to_sample(plan)
    probes: dict[str, list[_Probe]] = {name: [] for name in teachers}
    rollouts = []
    demonstrations = []
    groups = []
    steps = []
    with _dry_trainer(plan) as trainer:
        reset_peak_memory(trainer.policy.device)
        trainer.calibrate()  # A run does this once, so it must not count as the time of a step.
        for step in range(1, batches + 1):
            display.say(f"Trying batch {step} of {batches}")
            batch = trainer.sample()
            steps.append(trainer.update(batch))
            rollouts += batch.sampled
            groups += batch.groups + batch.replaced
            demonstrations += [rollout for rollout in batch.rollouts if rollout.demonstrated]
            for name in teachers:
                probes[name] += _probes(trainer.signals[name], batch, step, plan.options)
        metrics = _mean_metrics(steps)
        cost = cost_metrics(metrics, trainer, plan)
        extra_groups = _extra_groups(trainer, groups, plan.options.step_limit)
        trial = Trial(rollouts or demonstrations, metrics, cost, str(trainer.policy.device), {}, groups, extra_groups)

        pending = {}
        for name, teacher in teachers.items():
            if not probes[name]:
                continue
            display.say(f"Sampling afresh, to compare with {name.upper()}'s teacher")
            if teacher.model is None:
                trial.comparisons[name] = _compare_hint(trainer.group_sampler, probes[name])
            else:
                requests = [probe.request for probe in probes[name]]
                pending[name] = _Pending(teacher.model, teacher, requests, _rewards(trainer.group_sampler, requests))
    return trial, pending


def _teachers_to_sample(plan: RunPlan[RunOptions]) -> dict[str, TeacherSource]:
    if not plan.task.reward_names:
        return {}
    sources = {name: signal.teacher_source() for name, signal in plan.signals.items()}
    return {name: source for name, source in sources.items() if source is not None}


@contextmanager
def _dry_trainer(plan: RunPlan[RunOptions]) -> Iterator[Trainer]:
    """A trainer that leaves the caller's model as it was, and goes on however often the reward fails."""
    model = plan.model
    task = plan.task.with_options(_tolerating_failures)
    plan = replace(plan, options=replace(plan.options, lr=0.0), setup=replace(plan.setup, task=task))
    if not isinstance(model, Policy):
        with Trainer.from_plan(replace(plan, model=borrowed(model))) as trainer:
            yield trainer
        return
    version = model.version
    try:
        with Trainer.from_plan(plan) as trainer:
            yield trainer
    finally:
        model.version = version  # A later run would take these updates for its own when it restores its optimiser.


def _tolerating_failures(_: str, options: TaskOptions) -> TaskOptions:
    options = replace(options, max_reward_failures=1.0)
    if options.agent:
        options = replace(options, max_agent_failures=1.0)
    if options.max_reward_errors:  # At 0, an exception is a bug of which the user wants the traceback.
        options = replace(options, max_reward_errors=1.0)
    return options


def _mean_metrics(steps: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for metrics in steps for name in metrics)
    return {name: mean(metrics.get(name) for metrics in steps) for name in names if name not in ("step", "lr")}


def _probes(signal: Signal, batch: Batch, step: int, options: RunOptions) -> list[_Probe]:
    """One for each group in which the signal gave weight to a rollout."""
    terms = signal.annotate(Update(batch.rollouts, batch, options.max_new_tokens))
    terms = [term for term in terms if term.teacher is not None] or terms
    taught = {}
    for term in terms:
        for rollout, weight in zip(
            batch.rollouts if term.rollouts is None else term.rollouts, term.weights, strict=True
        ):
            if weight:
                taught[rollout.group] = rollout, term
    # The samples must be fresh, since a hint exists because of how the first ones scored. An environment is seeded
    # by all but the last number of a seed, so the game stays the same.
    fresh = range(options.group_size, 2 * options.group_size)
    probes = []
    for slot, (rollout, term) in taught.items():
        seeds = [(options.seed, step, slot, index) for index in fresh]
        request = GroupRequest(rollout.example, seeds)
        call_prompt = partial(term.prompt_for_call, rollout)
        as_teacher = replace(request, prompt_ids=term.teacher_prompt(rollout), call_prompt=call_prompt)
        probes.append(_Probe(request, as_teacher))
    return probes


def _compare_hint(sampler: GroupSampler, probes: Sequence[_Probe]) -> Comparison:
    """A hint that brings a success only now and then still teaches, so a gain that is in doubt gets more samples.

    They come all at once, since each further look at the interval would make a false gain likelier.
    """

    def compared(groups: Sequence[Group]) -> Comparison:
        scores = [rewards_of(group) for group in groups]
        return compare(scores[0::2], scores[1::2])

    requests = [request for probe in probes for request in (probe.request, probe.as_teacher)]
    first = sampler.groups(requests, 0, training=False)
    comparison = compared(first)
    if not gain_may_be_chance(comparison):
        return comparison
    more = sampler.groups([_with_further_seeds(request) for request in requests], 0, training=False)
    return compared([earlier + later for earlier, later in zip(first, more, strict=True)])


def _with_further_seeds(request: GroupRequest) -> GroupRequest:
    last_seed = request.seeds[-1]
    assert last_seed is not None  # No probe is greedy.
    *game, last = last_seed
    count = _MORE_FOR_A_HINT * len(request.seeds)
    return replace(request, seeds=[(*game, last + 1 + index) for index in range(count)])


def _extra_groups(trainer: Trainer, groups: Sequence[Group], steps: int) -> list[Group]:
    """A few answers for each task whose reward these groups never called, but an evaluation or a later step will."""
    sampled = {group[0].example.task for group in groups if not group[0].demonstrated}
    demand = SignalDemand(trainer.signals.values(), trainer.options)
    requests = []
    for slot, (first, *_) in enumerate(groups):
        example = first.example
        task = trainer.setup.of(example).task
        will_be_scored = task.reward_names and (task.heldout or demand.needs_samples(example, steps - 1))
        if will_be_scored and example.task not in sampled:
            seeds = [(trainer.options.seed, 0, slot, index) for index in range(_EXTRA_SAMPLES)]
            requests.append(GroupRequest(example, seeds))
    return trainer.group_sampler.groups(requests, 0, training=False) if requests else []


def _rewards(sampler: GroupSampler, requests: list[GroupRequest]) -> list[PromptScores]:
    return [rewards_of(group) for group in sampler.groups(requests, 0, training=False)]


def _teacher_rewards(pending: _Pending, plan: RunPlan[RunOptions]) -> list[PromptScores]:
    teacher = pending.teacher
    student = plan.options
    chat = Chat(pending.model, teacher.tokenizer)

    def with_system_prompt(prompt: CallPrompt) -> list[int]:
        render_options = replace(prompt.render_options, system_prompt=teacher.system_prompt)
        return chat.encode(prompt.messages, render_options) + prompt.forced_ids

    requests = []
    for request in pending.requests:
        render_options = plan.setup.render_options_of(request.example)
        if teacher.system_prompt:
            render_options = replace(render_options, system_prompt=teacher.system_prompt)
        prompt_ids = chat.encode(request.example.prompt, render_options)
        requests.append(replace(request, prompt_ids=prompt_ids, call_prompt=with_system_prompt))
    sampler = load_for_sampling(
        pending.model,
        replace(plan.setup, chat=chat),
        plan.ranks,
        device=teacher.device or student.device,
        precision=teacher.precision or student.precision,
        micro_batch_tokens=student.micro_batch_tokens,
        cache_tokens=student.cache_tokens,
        role="teacher",
    )
    with closing(sampler):
        return _rewards(sampler, requests)
