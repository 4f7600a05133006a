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
# # Self-distillation from feedback
#
# A reward says that an answer was wrong. A checker often knows why, and a model that reads the reason can often do
# better. SDPO makes use of that: the teacher is the model itself with the feedback in its prompt, and the student,
# which never sees the feedback, learns to predict what that teacher predicts.
#
# Run it with `python3 tutorials/run.py 2`.
#
# ## A task on which nothing succeeds
#
# The model must reply with the bare name of a city. It always writes a sentence instead.

# %%
import json

import tutelage
from tutelage import GRPO, SDPO, Score, Task, demo

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
rows = demo.orders()
settings = {"prompts_per_step": 4, "group_size": 6, "max_new_tokens": 8, "lora_rank": 0, "lr": 3e-5, "eval_samples": 2}
print(rows[0])


def bare_city(completion: str, city: str) -> bool:
    return completion.strip() == city


# %% [markdown]
# With this reward, every group ties at 0, so GRPO has no direction. SDPO could show the teacher a sibling that
# succeeded, but there is none. Such a batch is ordinary: its loss is exactly 0, no weight moves, and after three of
# them the run says what to change.

# %%
silent = Task(rows, bare_city, holdout=0)
tutelage.train(MODEL, silent, [GRPO(), SDPO()], steps=3, out="runs/tutorial-2/silent", **settings)

# %% [markdown]
# ## With feedback
#
# A `Score` carries text beside the value. It is about this very attempt, so it can be a compiler's error or a failing
# test; the built-in rewards all write some.


# %%
def bare_city_with_feedback(completion: str, city: str) -> Score:
    return Score(bare_city(completion, city), feedback=city)


task = Task(rows, bare_city_with_feedback, holdout=60)

# %% [markdown]
# The student can learn only what the teacher does better, and for a model this small that hangs on the wording.
# `check` samples with the hint and without it, so try wordings there before you train. A small gain needs more prompts
# to show than its usual two batches have.

# %%
section = "A: {text}\n\nCopy A."
sdpo = SDPO(template="Q: {question}\n{hint}", feedback_template=section, sibling_template=section, ema_rate=0.2)
print(tutelage.check(MODEL, task, sdpo, batches=4, steps=16, **settings))

# %% [markdown]
# This teacher succeeds now and then, which is enough. SDPO brings the first successes, and from then on GRPO beside it
# has groups that no longer tie.

# %%
run = tutelage.train(MODEL, task, [sdpo, GRPO()], steps=16, out="runs/tutorial-2/feedback", **settings)
print(run)

# %% [markdown]
# The run folder records what the teacher read before each completion.

# %%
first = json.loads((run.folder / "rollouts.jsonl").read_text().splitlines()[0])
print(first["hint_prompt"], "|", first["completion"])

# %% [markdown]
# ## What to expect
#
# The first run learns nothing, and says so. In the second, on 60 held-out prompts, sampled accuracy rises from 0.00 to
# 0.88 and greedy from 0.00 to 0.95. That takes 2 minutes on two CPU cores; your numbers will differ a little.
#
# ## On a GPU (untested)
#
# Larger models make far better use of a hint, and need no such care with its wording. Take `Qwen/Qwen3-8B` on
# programming problems with `reward="code"`, whose feedback is the failing test. The authors' settings for code are
# `SDPO(top_k=20, alpha=1, ema_rate=0.01)`, with 32 prompts of 8 samples in each batch.
