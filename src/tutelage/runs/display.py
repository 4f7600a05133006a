"""A run's progress on standard error: a live panel on a terminal, plain lines elsewhere."""

import time
from collections.abc import Mapping
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_FIGURES = {"reward": ".3f", "length": ".1f", "entropy": ".2f", "tied": ".0%"}


def printable(text: str, limit: int = 200) -> str:
    """One short line, with control characters spelled out so that a model's text cannot steer the terminal."""
    text = text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class Display:
    def __init__(self, steps: int, *, quiet: bool = False, silent: bool = False) -> None:
        """`quiet` leaves only the warnings, and `silent` nothing."""
        self._steps, self._quiet = steps, quiet or silent
        self._console = Console(stderr=True, quiet=silent, markup=False, highlight=False, emoji=False)
        live = self._console.is_terminal and not self._console.is_dumb_terminal and not self._quiet
        self._live = Live(console=self._console, refresh_per_second=2, redirect_stdout=False) if live else None
        self._first: tuple[int, float] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._live:
            self._live.stop()

    def say(self, text: str) -> None:
        if not self._quiet:
            self._console.print(Text(printable(text, 2000), "dim"), soft_wrap=True)

    def warn(self, text: str) -> None:
        self._console.print(Text(printable(text, 2000), "yellow"), soft_wrap=True)

    def step(self, metrics: Mapping[str, float | None], prompt: str, answer: str) -> None:
        step, now = int(metrics["step"] or 0), time.monotonic()
        self._first = self._first or (step - 1, now - (metrics["seconds"] or 0))
        left = timedelta(seconds=round((now - self._first[1]) / (step - self._first[0]) * (self._steps - step)))
        formats = _FIGURES | {name: ".3f" for name in metrics if name.endswith("/divergence")}
        figures = "  ".join(
            f"{name} {metrics[name]:{form}}" for name, form in formats.items() if metrics[name] is not None
        )
        if self._live:
            top = Table.grid(padding=(0, 2))
            top.add_row(f"step {step}/{self._steps}", ProgressBar(self._steps, step, width=30), f"{left} left")
            sample = Table.grid(padding=(0, 2))
            sample.add_row(Text("prompt", "dim"), Text(printable(prompt)))
            sample.add_row(Text("answer", "dim"), Text(printable(answer), "cyan"))
            self._live.update(Group(top, Text(figures, "bold"), sample))
            self._live.start(refresh=True)
        elif not self._quiet:
            line = f'step {step}/{self._steps}  {figures}  {left} left  "{printable(answer, 60)}"'
            self._console.print(Text(line), soft_wrap=True)
