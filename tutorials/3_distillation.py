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
# # On-policy distillation on maths
#
# A reward gives one number for a whole answer. A teacher grades every token. In on-policy distillation the student
# writes the answers and the teacher only reads them, so the student is corrected where it really goes wrong.
#
# Run it with `python3 tutorials/run.py 3`.
#
# ## The loss
#
# At each position of a sample, the student has a distribution p over the next token, and the teacher has q. The loss is
# the reverse KL,
#
# $$\mathrm{KL}(\text{student} \,\|\, \text{teacher}) = \mathbb{E}_{x \sim p}[\log p(x) - \log q(x)],$$
#
# an expectation over the student's own samples. It is large where the student does what the teacher would not. It is
# small if the student picks one of the teacher's several ways and ignores the others, which suits a student too small
# for them all.
#
# ## The teacher
#
# By default it is loaded beside the student, and the expectation is summed exactly over the vocabulary. A teacher that
# is too large for that can run on a server, which returns log q of the sampled token alone: an unbiased estimate of the
# same loss. To try it, start one and name it:
#
# ```sh
# vllm serve HuggingFaceTB/SmolLM2-360M-Instruct --port 8000
# TEACHER=http://localhost:8000 python3 tutorials/run.py 3
# ```

# %%
import os

from openai import OpenAI

import tutelage
from tutelage import GRPO, OPD, Task

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOCAL_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
teacher = os.environ.get("TEACHER", LOCAL_TEACHER)

# %% [markdown]
# ## The data
#
# Small sums, which fit two cores. The built-in reward `number` compares the reply's final number with `answer`.

# %%
rows = [
    {"prompt": f"What is {a} {word} {b}? Answer in one line.", "answer": result}
    for a in range(2, 20)
    for b in range(2, 10)
    for word, result in (("plus", a + b), ("times", a * b))
]
task = Task(rows, "number", holdout=60)
lengths = {"max_new_tokens": 16, "eval_samples": 2}

# %% [markdown]
# ## Before
#
# The student can gain only where the teacher is better. Both get the same held-out prompts and random numbers.

# %%
print(tutelage.evaluate([STUDENT, LOCAL_TEACHER], task, **lengths))

# %% [markdown]
# ## Train from reward and teacher
#
# Both signals learn from the same samples. The teacher still has something to say when a whole group is wrong, and the
# reward corrects the teacher's own mistakes.

# %%
run = tutelage.train(
    STUDENT,
    task,
    [GRPO(), OPD(teacher, weight=1.0)],
    steps=20,
    prompts_per_step=6,
    group_size=4,
    lora_rank=0,
    lr=3e-5,
    out="runs/tutorial-3",
    **lengths,
)
print(run)

# %% [markdown]
# ## After
#
# `evaluate` compares each model with the first, prompt by prompt.

# %%
print(tutelage.evaluate([STUDENT, run], task, **lengths))

# %% [markdown]
# ## Use the result
#
# `serve` offers the student on an OpenAI-style endpoint, so any client can ask it. In a terminal,
# `tutelage serve runs/tutorial-3` does the same until Ctrl-C.

# %%
question = task.heldout[0].prompt
with tutelage.serve(run) as endpoint:
    client = OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = [{"role": "user", "content": question}]
    reply = client.chat.completions.create(model=endpoint.model, messages=messages, temperature=0, max_tokens=16)
print(question, reply.choices[0].message.content, sep="\n")

# %% [markdown]
# ## What to expect
#
# With the local teacher, on 60 held-out sums, the student's sampled accuracy rises from 0.18 to 0.74 and its greedy
# accuracy from 0.63 to 0.85. The teacher has 0.68 and 1.00. So much of the gain is sharpening, which is why both are
# reported. The served student answers "19 + 8 = 27". That takes 3 minutes on two CPU cores; your numbers will differ a
# little.
#
# ## On GPUs (untested)
#
# Qwen3-4B learns from Qwen3-8B on dapo-math-17k, with one card for each. The reward needs `pip install '.[math]'`.
#
# ```sh
# CUDA_VISIBLE_DEVICES=1 vllm serve Qwen/Qwen3-8B --port 8000 &
# CUDA_VISIBLE_DEVICES=0 tutelage train --model Qwen/Qwen3-4B --data zhuzilin/dapo-math-17k \
#     --reward math --answer-column label --method grpo+opd --teacher http://localhost:8000 \
#     --prompts-per-step 16 --group-size 4 --max-new-tokens 8192 --activation-checkpointing \
#     --steps 100 --holdout 200 --out runs/qwen
# ```
#
# For a local teacher on the second card, use `--teacher Qwen/Qwen3-8B --opd.device cuda:1` instead.
