"""The methods at equal time, against `Auto` and beside the verdict of `check`."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import tyro

from benchmarks import method_tasks
from benchmarks.cpu_time import count_cpu_time
from benchmarks.measure import header, row
from benchmarks.method_tasks import MAX_NEW_TOKENS
from benchmarks.rivals import RLSD, SRPO
from tutelage import GRPO, OPD, SDPO, SFT, Auto, Comparison, Task, Trainer, check, demo, evaluate

WITH_DEMONSTRATIONS = ("auto", "sft", "grpo", "sdpo", "opd", "trl-sft", "trl-grpo")
WITHOUT_DEMONSTRATIONS = ("auto", "auto-teacher", "grpo", "sdpo", "opd", "grpo+sdpo", "srpo", "rlsd", "trl-grpo")

# A model this small makes use of a hint only if it is put as plainly as this.
_HINT = {"hint_column": "hint", "use_sibling": False, "template": "{question}\n{hint}", "column_template": "{text}"}


def main(
    banking77: Path | None = None,
    tasks: tuple[str, ...] = ("dates", "intents", "sums", "messages"),
    methods: tuple[str, ...] = (),
    seconds: float = 120,
    cpu_time: bool = False,
    seeds: int = 1,
    model: str = demo.MODEL,
) -> None:
    """Print the table of docs/methods.md.

    Args:
        banking77: The folder with the train.csv and test.csv of Banking77, which the task `intents` needs.
        tasks: Any of dates, intents, sums and messages.
        methods: By default all that the task allows. Each is compared with the first.
        seconds: Of sampling and training in a run, which stops at the step nearest to it.
        cpu_time: Run on one thread, and count its CPU time in place of the wall time.
        seeds: Runs of each method on each task. Their scores are averaged for each prompt.
        model: The student.
    """
    if "intents" in tasks and banking77 is None:
        raise SystemExit("The task intents needs --banking77 FOLDER. To go without it: --tasks dates sums messages")
    if cpu_time:
        count_cpu_time()
    makers = {"dates": method_tasks.dates, "sums": method_tasks.sums, "messages": method_tasks.messages}
    makers["intents"] = partial(method_tasks.intents, banking77)
    header("Task", "Method", "check", "Steps", "Seconds", "Sampled", "Greedy", "Greedy, against the first")
    for name in tasks:
        task = makers[name]()
        allowed = WITH_DEMONSTRATIONS if task.demonstrations else WITHOUT_DEMONSTRATIONS
        compare(model, name, task, methods or allowed, seconds, seeds)


def compare(model: str, name: str, task: Task, methods: Sequence[str], seconds: float, seeds: int) -> None:
    sampled, greedy = scores(model, task)
    row([name, "untrained", "", 0, 0, f"{fmean(sampled):.2f}", f"{fmean(greedy):.2f}", ""])
    first = None
    for method in methods:
        times, sampled, greedy = zip(*(run(model, task, method, seed, seconds) for seed in range(seeds)), strict=True)
        by_prompt = [fmean(values) for values in zip(*greedy, strict=True)]
        against_first = _difference(Comparison.of(first, by_prompt)) if first else ""
        first = first or by_prompt
        spent = [f"{fmean(map(len, times)):.0f}", f"{fmean(map(sum, times)):.0f}"]
        scored = [f"{fmean(map(fmean, sampled)):.2f}", f"{fmean(by_prompt):.2f}"]
        row([name, method, verdict(model, task, method), *spent, *scored, against_first])


def run(model: str, task: Task, method: str, seed: int, seconds: float) -> tuple[list[float], ...]:
    """The seconds of each step, and the sampled and the greedy score of each held-out prompt."""

    def is_over(times: list[float]) -> bool:
        return sum(times) + times[-1] / 2 >= seconds

    if method.startswith("trl-"):
        from benchmarks import method_peer

        with tempfile.TemporaryDirectory() as out:
            times = method_peer.train(model, task, method.removeprefix("trl-"), _lr(task), seed, is_over, out)
            return times, *scores(out, task)
    with Trainer(model, task, signals(method, task), seed=seed, **_options(method, task)) as trainer:
        times = [trainer.step()["seconds"]]
        while not is_over(times):
            times.append(trainer.step()["seconds"])
        return times, *scores(trainer.policy, task)


def verdict(model: str, task: Task, method: str) -> str:
    if method.startswith("trl-") or method in ("srpo", "rlsd"):
        return ""
    found = check(model, task, signals(method, task), quiet=True, **_options(method, task))
    return "can learn" if found.can_learn else "cannot"


def signals(method: str, task: Task) -> list:
    makers = {
        "auto": Auto if task.demonstrations else partial(Auto, hint_column="hint"),
        "auto-teacher": partial(Auto, demo.TEACHER),
        "sft": SFT,
        "grpo": GRPO,
        "opd": partial(OPD, demo.TEACHER),
        "sdpo": partial(SDPO, **_HINT),
        "srpo": partial(SRPO, **_HINT),
        "rlsd": partial(RLSD, **_HINT),
    }
    return [makers[name]() for name in method.split("+")]


def scores(model, task: Task) -> tuple[list[float], list[float]]:
    (scored,) = evaluate(model, task, eval_samples=1, max_new_tokens=MAX_NEW_TOKENS, quiet=True).models
    return scored.by_prompt["mean"], scored.by_prompt["greedy"]


def _options(method: str, task: Task) -> dict:
    options = {"max_new_tokens": MAX_NEW_TOKENS}
    if not method.startswith("auto"):
        options["lr"] = _lr(task)
    if method in ("opd", "sdpo"):  # They do not compare samples, so more prompts teach more than a larger group.
        options["group_size"] = 2
    return options


def _lr(task: Task) -> float:
    """The rate that Auto chooses. Every other method gets it too, since its own default would leave it behind."""
    return 5e-4 if task.demonstrations else 3e-4


def _difference(comparison: Comparison) -> str:
    low, high = comparison.interval
    return f"{comparison.change:+.2f} ({low:+.2f} to {high:+.2f})"


if __name__ == "__main__":
    tyro.cli(main)
