"""The methods at equal wall time, on the demo's task and on one where the untrained model never succeeds."""

from statistics import fmean

import tyro

from benchmarks.measure import header, row
from tutelage import GRPO, OPD, SDPO, Score, Task, Trainer, demo, evaluate

HOLDOUT = 50
SECTION = "A: {text}\n\nCopy A."
COPY = {"template": "Q: {question}\n{hint}", "feedback_template": SECTION, "sibling_template": SECTION, "ema_rate": 0.2}


def bare_city(completion: str, city: str) -> Score:
    return Score(completion.strip() == city, feedback=city)


def main(
    seconds: tuple[float, float] = (20, 30),
    seeds: int = 3,
    only: str = "",
    methods: tuple[str, ...] = tuple(demo.BATCHES),
) -> None:
    """Print the table of docs/methods.md.

    Args:
        seconds: Of sampling and training in a run on each task. A run stops at the step nearest to it.
        only: The name of one task.
        seeds: Runs of each method on each task.
        methods: The methods to compare.
    """
    tasks = {"Demo": demo.task(HOLDOUT), "Bare city": Task(demo.orders(), bare_city, holdout=HOLDOUT)}
    header("Task", "Method", "Steps", "Seconds", "Sampled, by seed", "Sampled", "Greedy")
    for (name, task), budget in zip(tasks.items(), seconds, strict=True):
        if only not in ("", name):
            continue
        row([name, "untrained", 0, 0, "", *(f"{value:.2f}" for value in accuracy(demo.MODEL, task))])
        for method in methods:
            steps, times, sampled, greedy = zip(
                *(run(name, task, method, seed, budget) for seed in range(seeds)), strict=True
            )
            each = ", ".join(f"{value:.2f}" for value in sampled)
            row(
                [
                    name,
                    method,
                    f"{fmean(steps):.0f}",
                    f"{fmean(times):.0f}",
                    each,
                    f"{fmean(sampled):.2f}",
                    f"{fmean(greedy):.2f}",
                ]
            )


def run(name: str, task: Task, method: str, seed: int, seconds: float) -> tuple[int, float, float, float]:
    trainer = Trainer(demo.MODEL, task, signals(name, method), seed=seed, **demo.SETTINGS | demo.BATCHES[method])
    times = [trainer.step()["seconds"]]
    while sum(times) + times[-1] / 2 < seconds:
        times.append(trainer.step()["seconds"])
    return len(times), sum(times), *accuracy(trainer.policy, task)


def signals(task: str, method: str) -> list:
    if task == "Demo":
        return demo.signals(method)
    known = {"grpo": GRPO(), "opd": OPD(demo.TEACHER, system_prompt="Answer with one word."), "sdpo": SDPO(**COPY)}
    return [known[name] for name in method.split("+")]


def accuracy(model, task: Task) -> tuple[float, float]:
    figures = (
        evaluate(model, task, eval_samples=1, max_new_tokens=demo.SETTINGS["max_new_tokens"], quiet=True)
        .models[0]
        .figures
    )
    return figures["mean"], figures["greedy"]


if __name__ == "__main__":
    tyro.cli(main)
