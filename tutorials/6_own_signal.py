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
# # Writing your own signal
#
# The trainer knows no method. A signal looks at the rollouts of an update and returns terms of the loss, and gets the
# prefix tree, the engines, checkpoints and the report for free.
#
# We write rejection sampling: imitate the samples that succeeded, and ignore the rest.
#
# Run it with `python3 tutorials/run.py 6`.
#
# ## The signal
#
# A `Term` has a weight for each rollout and a function that gives a loss for each token. The loss of the update is the
# sum of weight times loss over all tokens. The weights hold the denominator, so it is counted once, on the whole
# update, and no split into micro-batches or ranks can change it. A rollout with weight 0 costs nothing.

# %%
from dataclasses import dataclass

import torch

import tutelage
from tutelage import Signal, Term, Tokens, Trainer, Update, demo

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Imitate(Signal):
    """The mean negative log-likelihood of the tokens of successful samples."""

    threshold: float = 1.0
    weight: float = 1.0

    def check(self, setup) -> None:
        if not setup.task.reward_names:
            raise tutelage.UsageError("Imitate needs a reward.")

    def annotate(self, update: Update) -> list[Term]:
        kept = [rollout.reward is not None and rollout.reward >= self.threshold for rollout in update.rollouts]
        return [Term(update.weights("token", counted=kept), self.loss, metrics={"kept": sum(kept) / len(kept)})]

    def loss(self, tokens: Tokens) -> torch.Tensor:
        tokens.log("surprise", -tokens.logprobs)  # Becomes the metric imitate/surprise.
        tokens.mark("push", 1 - tokens.logprobs.exp())  # Colours the token in the report.
        return -tokens.logprobs


# %% [markdown]
# `loss` sees a chunk of tokens from any rollouts, so it must treat each token on its own. `tokens.spread` turns a value
# for each rollout into one for each token, and `tokens.student.distribution` has all log-probs. `loss` runs
# after every signal has seen the update, so hand it any data of that update through a closure or a `partial`.
#
# ## Check it
#
# Compare the loss with the plainest computation that you can write: the model's own, one sequence at a time.

# %%
settings = {"prompts_per_step": 4, "group_size": 8, "max_new_tokens": 12, "lora_rank": 0, "lr": 3e-5}
trainer = Trainer(MODEL, demo.task(), Imitate(), precision="float32", **settings)
batch = trainer.sample()
batch.rollouts[0].reward = 1.0  # So that there is something to compare.

total = 0
count = 0
successes = [rollout for rollout in batch.rollouts if rollout.reward == 1]
for rollout in successes:
    ids = torch.tensor([rollout.prompt_ids + rollout.completion_ids], device=trainer.policy.device)
    labels = ids.clone()
    labels[:, : len(rollout.prompt_ids)] = -100
    total += trainer.policy.model(input_ids=ids, labels=labels).loss.item() * rollout.length
    count += rollout.length

loss = trainer.backward(batch)["loss"]
print(loss, total / count)
assert abs(loss - total / count) < 1e-4 * loss
del trainer

# %% [markdown]
# ## Train
#
# It mixes with the built-in signals as any other does: `[Imitate(weight=0.5), GRPO()]`.

# %%
task = demo.task(holdout=60)
run = tutelage.train(MODEL, task, Imitate(), steps=15, eval_samples=2, out="runs/tutorial-6", **settings)
print(run)

# %% [markdown]
# ## What to expect
#
# The two losses agree to six digits. On 60 held-out prompts, sampled accuracy rises from 0.22 to 0.98 and greedy from
# 0.73 to 1.00. That takes a little over a minute on two CPU cores; your numbers will differ a little.
#
# ## More that a signal can do
#
# | To | Write |
# |---|---|
# | Load or copy weights once | `start(policy)` |
# | Read a `Teacher`, which may be your own | `Term(..., teacher=...)`, and then `tokens.teacher` |
# | Log a value for each rollout | `update.record(key, values)` |
# | Keep tensors in checkpoints | `state()` |
# | Act after each batch | `finish_batch()` |
# | Say why a step taught nothing | `advise(metrics)` |
# | Add findings to `tutelage.check` | `diagnose(metrics, comparison)` |
#
# ## On a GPU (untested)
#
# The class stays as it is. Take a model such as `Qwen/Qwen3-4B`, and leave `lora_rank` and `lr` out. For several GPUs,
# start the training cell with `torchrun`.
