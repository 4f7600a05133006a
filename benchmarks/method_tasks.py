"""Tasks of four kinds to compare methods on.

Each has a column of hints, for the methods that read one.
"""

import calendar
import itertools
import random
from pathlib import Path

from benchmarks import banking77
from tutelage import Task, demo

HELD_OUT = 100
MAX_NEW_TOKENS = 20
_ROWS = 1000
_INTENT_SET = 4


def hint(answer: str) -> str:
    return f"Reply with this and nothing else: {answer}"


def intents(folder: Path) -> Task:
    """Classification, with answers to imitate."""
    task = banking77.intents_task(folder, 10, _INTENT_SET, "label", HELD_OUT)
    train, test = (
        [{**example.row, "hint": hint(example.row["category"])} for example in examples]
        for examples in (task.train, task.heldout)
    )
    columns = {"prompt_column": "text", "answer_column": "category"}
    return Task(train, "label", eval_data=test, system_prompt=task.options.system_prompt, **columns)


def dates() -> Task:
    """Extraction into a strict format, with answers to imitate."""
    generator = random.Random(0)
    rows = []
    for _ in range(_ROWS):
        year = generator.randint(1980, 2030)
        month = generator.randint(1, 12)
        day = generator.randint(1, 28)
        name = calendar.month_name[month]
        written = generator.choice([f"{day} {name} {year}", f"{name} {day}, {year}", f"{day}/{month}/{year}"])
        prompt = f"Order {generator.randint(100, 999)} is due on {written}. Give that date as YYYY-MM-DD."
        answer = f"{year}-{month:02}-{day:02}"
        rows.append({"prompt": prompt, "answer": answer, "hint": hint(answer)})
    return Task(rows, "exact", holdout=HELD_OUT)


def sums() -> Task:
    """Arithmetic, with no demonstrations: the answers of the reward `number` are never imitated."""
    pairs = [(left, right) for left in range(10, 60) for right in range(2, 30)]
    rows = []
    for left, right in random.Random(0).sample(pairs, _ROWS):
        prompt = f"A jar has {left} beans, and {right} more are added. How many are there now?"
        answer = str(left + right)
        rows.append({"prompt": prompt, "answer": answer, "hint": hint(f"{left} + {right} = {answer}")})
    return Task(rows, "number", holdout=HELD_OUT)


def messages() -> Task:
    """Writing within a limit, with no demonstrations: many replies are right."""

    def is_brief_and_named(completion: str, name: str) -> bool:
        return name in completion and 2 <= len(completion.split()) <= 6

    topics = ("a parcel", "a late train", "the rain", "a concert")
    cases = list(itertools.product(demo.NAMES, demo.CITIES, topics))
    rows = []
    for name, city, topic in random.Random(0).sample(cases, _ROWS):
        prompt = f"Write to {name} about {topic} in {city}. Use the name, and at most six words."
        rows.append({"prompt": prompt, "name": name, "hint": f"Keep it as short as this: Hello {name}, good news!"})
    return Task(rows, is_brief_and_named, holdout=HELD_OUT)
