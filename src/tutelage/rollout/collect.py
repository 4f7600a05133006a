"""From examples to scored groups."""

from collections.abc import Sequence
from dataclasses import dataclass

from tutelage.errors import require
from tutelage.model.chat import Chat, Style
from tutelage.model.policy import Policy
from tutelage.rollout.options import BatchOptions
from tutelage.rollout.types import Group, Rollout
from tutelage.sampling.sampler import Request, Sample, Sampler, Seed
from tutelage.tasks.task import Task
from tutelage.tasks.types import Attempt, Example


@dataclass(frozen=True)
class Setup:
    """All that is known of a run before any weights load."""

    task: Task
    chat: Chat
    options: BatchOptions
    may_be_stale: bool = True
    """Whether a batch can be trained on after the weights that sampled it have changed."""

    @property
    def style(self) -> Style:
        options = self.task.options
        return Style(options.system_prompt, options.raw_text, options.chat_template_args or {})

    def check(self) -> None:
        self.chat.check_style(self.style)
        examples = [*self.task.train, *self.task.heldout]
        require(
            self.chat.has_template or all(isinstance(example.prompt, str) for example in examples),
            "The prompts are lists of messages, but the model has no chat template. Use text prompts or a chat model.",
        )
        self.chat.check_lengths(examples, self.style, self.options.max_new_tokens, "model")


@dataclass(frozen=True)
class Job:
    """A group to sample."""

    example: Example
    seeds: Sequence[Seed | None]


class Collector:
    def __init__(self, setup: Setup, policy: Policy, sampler: Sampler) -> None:
        self._setup, self._policy, self._sampler = setup, policy, sampler

    def collect(self, jobs: Sequence[Job], *, step: int = 0) -> list[Group]:
        setup = self._setup
        prompts = [setup.chat.encode(job.example.prompt, setup.style) for job in jobs]
        for job, prompt in zip(jobs, prompts, strict=True):
            require(prompt, f"The prompt ({job.example.where}) has no tokens.")
        limit = setup.options.max_new_tokens
        samples = self._sampler.sample([Request(p, job.seeds, limit) for p, job in zip(prompts, jobs, strict=True)])
        groups = [
            [self._rollout(job.example, prompt, sample) for sample in group]
            for job, prompt, group in zip(jobs, prompts, samples, strict=True)
        ]
        if setup.task.reward_names:
            self._score([rollout for group in groups for rollout in group])
        return groups

    def _rollout(self, example: Example, prompt: list[int], sample: Sample) -> Rollout:
        setup = self._setup
        text = setup.chat.completion_text(sample.ids)
        return Rollout(
            example=example,
            prompt_ids=prompt,
            completion_ids=sample.ids,
            logprobs=sample.logprobs,
            completion=text,
            truncated=sample.truncated,
            messages=[*setup.style.messages(example.prompt), {"role": "assistant", "content": text}],
            candidates=sample.candidates if setup.options.top_k or setup.options.top_p < 1 else None,
            entropy=sum(sample.entropies),
            version=self._policy.version,
        )

    def _score(self, rollouts: list[Rollout]) -> None:
        attempts = [Attempt(r.example, r.completion, r.messages, r.completion_ids) for r in rollouts]
        for rollout, verdict in zip(rollouts, self._setup.task.score(attempts), strict=True):
            rollout.reward, rollout.feedback = verdict.reward, verdict.feedback
            rollout.rewards, rollout.timeouts = verdict.parts, verdict.timeouts
