# /// script
# requires-python = "==3.11.*"
# dependencies = [
#     "accelerate==1.16.0",
#     "matplotlib==3.11.2",
#     "peft==0.22.0",
#     "safetensors==0.8.0",
#     "tokenizers==0.23.3",
#     "torch==2.13.0",
#     "transformers==5.27.1",
# ]
# ///

# %% [markdown]
# # GRPO on your own task
#
# You have rows, and you can tell a good answer from a bad one. That is all GRPO needs: it samples several answers to
# each prompt, and makes those that scored above their group more likely.
#
# Here a model of 135M weights learns to route support tickets. Then we look at two-sided clipping.
#
# Run it with `python3 tutorials/run.py 1`.
#
# ## The task
#
# Any table will do. We make one up, and save it as a spreadsheet would.

# %%
import csv
import itertools
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import tutelage
from tutelage import GRPO, Task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUT = Path("runs/tutorial-1")
OUT.mkdir(parents=True, exist_ok=True)

PROBLEMS = {
    "billing": ["I was charged twice for the {}.", "The invoice for my {} is wrong.", "I paid too much for the {}."],
    "shipping": ["My {} has not arrived.", "Where is the parcel with my {}?", "The {} went to the wrong address."],
    "repair": ["My {} is broken.", "The {} stopped working.", "There is a crack in my {}."],
}
THINGS = ["lamp", "kettle", "phone", "desk", "bike", "camera", "watch", "fan", "radio", "chair", "oven", "printer"]

with (OUT / "tickets.csv").open("w", newline="") as file:
    table = csv.writer(file)
    table.writerow(["Ticket", "Team"])
    for team, problems in PROBLEMS.items():
        for problem, thing, opening in itertools.product(problems, THINGS, ["", "Hello. ", "Please help. "]):
            table.writerow([opening + problem.format(thing), team])

# %% [markdown]
# A reward is a function. `completion` is the sampled text, and other arguments are columns. This one wants the right
# team and no other: without that second half, the model would learn to list all three.


# %%
def right_team(completion: str, team: str) -> bool:
    return [name for name in PROBLEMS if name in completion.lower()] == [team]


question = "Ticket: {ticket}\nIs this about billing, shipping or repair? Reply with one word."
task = Task(OUT / "tickets.csv", right_team, prompt_template=question, holdout=60)
settings = {"prompts_per_step": 8, "group_size": 8, "max_new_tokens": 8, "lora_rank": 0, "lr": 2e-5}

# %% [markdown]
# ## Can it learn?
#
# A group in which all answers score alike teaches nothing. `check` samples a little, and says how many have a signal.

# %%
print(tutelage.check(MODEL, task, GRPO(), steps=20, **settings))

# %% [markdown]
# ## Two-sided clipping
#
# Sampling is expensive, so it pays to take several updates from one batch. The later ones then train on samples of
# older weights, and each token is weighted by r, its probability now over its probability then. With the advantage A,
# GRPO maximises
#
# $$\min(\min(r, \delta) A,\ \operatorname{clip}(r, 1 - \epsilon, 1 + \epsilon) A)$$
#
# The usual objective has no $\delta$. For a good token it stops rewarding at $1 + \epsilon$. But for a bad token that
# has become far more likely, it falls without bound, and that one token can dominate an update. `delta` closes this
# side.

# %%
ratio = np.linspace(0, 3, 301)
epsilon = 0.2
delta = 1.5
figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
for panel, advantage in zip(panels, (1, -1), strict=True):
    for cap, label, line in ((np.inf, "usual", "--"), (delta, f"delta = {delta}", "-")):
        capped = np.minimum(ratio, cap)
        clipped = ratio.clip(1 - epsilon, 1 + epsilon)
        objective = np.minimum(capped * advantage, clipped * advantage)
        panel.plot(ratio, objective, line, label=label)
    panel.set(title=f"Advantage {advantage:+}", xlabel="ratio r", ylabel="objective")
panel.legend()
figure.savefig(OUT / "objective.png")

# %% [markdown]
# ![The objective against the ratio](../docs/images/objective.png)
#
# ## Train
#
# With one update for each batch r is always 1, and `train` would refuse `delta`. We take two. The cap is low so that it
# acts within a short run; INTELLECT-2 used 4.

# %%
run = tutelage.train(MODEL, task, GRPO(delta=delta), updates_per_batch=2, steps=20, out=OUT / "run", **settings)
print(run)

metrics = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
print(f"delta acted in {sum(step['grpo/clip_delta'] > 0 for step in metrics)} of {len(metrics)} steps")

# %% [markdown]
# ## What to expect
#
# On 60 held-out tickets, sampled accuracy rises from 0.07 to 0.96 and greedy from 0.48 to 1.00. `delta` acts in 6 of
# the 20 steps. That takes 2 minutes on two CPU cores; your numbers will differ a little.
#
# `tutelage view runs/tutorial-1/run` shows the curves and every rollout.
#
# ## On a GPU (untested)
#
# Take `Qwen/Qwen3-4B` with `chat_template_args={"enable_thinking": False}` in the task. Leave `lora_rank` and `lr` out,
# which trains an adapter, and use `prompts_per_step=32`, `updates_per_batch=4` and `GRPO(delta=4.0)`.
