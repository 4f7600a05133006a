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
# # A teacher from another family
#
# The best teacher often has another tokenizer than the student. Their distributions are then over different things and
# cannot be compared. But both give a probability to the same text.
#
# Here GPT-2, which was never taught to answer questions, learns from SmolLM2-360M-Instruct. There is no reward.
#
# Run it with `python3 tutorials/run.py 4`.
#
# ## Two ways to split a text

# %%
from transformers import AutoTokenizer

import tutelage
from tutelage import OPD, Task, demo

STUDENT = "openai-community/gpt2"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"

for name in (STUDENT, TEACHER):
    print(AutoTokenizer.from_pretrained(name).tokenize("Cleo ships 1200 crates to Oslo."))

# %% [markdown]
# Tutelage cuts the sampled text wherever both tokenizations have a boundary, counted in UTF-8 bytes. In each such span
# it sums the student's log-probabilities and the teacher's. Their difference takes the place of one token's log-ratio,
# for every student token in the span. Where both split alike, that is ordinary distillation on the sampled token.
#
# The teacher reads the prompt in its own chat template. GPT-2 has none and reads raw text. The two stop tokens are
# mapped to each other, so the student also learns when to stop.
#
# ## Train
#
# Nothing needs switching on. Without a reward, the verdict is the divergence from the teacher on held-out prompts, in
# nats for each token, and lower is better.

# %%
rows = [{"prompt": row["prompt"] + '\nAnswer: "'} for row in demo.orders()]
aligned = []
run = tutelage.train(
    STUDENT,
    Task(rows, holdout=30),
    OPD(TEACHER),
    steps=16,
    prompts_per_step=4,
    group_size=4,
    max_new_tokens=5,
    lora_rank=0,
    lr=3e-5,
    eval_samples=2,
    out="runs/tutorial-4",
    callback=lambda metrics: aligned.append(metrics["opd/aligned"]),
)
print(run)
print("The share of tokens that could be aligned, by step:", [round(share, 2) for share in aligned])

# %% [markdown]
# ## What to expect
#
# RESULT
#
# ## On a GPU (untested)
#
# Take `meta-llama/Llama-3.2-3B-Instruct` as the student and `Qwen/Qwen3-8B` as the teacher, local or served. Leave
# `lora_rank` and `lr` out, and use `prompts_per_step=32` and `max_new_tokens=1024`.
