"""A task that a model of 135M weights learns in minutes. It uses nothing but the public API."""

import random
import re

import tutelage
from tutelage import Score

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
    return Score(named == {city}, feedback=f"The answer is {city}.")


def run(seed: int, out: str | None) -> "tutelage.Run":
    return tutelage.train(
        MODEL,
        tutelage.Task(orders(), names_the_city, holdout=100),
        tutelage.GRPO(),
        steps=20,
        prompts_per_step=4,
        group_size=8,
        max_new_tokens=12,
        lr=3e-5,
        lora_rank=0,
        freeze=["*embed_tokens*"],
        eval_samples=2,
        seed=seed,
        out=out,
    )
