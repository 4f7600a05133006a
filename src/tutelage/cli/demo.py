"""`tutelage demo`: train a small model on a built-in task."""

from dataclasses import dataclass
from typing import Literal

import tyro

from tutelage import demo
from tutelage.cli.train import conclude
from tutelage.errors import require
from tutelage.terminal import one_line


@dataclass
class Flags:
    """Train SmolLM2-135M-Instruct to answer with just a city, and print how much better it got."""

    method: Literal["auto", "grpo", "opd", "sdpo", "sft", "grpo+opd", "grpo+sdpo"] = "grpo"
    """What to learn from."""
    lenient: bool = False
    """Also pay a reply that names the right city among other words."""
    seed: int = 0
    """Seeds the order of the data and the samples."""
    out: str | None = None
    """The run folder; by default a new one under runs/."""


def main(argv: list[str]) -> None:
    flags = tyro.cli(Flags, args=argv, prog="tutelage demo")
    if flags.lenient:
        require(flags.method in demo.BATCHES, f"With --lenient, the methods are: {', '.join(demo.BATCHES)}.")
        run = demo.run(flags.method, flags.seed, flags.out)
    else:
        run = demo.run_strict(flags.method, flags.seed, flags.out)
    lines = []
    for prompt, before, after in demo.before_and_after(run):
        lines += [one_line(prompt), f"  before   {one_line(before)}", f"  after    {one_line(after)}"]
    conclude("\n".join([*lines, "", str(run)]))
