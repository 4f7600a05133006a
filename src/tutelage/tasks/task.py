"""A task: rows of data and the rewards that score answers to them."""

import hashlib
import inspect
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tutelage.tasks.options import TaskOptions
from tutelage.tasks.types import Attempt, Example, Score, Verdict


class Task:
    def __init__(self, data: Any, reward: Any = None, **options: Any) -> None:
        self.options = TaskOptions.from_dict(options)
        rows = (
            [json.loads(line) for line in Path(data).read_text().splitlines()]
            if isinstance(data, str | Path)
            else list(data)
        )
        examples = [
            Example(row, row[self.options.prompt_column or "prompt"], f"row {i + 1}") for i, row in enumerate(rows)
        ]
        first = {hashlib.sha256(json.dumps(e.prompt).encode()).digest(): e for e in reversed(examples)}
        count = min(100, len(first) // 10) if self.options.holdout is None else self.options.holdout
        self.heldout: Sequence[Example] = [first[key] for key in sorted(first)[: count if count > 1 else 0]]
        held = [e.prompt for e in self.heldout]
        self.train: Sequence[Example] = [e for e in examples if e.prompt not in held]
        self.columns = list(rows[0])
        self.reward_names: list[str] = [reward.__name__] if reward else []
        self.fingerprint = hashlib.sha256(json.dumps(rows).encode()).hexdigest()
        self.notes: list[str] = []
        self._reward = reward

    def describe(self) -> dict[str, Any]:
        return {**asdict(self.options), "rewards": self.reward_names}

    def score(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        if self._reward is None:
            return [Verdict(None) for _ in attempts]
        verdicts = []
        for attempt in attempts:
            known = {**attempt.example.row, "completion": attempt.completion, "messages": attempt.messages}
            known |= {"row": attempt.example.row, "completion_ids": attempt.completion_ids}
            result = self._reward(**{name: known[name] for name in inspect.signature(self._reward).parameters})
            score = result if isinstance(result, Score) else Score(result)
            value = None if score.value is None else float(score.value)
            verdicts.append(Verdict(value, score.feedback, {self.reward_names[0]: value}))
        return verdicts
