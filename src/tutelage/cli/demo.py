"""`tutelage demo`."""

from dataclasses import dataclass
from typing import Literal

import tyro

from tutelage import demo


@dataclass
class Flags:
    """Train SmolLM2-135M-Instruct to answer a question about two orders, and print how much better it got."""

    method: Literal["grpo"] = "grpo"
    """What to learn from."""
    seed: int = 0
    """Seeds the order of the data and the samples."""
    out: str | None = None
    """The run folder; by default a new one under runs/."""


def main(argv: list[str]) -> None:
    flags = tyro.cli(Flags, args=argv, prog="tutelage demo")
    print(demo.run(flags.seed, flags.out))
