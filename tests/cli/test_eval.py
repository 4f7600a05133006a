import json

import pytest

from tests import tiny
from tests.cli.commands import refusal, run, write_rows


@pytest.fixture
def project(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", tiny.ROWS)
    (tmp_path / "reward.py").write_text("def reward(completion):\n    return len(completion) % 2\n")
    (tmp_path / "task.toml").write_text(
        f'model = "{model_folder}"\ndata = "rows.jsonl"\nreward = ["reward.py:reward"]\nout = "run"\nholdout = 5\n'
        "steps = 1\nlr = 0.05\nprompts-per-step = 2\nmax-new-tokens = 8\nseed = 3\n[grpo]\nbeta = 0.1\n"
    )


def test_the_config_that_trained_gives_the_runs_own_verdict(project, model_folder, tmp_path, capsys):
    run(capsys, "train --config task.toml")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    result = json.loads(run(capsys, f"eval --config task.toml --model {model_folder} run --json"))
    compared = result["models"][1]["differences"]["mean"]
    assert compared == {name: summary[name] for name in ("before", "after", "change", "interval", "prompts")}
    table = run(capsys, f"eval --config task.toml --model {model_folder} run/checkpoints/step-1 --pass-at 2")
    assert "5 held-out prompts" in table and "pass@2" in table
    assert "{:+.3f} to {:+.3f}".format(*summary["interval"]) in table


def test_flags_alone_score_every_row(project, model_folder, capsys):
    line = f"eval --model {model_folder} --data rows.jsonl --reward exact --holdout 0 --max-new-tokens 2"
    assert "12 prompts (every row), each with 3 sampled" in run(capsys, f"{line} --eval-samples 3")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data rows.jsonl", "--model and --data"),
        ("--config task.toml --pass-at 9", "--eval-samples"),
        ("--config task.toml --model ./a/b/nowhere", "Cannot load the model"),
        ("--config typo.toml", "Did you mean temperature"),
    ],
)
def test_mistakes_end_with_a_message(project, tmp_path, capsys, flags, words):
    (tmp_path / "typo.toml").write_text("temprature = 1")  # codespell:ignore
    assert words in refusal(capsys, f"eval {flags}")
