"""Scored samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tutelage.data.types import Example, Message, Row
from tutelage.losses.advantages import tied
from tutelage.rewards.types import Failure, Verdict
from tutelage.rollout.calls import Branch, ModelCall, branches_of
from tutelage.runs.prompt_scores import PromptScores
from tutelage.tree.sequence import TokenSequence


@dataclass(eq=False, kw_only=True)
class Rollout:
    """One sample and its score. The ids are the truth; the text is decoded from them and never encoded again."""

    example: Example
    prompt_ids: list[int]
    completion_ids: list[int]
    """With the stop token."""
    logprobs: list[float]
    """Of each completion token, under the distribution that it was drawn from."""
    completion: str = ""
    """The text of the last turn, with any reasoning in <think> tags."""
    reasoning: str = ""
    reply: str = ""
    """What follows the last turn's reasoning."""
    truncated: bool = False
    """Cut off by max_new_tokens or max_turns."""
    reward: float | None = None
    feedback: str | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)
    """Each reward's own value, by name."""
    timeouts: int = 0
    failure: Failure | None = None
    """Why a reward, or the environment, gave this rollout no score, or how its agent failed."""
    messages: list[Message] = field(default_factory=list)
    replies: list[Message] = field(default_factory=list)
    """The part of `messages` that follows the prompt: the model's turns and the answers to them."""
    tool_calls: int = 0
    tool_errors: int = 0
    """Calls that were malformed, raised or ran out of time."""
    mask: list[bool] | None = None
    """Which completion tokens the model wrote itself, if not all. Only those are trained on."""
    calls: list[ModelCall] | None = None
    """An agent's calls of the model. `prompt_ids` is then the first one's, and `completion_ids` all of theirs, end to
    end. What the model read is in `branches`."""
    candidates: list[int] | None = None
    """Under top-k or top-p, how many tokens each one was drawn among."""
    sampler_weights: list[float] | None = None
    """From a served sampler: for each token, the trainer's probability over the server's, capped."""
    entropy: float = 0.0
    """Summed over the sampled tokens."""
    demonstrated: bool = False
    """It is a demonstration, and was neither sampled nor scored. Its `logprobs` are zeros."""
    version: int | None = None
    """Of the policy that sampled."""
    group: int = 0
    update: int | None = None
    """Which of the batch's updates it went into."""
    annotations: dict[str, Any] = field(default_factory=dict)
    """What the signals want written to the run folder."""

    @property
    def row(self) -> Row:
        return self.example.row

    @property
    def agent_failed(self) -> bool:
        """Its agent raised or passed a limit. That counts as the model's doing, so it gets the lowest reward."""
        return self.failure is not None and self.failure.kind == "agent"

    @property
    def lacks_score(self) -> bool:
        """Whether a failure has left it unknown how good the rollout is."""
        return self.failure is not None and not self.agent_failed

    @property
    def forfeited(self) -> bool:
        """Whether its task has rewards, which it has lost by its agent's failure."""
        return self.agent_failed and bool(self.rewards)

    @property
    def length(self) -> int:
        """The number of tokens that the model wrote."""
        return len(self.completion_ids) if self.mask is None else sum(self.mask)

    @property
    def turns(self) -> int:
        if self.calls is not None:
            return len(self.calls)
        return sum(message["role"] == "assistant" for message in self.replies)

    @property
    def sequence(self) -> TokenSequence:
        if self.calls is None or len(self.calls) == 1:
            return TokenSequence(self.prompt_ids, self.completion_ids)
        raise ValueError("An agent's calls need not make one sequence. Read the sequence of each of its branches.")

    @property
    def branches(self) -> list[Branch]:
        """The sequences to train on. Each token that the model wrote is trained in exactly one of them."""
        if self.calls is not None:
            return branches_of(self.calls)
        own = np.arange(len(self.completion_ids)) if self.mask is None else np.flatnonzero(self.mask)
        return [Branch(self.sequence, offsets=own, places=own)]

    @property
    def trace(self) -> TokenSequence:
        """The released name of `sequence`, which programs may still use."""
        return self.sequence

    def take_verdict(self, verdict: Verdict) -> None:
        self.reward = verdict.reward
        self.feedback = verdict.feedback
        self.rewards = verdict.parts
        self.timeouts = verdict.timeouts
        self.failure = verdict.failure


Group = list[Rollout]
"""The samples of one prompt, or its demonstration alone if it needed none."""


def is_tied(group: Group) -> bool:
    return tied([rollout.reward for rollout in group])


def rewards_of(rollouts: Sequence[Rollout]) -> PromptScores:
    return PromptScores(
        values=[rollout.reward for rollout in rollouts],
        failed=[rollout.lacks_score for rollout in rollouts],
        forfeited=[rollout.forfeited for rollout in rollouts],
    )


@dataclass
class Batch:
    """The scored groups of one step."""

    groups: list[Group]
    replaced: list[Group] = field(default_factory=list)
    """Groups that were sampled too, but gave way to fresh ones."""
    seconds: float = 0.0
    """Spent on sampling and scoring."""

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group]

    @property
    def sampled(self) -> list[Rollout]:
        """The replaced rollouts too, but no demonstration."""
        return [rollout for group in self.sampled_groups for rollout in group]

    @property
    def sampled_groups(self) -> list[Group]:
        return [group for group in self.groups + self.replaced if not group[0].demonstrated]
