"""The held-out evaluations: their curves, the verdict so far, and the answers that fit on a page."""

import math
from collections import defaultdict
from dataclasses import asdict
from statistics import fmean

from tutelage.report.logs import Log, Record, encode, listed, number, prompt_text, short, spread, text
from tutelage.runs.result import Comparison

KINDS = ("sampled", "greedy")


class Evaluations:
    def __init__(self, log: Log) -> None:
        by_step = defaultdict(list)
        for record in log:
            by_step[record["step"]].append(record)
        self.steps = sorted(by_step)
        if self.steps and len(by_step[self.steps[-1]]) < len(by_step[self.steps[0]]):
            self.steps.pop()  # Still being written, and a mean over some of the prompts would mislead.
        self._rows = {step: list(map(_row, by_step[step])) for step in self.steps}

    def curves(self) -> Record:
        known = {
            kind: [[v for v in self._scores(step, kind) if v is not None] for step in self.steps] for kind in KINDS
        }
        columns = [[kind, [short(fmean(values)) if values else None for values in known[kind]]] for kind in KINDS]
        return {"steps": self.steps, "columns": columns}

    def verdict(self) -> Record | None:
        """The first evaluation against the latest, in the form of summary.json."""
        if len(self.steps) < 2 or len(self._rows[self.steps[0]]) != len(self._rows[self.steps[-1]]):
            return None
        sampled, greedy = (
            asdict(Comparison.of(self._scores(self.steps[0], kind), self._scores(self.steps[-1], kind)))
            for kind in KINDS
        )
        return sampled | {"greedy": greedy}

    def answers(self, room: int) -> Record:
        """The first and the last evaluation always, if need be for every nth prompt; others while there is room."""
        order = spread(self.steps)
        every = max(1, math.ceil(sum(len(encode(self._rows[step])) for step in order[:2]) / room))
        kept: dict[int, list[Record]] = {}
        for step in order:
            rows = self._rows[step][::every]
            room -= len(encode(rows))
            if room < 0 and len(kept) >= 2:
                break
            kept[step] = rows
        return {"every": every, "evaluations": [{"step": step, "rows": kept[step]} for step in sorted(kept)]}

    def _scores(self, step: int, kind: str) -> list[float | None]:
        return [row[kind] for row in self._rows[step]]


def _row(record: Record) -> Record:
    return {
        "prompt": prompt_text(record.get("prompt")),
        **{kind: number(record.get(kind)) for kind in KINDS},
        "completions": list(map(text, listed(record.get("completions")))),
        "values": list(map(short, listed(record.get("values")))),
    }
