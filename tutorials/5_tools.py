# /// script
# requires-python = "==3.11.*"
# dependencies = [
#     "accelerate==1.16.0",
#     "peft==0.22.0",
#     "safetensors==0.8.0",
#     "tokenizers==0.23.3",
#     "torch==2.13.0",
#     "transformers==5.27.1",
# ]
# ///

# %% [markdown]
# # Tools and several turns
#
# A rollout need not be one answer. The model can call a tool, read the result and go on. Only its own tokens are
# trained on, and earlier turns stay exactly as they were sampled.
#
# Here the model cannot know the answer unless it looks it up.
#
# Run it with `python3 tutorials/run.py 5`.
#
# ## A tool
#
# It is a Python function. Its docstring and type hints describe it to the model, and what it raises goes back to the
# model as an error message.

# %%
import json

import tutelage
from tutelage import GRPO, Score, Task, demo

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORDERS = {number: demo.CITIES[number * 7 % 16] for number in range(100, 400)}


def find(order: int) -> str:
    """Gives an order's city."""
    return ORDERS[order]


# %% [markdown]
# A prompt may be a whole conversation. A model this small needs to see one worked example there, or it never makes a
# call that could be rewarded. The example is the same in every prompt, so the prefix tree computes it once a step.

# %%
example = [
    {"role": "user", "content": "Where is order 17?"},
    {"role": "assistant", "content": '<tool_call>{"name": "find", "arguments": {"order": 17}}</tool_call>'},
    {"role": "user", "content": "<tool_response>Quito</tool_response>"},
    {"role": "assistant", "content": "Quito"},
]
rows = [
    {"prompt": [*example, {"role": "user", "content": f"Where is order {number}?"}], "city": city}
    for number, city in ORDERS.items()
]

# %% [markdown]
# `completion` is the last turn, and `messages` the whole conversation. We give part of the credit for getting the city
# from the tool, and the rest for passing it on.


# %%
def reward(completion: str, messages: list, city: str) -> Score:
    looked_up = any(message["role"] == "tool" and message["content"] == city for message in messages)
    return Score(0.5 * looked_up + 0.5 * (looked_up and city in completion))


task = Task(rows, reward, tools=[find], max_turns=2, holdout=30)

# %% [markdown]
# ## Train
#
# `max_new_tokens` counts all turns, and what lies between them.

# %%
settings = {"prompts_per_step": 2, "group_size": 8, "max_new_tokens": 64, "lora_rank": 0, "lr": 2e-5, "eval_samples": 2}
run = tutelage.train(MODEL, task, GRPO(), steps=15, out="runs/tutorial-5", **settings)
print(run)

# %% [markdown]
# The mask says which tokens the model wrote. Here is the last rollout, with those in brackets.

# %%
last = json.loads((run.folder / "rollouts.jsonl").read_text().splitlines()[-1])
mask = last.get("mask", [True] * len(last["tokens"]))
print("".join(f"[{token}]" if own else token for token, own in zip(last["tokens"], mask, strict=True)))

# %% [markdown]
# ## An environment
#
# For a game or an agent, write a class that plays the other side. Each rollout gets its own instance, whose arguments
# are columns. It trains in the same way, with any signal.


# %%
COLOURS = ("red", "green", "blue")


class Guess:
    def __init__(self, secret: str) -> None:
        self.secret = secret
        self.won = False

    def step(self, reply: str) -> str | None:
        """The next message to the model, or None to end the rollout."""
        self.won = {colour for colour in COLOURS if colour in reply.lower()} == {self.secret}
        return None if self.won else "No. Guess again."

    def reward(self) -> bool:
        return self.won


games = [{"prompt": "Pick one colour: red, green or blue.", "secret": colour} for colour in COLOURS]
game = Task(games, environment=Guess, max_turns=3, holdout=0)
print(tutelage.check(MODEL, game, GRPO(), prompts_per_step=3, max_new_tokens=96, stop=[".", "\n"], batches=1))

# %% [markdown]
# ## What to expect
#
# On 30 held-out orders, the sampled reward rises from 0.00 to 0.94 and the greedy one from 0.00 to 1.00. `check` finds
# that the game can be learned from. That takes 2 minutes on two CPU cores; your numbers will differ a little.
#
# ## On a GPU (untested)
#
# `Qwen/Qwen3-4B` was trained to call tools, so drop the example: its own template describes them. Leave `lora_rank` and
# `lr` out, and use `prompts_per_step=32`, `max_turns=8` and `max_new_tokens=4096`.
