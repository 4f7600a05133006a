"""What is taken from a run folder."""

import json

import pytest

from tests.report import folders
from tutelage.report import run
from tutelage.report.logs import encode


def read(folder, steps=None, **room):
    return run.read(folder, run.Room(**room), steps)


def keys(groups):
    return [(group["step"], group["group"]) for group in groups]


def test_a_half_written_last_line_is_not_there_yet(folder):
    whole = read(folder)
    for name in ("metrics", "rollouts", "evaluations"):
        with (folder / f"{name}.jsonl").open("a") as file:
            file.write('{"step": 5, "group": 0, "rew')
    assert read(folder) == whole


def test_damaged_lines_are_left_out_and_counted(folder):
    whole = read(folder)
    path = folder / "rollouts.jsonl"
    path.write_bytes(b'[1]\n\n{"step": 1, "group": 0, oops\n\xff\xfe\xfd\n{"step": "one"}\n' + path.read_bytes())
    damaged = read(folder)
    assert damaged["rollouts"] == whole["rollouts"]
    assert damaged["notes"] == ["Left out 4 line(s) of rollouts.jsonl that are not JSON objects with a step."]


def test_the_quick_index_agrees_with_parsing_every_line(folder):
    quick = read(folder)
    # Another order of keys, and lines of different groups interleaved, as several ranks might write them.
    records = sorted(folders.lines(folder, "rollouts"), key=lambda record: record["tokens"][0][-1])
    text = "\r\n".join(json.dumps(record, sort_keys=False, separators=(",", ":")) for record in records)
    (folder / "rollouts.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert read(folder) == quick
    assert quick["rollouts"]["logged"] == 32


def test_values_that_are_no_finite_numbers_are_gaps(folder):
    lines = [
        '{"step": 1, "loss": NaN, "word": "a"}',
        '{"step": 2, "loss": 1e999}',
        '{"step": 3, "loss": 0.5, "new": 2}',
    ]
    (folder / "metrics.jsonl").write_text("\n".join(lines))
    columns = [["loss", [None, None, 0.5]], ["new", [None, None, 2]]]
    assert read(folder)["metrics"] == {"steps": [1, 2, 3], "columns": columns}


def test_thinning_takes_whole_groups_from_every_step_in_turn(tmp_path):
    folder = folders.make(tmp_path / "run", steps=9, groups=3)
    everything = read(folder)["rollouts"]["groups"]
    tokens = sum(len(encode(group.pop("details"))) for group in everything)
    thinned = read(folder, text=len(encode(everything)) // 2, tokens=tokens // 11)["rollouts"]
    groups = thinned["groups"]
    assert thinned["logged"] == 108
    assert [step for step, group in keys(groups) if group == 0] == list(range(1, 10))
    assert sorted({group for _, group in keys(groups)}) == [0, 1]
    assert keys(group for group in groups if group.pop("details", None)) == [(1, 0), (5, 0), (9, 0)]
    assert all(group in everything for group in groups)


def test_rollouts_read_without_their_tokens_keep_all_their_text(folder):
    lookalike = '{"logprobs": [-1.5, null], "push": [1e-05]} \\"push": [2]'
    records = folders.lines(folder, "rollouts")
    folders.write(folder, "rollouts", [r | {"completion": lookalike, "feedback": ": [1]"} for r in records])
    whole, bare = (read(folder, **room)["rollouts"]["groups"] for room in ({}, {"tokens": 0}))
    assert all(group.pop("details") for group in whole)
    assert bare == whole and bare[0]["rows"][0][:2] == [lookalike, ": [1]"]


def test_a_range_of_steps_gets_all_the_room(folder):
    room = 2 * len(encode(read(folder)["rollouts"]["groups"][0]["details"]))
    groups = read(folder, (3, 3), tokens=room)["rollouts"]["groups"]
    assert keys(group for group in groups if "details" in group) == keys(groups) == [(3, 0), (3, 1)]


def test_thinned_answers_leave_the_verdict_and_the_curves_whole(folder):
    (folder / "summary.json").unlink()
    whole, thinned = read(folder), read(folder, answers=1000)
    assert (thinned["verdict"], thinned["heldout"]) == (whole["verdict"], whole["heldout"])
    first, _, last = whole["answers"]["evaluations"]
    assert thinned["answers"] == {"every": 3, "evaluations": [e | {"rows": e["rows"][::3]} for e in (first, last)]}


def test_an_unfinished_run_is_judged_on_its_latest_whole_evaluation(folder):
    (folder / "summary.json").unlink()
    folders.write(folder, "evaluations", folders.lines(folder, "evaluations")[:-3])
    live = read(folder)
    assert (live["finished"], live["verdictStep"], live["heldout"]["steps"]) == (False, 2, [0, 2])
    assert live["verdict"]["sampled"]["after"] == pytest.approx(0.4)
    assert live["verdict"]["greedy"]["change"] == pytest.approx(-0.2)


def test_the_summary_of_an_earlier_end_does_not_finish_an_extended_run(folder):
    assert read(folder)["finished"]
    (folder / "run.json").write_text(json.dumps({"format": 1, "settings": {"steps": 5}}))
    assert not read(folder)["finished"]
    folders.write(folder, "metrics", [{"step": step} for step in range(1, 6)])
    assert not read(folder)["finished"]  # Its last evaluation is still to come.
