# /// script
# requires-python = "==3.11.*"
# dependencies = [
#     "accelerate==1.16.0",
#     "peft==0.22.0",
#     "pillow==13.0.0",
#     "safetensors==0.8.0",
#     "tokenizers==0.23.3",
#     "torch==2.13.0",
#     "transformers==5.27.1",
# ]
# ///

# %% [markdown]
# # Learning from pictures
#
# A vision model is trained like any other. Name the column that holds the pictures, and every method shows them to it.
#
# Here a model of 256M weights learns to count the dots on a card. All prompts have the same words, so the answer is in
# the picture alone.
#
# Run it with `python3 tutorials/run.py 7`.
#
# ## The task
#
# We draw the cards, and list them in a table. A path in it starts at the table's folder.

# %%
import csv
import itertools
import random
from pathlib import Path

from PIL import Image, ImageDraw
from transformers import AutoProcessor

import tutelage
from tutelage import GRPO, Task

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
OUT = Path("runs/tutorial-7")
(OUT / "cards").mkdir(parents=True, exist_ok=True)

COLOURS = ["red", "green", "blue", "black", "orange", "purple"]
PLACES = list(itertools.product([48, 128, 208], repeat=2))
generator = random.Random(0)


def card(dots: int) -> Image.Image:
    image = Image.new("RGB", (256, 256), "white")
    for place in generator.sample(PLACES, dots):
        ImageDraw.Draw(image).circle(place, generator.randint(22, 32), fill=generator.choice(COLOURS))
    return image


with (OUT / "cards.csv").open("w", newline="") as file:
    table = csv.writer(file)
    table.writerow(["Card", "Dots"])
    for number in range(120):
        dots = 1 + number % 4
        card(dots).save(OUT / "cards" / f"{number}.png")
        table.writerow([f"cards/{number}.png", dots])

task = Task(
    OUT / "cards.csv",
    "number",
    image_column="card",
    answer_column="dots",
    prompt_template="How many dots are there?",
    holdout=32,
)

# %% [markdown]
# ## What the model is shown
#
# A model's processor decides how large a picture is, and how many tokens it becomes. SmolVLM's would enlarge each card
# to 17 tiles of 512 pixels, for over 1,000 tokens. Our cards need one tile of 256 pixels, which makes 16. A processor
# can stand where a tokenizer does, and is saved with the result.

# %%
size = {"longest_edge": 256}
processor = AutoProcessor.from_pretrained(
    MODEL, do_image_splitting=False, size=size, max_image_size=size, image_seq_len=16
)

# %% [markdown]
# ## Train
#
# The vision tower stays frozen. It encodes a card once, for all of its samples and for the training pass.

# %%
run = tutelage.train(
    MODEL,
    task,
    GRPO(),
    tokenizer=processor,
    steps=12,
    prompts_per_step=4,
    group_size=8,
    max_new_tokens=8,
    lr=3e-4,
    out=OUT / "run",
)
print(run)

# %% [markdown]
# ## What to expect
#
# On 32 held-out cards, sampled accuracy rises from 0.02 to 0.63: a gain of 0.61, with a 95% interval from 0.46 to 0.76.
# A model that did not look at the cards would reach about 0.25. That takes 2 minutes on two CPU cores; your numbers
# will differ a little.
#
# `tutelage view runs/tutorial-7/run` shows each rollout beside its card.
#
# ## On a GPU (untested)
#
# Take `Qwen/Qwen3-VL-4B-Instruct`, and leave `tokenizer` and `lr` out. For pictures unlike any that the model has seen,
# add `train_vision=True`.
