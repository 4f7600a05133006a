"""A task that a model of 135M weights learns in minutes. It uses nothing but the public API."""

import json
import random
import re
from typing import Any

import tutelage
from tutelage import Score

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SETTINGS: dict[str, Any] = {"max_new_tokens": 12, "lr": 3e-5, "lora_rank": 0, "freeze": ["*embed_tokens*"]}
BATCHES: dict[str, dict[str, Any]] = {
    "grpo": {"steps": 20, "prompts_per_step": 4, "group_size": 8},
    "opd": {"steps": 16, "prompts_per_step": 8, "group_size": 2},
    "sdpo": {"steps": 24, "prompts_per_step": 4, "group_size": 6},
    "grpo+opd": {"steps": 12, "prompts_per_step": 4, "group_size": 8},
    "grpo+sdpo": {"steps": 12, "prompts_per_step": 4, "group_size": 8},
}
NAMES = "Ada Ben Cleo Dan Eva Finn Gus Hana Ivan Jade Kim Leo Mia Noah Omar Pia Raj Sara Tom Uma".split()  # noqa: SIM905
CITIES = "Oslo Lima Paris Rome Cairo Tokyo Berlin Madrid Dublin Vienna Seoul Delhi Lisbon Athens Boston Sydney".split()  # noqa: SIM905


def orders(count: int = 1000) -> list[dict[str, str]]:
    generator, rows = random.Random(0), []
    for _ in range(count):
        ships = dict(zip(generator.sample(NAMES, 2), generator.sample(CITIES, 2), strict=True))
        facts = " ".join(f"{name} ships to {city}." for name, city in ships.items())
        name = generator.choice(list(ships))
        rows.append({"prompt": f"{facts} Where does {name} ship? Reply with the city only.", "city": ships[name]})
    return rows


def names_the_city(completion: str, city: str) -> Score:
    """Right means naming that city and no other."""
    named = set(re.findall(r"\w+", completion)) & set(CITIES)
    return Score(named == {city}, feedback=f"Repeat this word: {city}")


def task(holdout: int = 100) -> "tutelage.Task":
    return tutelage.Task(orders(), names_the_city, holdout=holdout)


def signals(method: str) -> list["tutelage.Signal"]:
    """One for each part of a name such as grpo+sdpo."""
    # A model this small makes use of a hint only if it is put as plainly as this.
    wording: dict[str, Any] = {
        "template": "{question}\n{hint}",
        "feedback_template": "{text}",
        "sibling_template": "Repeat this answer: {text}",
    }
    known: dict[str, tutelage.Signal] = {
        "grpo": tutelage.GRPO(),
        "opd": tutelage.OPD(TEACHER),
        "sdpo": tutelage.SDPO(ema_rate=0.2, **wording),
    }
    return [known[name] for name in method.split("+")]


def run(method: str, seed: int, out: str | None) -> "tutelage.Run":
    options = SETTINGS | BATCHES[method]
    return tutelage.train(MODEL, task(), signals(method), eval_samples=2, seed=seed, out=out, **options)


# The strict task, which `tutelage demo` runs. The one above also pays a reply that names the city and rambles on.

STRICT_BATCHES: dict[str, dict[str, Any]] = {
    "grpo": {"steps": 32, "prompts_per_step": 6, "group_size": 6},
    "opd": {"steps": 16, "prompts_per_step": 8, "group_size": 2},
    "sdpo": {"steps": 12, "prompts_per_step": 8, "group_size": 2},  # Later its samples begin to run on again.
    "sft": {"steps": 24, "prompts_per_step": 8},
    "auto": {"steps": 36, "prompts_per_step": 8, "group_size": 4},
    "grpo+opd": {"steps": 12, "prompts_per_step": 4, "group_size": 8},
    "grpo+sdpo": {"steps": 16, "prompts_per_step": 4, "group_size": 8},
}


def only_the_city(completion: str, city: str) -> Score:
    """1 for the right city alone. Part of that for being short.

    Hardly any first sample is the bare city, so without partial credit every group would tie and GRPO would stall.
    A reply that names a person gets nothing, or the model settles on "Ada ships to Oslo" and tries nothing shorter.
    Neither does one with a wrong city, or the model settles on the first city of the prompt.
    """
    words = re.findall(r"\w+|\S", completion.strip().removesuffix("."))
    named = set(words) & {*NAMES, *CITIES}
    if not words or named - {city}:
        return Score(0.0, feedback=city)
    credit = 1.0 if city in named else 0.25
    return Score(credit / len(words), feedback=city)


def strict_task(holdout: int = 100) -> "tutelage.Task":
    """All or nothing. The answers double as demonstrations, so SFT and Auto need no partial credit."""
    return tutelage.Task(orders(), "exact", answer_column="city", holdout=holdout)


def graded_task(holdout: int = 100) -> "tutelage.Task":
    return tutelage.Task(orders(), only_the_city, holdout=holdout)


def strict_signals(method: str) -> list["tutelage.Signal"]:
    """One for each part of a name such as grpo+sdpo."""
    # A model this small follows a hint far more often if it reads the word several times.
    section = "Repeat exactly, and stop:\n{text}\n{text}\n{text}"
    wording: dict[str, Any] = {"template": "{question}\n{hint}", "feedback_template": section}
    known: dict[str, tutelage.Signal] = {
        "grpo": tutelage.GRPO(),
        "opd": tutelage.OPD(TEACHER, system_prompt="Answer with one word."),
        "sdpo": tutelage.SDPO(ema_rate=0.2, use_sibling=False, **wording),
        "sft": tutelage.SFT(),
        "auto": tutelage.Auto(),
    }
    return [known[name] for name in method.split("+")]


def run_strict(method: str, seed: int, out: str | None) -> "tutelage.Run":
    options = SETTINGS | STRICT_BATCHES[method]
    strict = strict_task() if method in ("sft", "auto") else graded_task()
    return tutelage.train(MODEL, strict, strict_signals(method), eval_samples=2, seed=seed, out=out, **options)


def before_and_after(run: "tutelage.Run", count: int = 3) -> list[tuple[str, str, str]]:
    """The first held-out prompts, each with its greedy answers before and after the run."""
    text = (run.folder / "evaluations.jsonl").read_text(encoding="utf-8")
    lines = [json.loads(line) for line in text.rstrip().split("\n")]
    before = [line for line in lines if line["step"] == 0][:count]
    after = [line for line in lines if line["step"] == lines[-1]["step"]][:count]
    return [
        (old["prompt"], old["completions"][0], new["completions"][0]) for old, new in zip(before, after, strict=True)
    ]
