"""When Auto only imitates."""

from itertools import cycle

import pytest

from tests import tiny
from tests.api.runs import essence, log, train
from tests.rollout.scripted import answer_with
from tests.signals.test_sft import ids
from tutelage import Auto, Sample

ROWS = [{"prompt": f"{number}?", "shown": "ok"} for number in range(9)]
SCORES = {"ok": 1.0, "yes": 1.0, "so": 0.5, "hm": None}
RAMBLING = "no " * 99


def scripted(monkeypatch, replies, **options):
    """A trainer whose model gives these replies over and over, and the limit of each of its requests."""
    upcoming = cycle(replies)
    limits = []

    def sample_for(request):
        limits.append(request.max_new_tokens)
        written = [*ids(next(upcoming)), tiny.EOS][: request.max_new_tokens]
        count = len(written)
        return Sample(written, [-4.0] * count, [1] * count, [0.5] * count, truncated=written[-1] != tiny.EOS)

    task = tiny.task(lambda completion: SCORES.get(completion, 0.0), ROWS, demonstration_column="shown")
    made = tiny.trainer(Auto(), on=task, prompt_history=False, **{"prompts_per_step": 4} | options)
    answer_with(monkeypatch, sample_for)
    return made, limits


def batches_before_one_is_sampled(made):
    return next(count for count in range(99) if made.sample().sampled)


@pytest.mark.parametrize(
    ("replies", "pause"),
    [
        pytest.param(["no"], 16, id="all fail"),
        pytest.param(["no", *["ok"] * 15], 16, id="only the demonstration succeeds"),
        pytest.param(["no"] * 4 + ["ok"] * 9 + ["yes"] * 3, 16, id="mostly the demonstration succeeds"),
        pytest.param(["no"] * 4 + ["ok"] * 8 + ["yes"] * 4, 2, id="a third of the successes are another reply"),
        pytest.param(["ok"], 0, id="none fails"),
        pytest.param(["hm", *["ok"] * 15], 0, id="one has no score"),
        pytest.param(["no"] * 4 + ["yes"] * 4, 4, id="half fail, and another reply succeeds"),
        pytest.param(["no"] * 12 + ["yes"] * 4, 6, id="more fail"),
        pytest.param(["no"] * 15 + ["so"], 8, id="all fail, but one gets partial credit"),
        pytest.param(["no", "yes"], 0, id="the reward teaches every group"),
    ],
)
def test_sampling_pauses_while_the_reward_adds_little_to_the_demonstrations(monkeypatch, replies, pause):
    made, _ = scripted(monkeypatch, replies)
    assert made.sample().sampled
    assert batches_before_one_is_sampled(made) == pause


@pytest.mark.parametrize(("groups", "pause"), [(1, 4), (8, 32), (9, 32)])
def test_a_long_pause_rests_on_several_groups(monkeypatch, groups, pause):
    made, _ = scripted(monkeypatch, ["no"], prompts_per_step=groups, group_size=2)
    assert made.sample().sampled
    assert batches_before_one_is_sampled(made) == pause


def test_a_run_resumes_within_its_first_pause(model_folder, tmp_path):
    task = tiny.task(lambda completion: 0.0, ROWS, demonstration_column="shown")
    options = {"prompts_per_step": 4, "group_size": 8, "max_new_tokens": 8}
    train(model_folder, tmp_path / "whole", task, Auto(), steps=3, **options)
    for steps in (1, 3):
        train(model_folder, tmp_path / "cut", task, Auto(), steps=steps, **options)
    assert [line["sampled_tokens"] for line in log(tmp_path / "cut")] == [0, 0, 0]
    assert essence(tmp_path / "cut") == essence(tmp_path / "whole")


def test_one_failed_group_among_many_does_not_pause_a_reward_that_teaches(monkeypatch):
    made, _ = scripted(monkeypatch, ["no"] * 4 + ["yes"] * 16, prompts_per_step=5)
    assert made.update(made.sample())["auto/route_demonstration"] == 0.2
    assert batches_before_one_is_sampled(made) == 0


@pytest.mark.parametrize(
    ("replies", "pause"),
    [
        pytest.param(["no"], 32, id="all fail"),
        pytest.param([RAMBLING, "no"], 8, id="half run on"),
        pytest.param([RAMBLING, "no", "no"], 32, id="a third run on"),
        pytest.param(["no"] * 15 + ["hm"], 0, id="one has no score"),
        pytest.param(["<think>" + RAMBLING], 0, id="cut off while reasoning"),
        pytest.param(["no", "ok"], 0, id="half succeed"),
        pytest.param(["no", "so"], 0, id="partial credit"),
    ],
)
def test_a_few_short_answers_decide_whether_a_run_begins_by_imitating(monkeypatch, replies, pause):
    made, limits = scripted(monkeypatch, replies, max_new_tokens=100)
    assert batches_before_one_is_sampled(made) == pause
    assert limits[:17] == [2 * len(["o", "k", "</s>"]) + 16] * 16 + [100]


@pytest.mark.parametrize(("group_size", "trial_answers"), [(8, 16), (7, 0)])
def test_there_is_no_trial_unless_a_batch_costs_twice_as_much(monkeypatch, group_size, trial_answers):
    made, limits = scripted(monkeypatch, ["no"], group_size=group_size)
    made.calibrate()
    assert limits == [made.options.max_new_tokens] * trial_answers
