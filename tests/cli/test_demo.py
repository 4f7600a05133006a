"""The demo's strict task. tests/test_real_model.py shows that the real model learns."""

import json
from functools import partial

import pytest

from tutelage import demo
from tutelage.cli.main import main


def test_only_the_bare_city_gets_the_whole_reward():
    replies = ["Oslo", " Oslo.\n", "Peru", "Lima", "To Oslo", "Oslo Lima", "It is Oslo", "Ada ships to Oslo.", ""]
    scores = [demo.only_the_city(reply, "Oslo").value for reply in replies]
    assert scores == pytest.approx([1, 1, 1 / 4, 0, 1 / 2, 0, 1 / 3, 0, 0])


@pytest.mark.parametrize("method", ["auto", "grpo+sdpo"])
def test_it_shows_answers_before_and_after(model_folder, tmp_path, monkeypatch, capsys, method):
    monkeypatch.setattr(demo, "MODEL", str(model_folder))
    monkeypatch.setitem(demo.STRICT_BATCHES[method], "steps", 1)
    for name in ("strict_task", "graded_task"):
        monkeypatch.setattr(demo, name, partial(getattr(demo, name), holdout=4))
    main(["demo", "--method", method, "--out", str(tmp_path)])
    lines = [json.loads(line) for line in (tmp_path / "evaluations.jsonl").read_text().splitlines()]
    shown = capsys.readouterr().out.splitlines()
    before, after = (line["completions"][0].replace("\n", "\\n") for line in (lines[0], lines[4]))
    assert shown[:3] == [lines[0]["prompt"], f"  before   {before}", f"  after    {after}"]
    assert shown[10] == "Mean reward on 4 held-out prompts"
