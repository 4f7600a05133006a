"""The benchmarks of methods: the published rivals follow their formulas, and the scripts run."""

import csv
import json
import re

import pytest

import tutelage
from benchmarks import banking77, banking77_recipe, method_tasks, methods
from benchmarks.rivals import RLSD, SRPO
from tests import plain, tiny
from tutelage.rewards.types import Attempt


@pytest.mark.parametrize("kind", [SRPO, RLSD])
def test_a_rival_has_the_gradient_of_its_formula(kind):
    section = "A: {text}\n\nCopy A."
    worded = kind(template="Q: {question}\n{hint}", feedback_template=section, sibling_template=section)
    made = tiny.trainer(worded)
    batch = made.sample()
    advantages = plain.advantages(batch.groups, "group")

    def token_losses(rollout):
        ids = rollout.completion_ids
        student = plain.distribution(made.policy.model, rollout.prompt_ids, ids)
        logprobs = plain.at(student, ids)
        advantage = advantages[rollout]
        hinted_prompt = rollout.annotations["hint_prompt_ids"]
        if hinted_prompt is None or (kind is SRPO and rollout.reward == 1):
            return -advantage * logprobs
        teacher = plain.distribution(tiny.model(), hinted_prompt, ids).detach()
        if kind is SRPO:
            return plain.token_divergence(worded, student, teacher, rollout)
        ratio = (plain.at(teacher, ids) - logprobs.detach()).exp()
        scale = (ratio if advantage > 0 else 1 / ratio).clamp(0.8, 1.2)
        return -advantage * (1 + scale) / 2 * logprobs

    plain.assert_matches(made, batch, lambda: plain.aggregate(list(map(token_losses, batch.rollouts)), "token", 8))


def test_banking77_reports_on_test_rows_and_never_trains_on_them(model_folder, tmp_path, capsys):
    for name in ("train", "test"):
        with (tmp_path / f"{name}.csv").open("w", newline="") as file:
            rows = [[f"{name} message {index}", f"intent_{index:02}"] for index in range(77)]
            csv.writer(file).writerows([["text", "category"], *rows])
    task = banking77.intents_task(tmp_path, 10, 1, "exact", test_rows=2)
    assert [example.row["category"] for example in task.train] == [f"intent_{n:02}" for n in range(1, 77, 8)]
    assert [example.prompt.split()[0] for example in task.heldout] == ["test"] * 2

    banking77.main(tmp_path, intent_sets=(1,), seeds=1, max_minutes=1e-4, test_rows=2, model=str(model_folder))
    assert "| 10, set 1 | auto | 0 | can learn | 1 |" in capsys.readouterr().out

    banking77_recipe.main(tmp_path, out=tmp_path / "run", max_minutes=1e-4, test_rows=2, model=str(model_folder))
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["ended_by"] == "max_minutes"


def test_methods_are_compared_with_the_first_on_the_same_prompts(stand_ins, monkeypatch, capsys):
    monkeypatch.setattr(method_tasks, "HELD_OUT", 3)
    monkeypatch.setattr(method_tasks, "_ROWS", 12)
    methods.main(tasks=("dates",), methods=("sft", "trl-sft"), seconds=0, model=stand_ins[tutelage.demo.MODEL])
    printed = capsys.readouterr().out
    assert "| dates | sft | can learn | 1 |" in printed
    assert re.search(r"\| dates \| trl-sft \|  \| 1 \|.* \+0.00 \(-[.\d]+ to \+[.\d]+\) \|", printed)


@pytest.mark.parametrize(
    ("reply", "reward"), [("Hello NAME!", 1), ("NAME", 0), ("Hello you!", 0), ("NAME, it will be late once more.", 0)]
)
def test_a_message_must_be_brief_and_use_the_name(reply, reward):
    task = method_tasks.messages()
    example = task.train[0]
    text = reply.replace("NAME", example.row["name"])
    (verdict,) = task.score([Attempt(example, text, [{"role": "assistant", "content": text}])])
    assert verdict.reward == reward
