# /// script
# requires-python = "==3.11.*"
# dependencies = [
#     "accelerate==1.16.0",
#     "openai==3.76.1",
#     "peft==0.22.0",
#     "safetensors==0.8.0",
#     "tokenizers==0.23.3",
#     "torch==2.13.0",
#     "transformers==5.27.1",
# ]
# ///

# %% [markdown]
# # Train your own agent
#
# If you have an agent already, keep it. Tutelage serves the model in training on an OpenAI-style endpoint, runs your
# agent against it once for each rollout, and trains on every call that it made.
#
# Run it with `python3 tutorials/run.py 8`.
#
# ## The agent
#
# This one tells a customer when a parcel leaves. It asks the model for the destination, looks that up in a timetable,
# and has the model answer. It is ordinary code on OpenAI's client. Only `endpoint` comes from Tutelage, and the other
# arguments are columns of the data.

# %%
import json
import random
import re

from openai import OpenAI

import tutelage
from tutelage import GRPO, Endpoint, Task, demo

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
TIMETABLE = {city: DAYS[index % 7] for index, city in enumerate(demo.CITIES)}


def agent(endpoint: Endpoint, prompt: str, name: str) -> str:
    client = OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = []

    def ask(question: str) -> str:
        messages.append({"role": "user", "content": question})
        reply = client.chat.completions.create(model=endpoint.model, messages=messages).choices[0].message
        messages.append(reply)
        return reply.content

    words = re.findall(r"\w+", ask(f"{prompt} Where does {name} ship? Reply with the city only."))
    cities = [word for word in words if word in TIMETABLE]
    if len(cities) != 1:
        return "Sorry, I cannot find your parcel."
    return ask(f"The truck to {cities[0]} leaves on {TIMETABLE[cities[0]]}. On which day does it leave?")


# %% [markdown]
# ## The task
#
# The reward gets what the agent returns as `completion`. It judges the outcome alone, and knows nothing of the two
# calls behind it.

# %%
generator = random.Random(0)
rows = []
for _ in range(500):
    ships = dict(zip(generator.sample(demo.NAMES, 2), generator.sample(demo.CITIES, 2), strict=True))
    name = generator.choice(list(ships))
    facts = " ".join(f"{customer} ships to {city}." for customer, city in ships.items())
    rows.append({"prompt": facts, "name": name, "day": TIMETABLE[ships[name]]})


def names_the_day(completion: str, day: str) -> bool:
    return [other for other in DAYS if other in completion] == [day]


task = Task(rows, names_the_day, agent=agent, holdout=40)

# %% [markdown]
# ## Train
#
# The agents of a step run at once, and their calls are sampled in one batch. `max_new_tokens` limits each reply.

# %%
settings = {"prompts_per_step": 4, "group_size": 8, "max_new_tokens": 12, "eval_samples": 2}
weights = {"lora_rank": 0, "freeze": ["*embed_tokens*"], "lr": 3e-5}
run = tutelage.train(MODEL, task, GRPO(), steps=6, out="runs/tutorial-8", **settings, **weights)
print(run)

# %% [markdown]
# The run folder has each call, with the ids that the model read and wrote. Here is the last rollout, with the trained
# tokens in brackets.

# %%
last = json.loads((run.folder / "rollouts.jsonl").read_text().splitlines()[-1])
for call in last["calls"]:
    print(f"{call['added']}[{''.join(call['tokens'])}]", end="")

# %% [markdown]
# ## What to expect
#
# On 40 held-out rows, the sampled reward rises from 0.09 to 0.98 (95% interval of the gain: 0.81 to 0.96), and the
# greedy one from 0.68 to 1.00. That takes 2 minutes on two CPU cores; your numbers will differ a little.
#
# ## Use the result
#
# `tutelage serve runs/tutorial-8` offers the trained model on the same kind of endpoint, for the same agent.
