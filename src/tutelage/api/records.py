"""What a run writes about itself, as JSON values."""

import os
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from torch import nn

from tutelage.model.chat import Chat
from tutelage.model.loading import name_of
from tutelage.rollout.types import Group, Rollout
from tutelage.signals.base import Signal
from tutelage.training.metrics import mean
from tutelage.training.trainer import Trainer


def of_rollout(rollout: Rollout, step: int, chat: Chat) -> dict[str, Any]:
    names = ("group", "update", "prompt_ids", "completion_ids", "logprobs", "completion", "reward", "feedback")
    record = {"step": step} | {name: getattr(rollout, name) for name in (*names, "truncated", "rewards")}
    record |= {name: value for name in ("mask", "candidates") if (value := getattr(rollout, name)) is not None}
    record |= {"prompt": rollout.example.prompt, "tokens": chat.pieces(rollout.completion_ids), "hint_prompt_ids": None}
    if hint := rollout.annotations.get("hint_prompt_ids"):
        record["hint_prompt"] = chat.decode(hint, special=True)
    return record | rollout.annotations


def of_evaluation(groups: list[Group], values: list[list[float | None]], step: int) -> list[dict[str, Any]]:
    return [
        {
            "step": step,
            "prompt": group[0].example.prompt,
            "greedy": scores[0],
            "sampled": mean(scores[1:]),
            "completions": [rollout.completion for rollout in group],
            "values": scores,
        }
        for group, scores in zip(groups, values, strict=True)
    ]


def of_signal(signal: Signal) -> dict[str, Any]:
    """A dataclass's fields, or else the public attributes."""
    names = [field.name for field in fields(signal)] if is_dataclass(signal) else list(vars(signal))
    return {name: _plain(getattr(signal, name)) for name in names if not name.startswith("_")}


def of_defaults(trainer: Trainer) -> dict[str, Any]:
    """What the options that were left open came to."""
    policy = trainer.policy
    adapter = next(iter(policy.model.peft_config.values())) if policy.uses_lora else None
    return {
        "lr": trainer.optimizer.lr,
        "lora_rank": adapter.r if adapter else 0,
        "lora_alpha": adapter.lora_alpha if adapter else None,
        "device": str(policy.network.device),
        "precision": str(policy.network.dtype).removeprefix("torch."),
        "micro_batch_tokens": policy.micro_batch_tokens,
        "cache_tokens": policy.cache_tokens,
        "holdout": len(trainer.task.heldout),
        "token_tree": policy.network.abilities.tree_limit > 0,
    }


def _plain(value: Any) -> Any:
    """The same in every process, so that a resumed run can compare it."""
    if isinstance(value, nn.Module | os.PathLike):
        return name_of(value)
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value if value == value and value not in (float("inf"), -float("inf")) else str(value)
    return getattr(value, "__qualname__", type(value).__name__)
