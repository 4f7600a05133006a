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
# Here SmolLM2 learns from GPT-2, without a reward. GPT-2 is small enough for a CPU, but it is the weaker model: the run
# shows that the student follows its teacher, not that it improves.
#
# Run it with `python3 tutorials/run.py 4`.
#
# ## Two ways to split a text

# %%
from transformers import AutoTokenizer

import tutelage
from tutelage import OPD, Task

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "openai-community/gpt2"

for name in (STUDENT, TEACHER):
    print(AutoTokenizer.from_pretrained(name).tokenize("Cleo ships 1200 crates to Oslo."))

# %% [markdown]
# Tutelage cuts the sampled text wherever both tokenizations have a boundary, counted in UTF-8 bytes. In each such span
# it sums the student's log-probs and the teacher's. Their difference takes the place of one token's log-ratio,
# for every student token in the span. Where both split alike, that is ordinary distillation on the sampled token.
#
# The teacher reads the prompt in its own chat template. GPT-2 has none and reads raw text. The two stop tokens are
# mapped to each other.
#
# ## Train
#
# Nothing needs switching on. Without a reward, the verdict is the divergence from the teacher on held-out prompts, in
# nats for each token, and lower is better.

# %%
things = "sea moon city forest library market river winter garden train bridge kitchen".split()  # noqa: SIM905
openings = ["Tell me about the {}.", "What do you think of the {}?", "Describe the {}.", "Why visit the {}?"]
rows = [{"prompt": opening.format(thing)} for thing in things for opening in openings]
aligned = []
run = tutelage.train(
    STUDENT,
    Task(rows, holdout=16),
    OPD(TEACHER),
    steps=12,
    prompts_per_step=4,
    group_size=2,
    max_new_tokens=16,
    lr=5e-4,
    eval_samples=2,
    out="runs/tutorial-4",
    callback=lambda metrics: aligned.append(metrics["opd/aligned"]),
)
print(run)
print("The share of tokens that could be aligned, by step:", [round(share, 2) for share in aligned])

# %% [markdown]
# ## What to expect
#
# Every trained token is aligned. On the 16 held-out prompts the divergence of sampled answers falls from 1.77 to 1.05
# nats for each token (95% interval of the change -0.98 to -0.47). That takes a little over a minute on two CPU cores;
# your numbers will differ a little.
#
# ## On a GPU (untested)
#
# Take `meta-llama/Llama-3.2-3B-Instruct` as the student and `Qwen/Qwen3-8B` as the teacher, local or served. Leave
# `lr` out, and use `prompts_per_step=32` and `max_new_tokens=1024`.
