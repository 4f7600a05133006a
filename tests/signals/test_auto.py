"""Auto's routes, against the plain twins of the signals that they lead to."""

import pytest
import torch

from tests import plain, tiny
from tests.api.runs import essence, log, train
from tests.rollout.scripted import answer_with
from tests.signals.test_sft import ROWS, ids, plain_sft, text
from tutelage import GRPO, OPD, SDPO, Auto, Sample, Score, Trainer, UsageError

KINDS = ("differs", "fails", "solved")
MIXED = [row | {"kind": kind} for row, kind in zip(ROWS, (*KINDS, "differs"), strict=False)]


def by_kind(completion, kind):
    value = {"differs": tiny.checksum(completion), "fails": 0.0, "solved": 1.0}[kind]
    return Score(value, feedback=f"say {kind}")


def routes(batch):
    return {group[0].row["kind"]: {rollout.annotations["route"] for rollout in group} for group in batch.groups}


def failed(batch):
    return [group for group in batch.groups if group[0].row["kind"] == "fails"]


def mixed_trainer(signal, **task_options):
    return tiny.trainer(signal, on=tiny.task(by_kind, MIXED, **task_options), prompts_per_step=4)


def test_a_group_that_fails_gets_its_demonstration_and_one_that_differs_the_reward(notices):
    made = mixed_trainer(Auto(), demonstration_column="shown")
    batch = made.sample()
    model = made.policy.model
    metrics = plain.assert_matches(
        made, batch, lambda: plain.grpo(GRPO(), model, batch.groups, made.options) + plain_sft(model, failed(batch)) / 4
    )
    assert routes(batch) == {"differs": {"reward"}, "fails": {"demonstration"}, "solved": {"none"}}
    assert [metrics[f"auto/route_{route}"] for route in ("reward", "demonstration", "none")] == [0.5, 0.25, 0.25]
    made.sample()
    assert sum("imitates the column 'shown'" in notice for notice in notices) == 1


def test_without_a_demonstration_it_gets_the_teacher():
    made = mixed_trainer(Auto(tiny.model("qwen3", seed=1)))
    batch = made.sample()
    model = made.policy.model

    def plain_loss():
        def prompt_of(rollout):
            return rollout.prompt_ids if rollout.row["kind"] == "fails" else None

        teacher = tiny.model("qwen3", seed=1)
        taught = plain.distillation(
            OPD(teacher), model, teacher, prompt_of, batch.rollouts, made.options, weighted=False
        )
        return plain.grpo(GRPO(), model, batch.groups, made.options) + taught

    plain.assert_matches(made, batch, plain_loss)
    assert routes(batch) == {"differs": {"reward"}, "fails": {"teacher"}, "solved": {"none"}}


def says_yes(completion):
    return Score(completion == "yes", feedback="say yes")


def saying(word):
    reply = [*ids(word), tiny.EOS]
    return Sample(reply, [-4.0] * len(reply), [1] * len(reply), [0.5] * len(reply))


def assert_matches_reward_and_hints(made, batch):
    def prompt_of(rollout):
        return rollout.annotations["hint_prompt_ids"]

    def plain_loss():
        model = made.policy.model
        taught = plain.distillation(SDPO(), model, tiny.model(), prompt_of, batch.rollouts, made.options, weighted=True)
        return plain.grpo(GRPO(), model, batch.groups, made.options) + taught

    plain.assert_matches(made, batch, plain_loss)


def reader(monkeypatch, understands):
    """A model that is right only after a prompt that ends in these words. Returns the list of its requests."""
    requests = []

    def sample_for(request):
        requests.append(request)
        return saying("yes" if text(request.prompt).endswith(f"{understands}</s>a:") else "no")

    answer_with(monkeypatch, sample_for)
    return requests


@pytest.mark.parametrize("understands", ["say yes", "Now answer the question yourself."])
def test_a_hint_that_helps_is_used_in_the_wording_that_does(monkeypatch, notices, understands):
    made = tiny.trainer(Auto(), on=tiny.task(says_yes))
    reader(monkeypatch, understands)
    batch = made.sample()
    assert_matches_reward_and_hints(made, batch)
    for rollout in batch.rollouts:
        assert rollout.annotations["route"] == "hint"
        assert text(rollout.annotations["hint_prompt_ids"]).endswith(f"{understands}</s>a:")
    assert any("1.00 with the hint and 0.00 without" in notice for notice in notices)


def partial_reader(monkeypatch, passes_of_four, differing_groups=0):
    """In Auto's trial it passes now and then with the bare hint. In a batch, one sample of the first groups does."""

    def sample_for(request):
        _, step, slot, index = request.seed
        if step == 0:
            passes = text(request.prompt).endswith("say yes</s>a:") and (2 * slot + index) % 4 < passes_of_four
        else:
            passes = slot < differing_groups and index == 0
        return saying("yes" if passes else "no")

    answer_with(monkeypatch, sample_for)


@pytest.mark.parametrize(
    ("passes_of_four", "differing_groups", "hinted"),
    [(2, 2, 4), (1, 2, 0), (1, 1, 2)],
    ids=["strong", "weak", "starved"],
)
def test_a_weak_hint_is_used_only_while_the_reward_is_starved(monkeypatch, passes_of_four, differing_groups, hinted):
    made = tiny.trainer(Auto(), on=tiny.task(says_yes), prompts_per_step=8)
    partial_reader(monkeypatch, passes_of_four, differing_groups)
    batch = made.sample()
    assert_matches_reward_and_hints(made, batch)
    taken = [[rollout.annotations["route"] for rollout in group] for group in batch.groups]
    assert taken[:differing_groups] == [["reward"] * 4] * differing_groups
    assert taken[differing_groups:] == [["hint"] * hinted + ["none"] * (4 - hinted)] * (8 - differing_groups)


def test_groups_that_fail_without_a_hint_starve_the_reward_too(monkeypatch):
    made = tiny.trainer(Auto(), on=tiny.task(says_yes), prompts_per_step=8)
    partial_reader(monkeypatch, passes_of_four=1, differing_groups=1)
    batch = made.sample()
    for group in batch.groups[4:]:
        for rollout in group:
            rollout.feedback = None
    assert made.update(batch)["auto/route_hint"] == 3 * 2 / 32


@pytest.mark.parametrize(("passes_of_four", "is_used"), [(1, False), (2, True)], ids=["weak", "strong"])
def test_beside_demonstrations_only_a_strong_hint_is_used(monkeypatch, notices, passes_of_four, is_used):
    rows = [row | {"hint": "say yes"} for row in ROWS]
    made = tiny.trainer(Auto(hint_column="hint"), on=tiny.task(says_yes, rows, demonstration_column="shown"))
    partial_reader(monkeypatch, passes_of_four)
    assert made.step()["auto/route_hint"] == is_used
    assert bool(made.sample().sampled) == is_used
    assert any("too little beside demonstrations" in notice for notice in notices) != is_used


def test_a_hint_that_does_not_help_is_not_used(monkeypatch, notices):
    made = tiny.trainer(Auto(), on=tiny.task(says_yes))
    reader(monkeypatch, "nothing")
    metrics = made.step()
    assert metrics["auto/route_none"] == 1
    assert made.policy.version == 0
    assert any("No hint is used. It scored 0.00 with the hint" in notice for notice in notices)


@pytest.mark.parametrize(
    ("helped_rows", "rounds", "is_used"),
    [(12, 1, True), (0, 1, False), (1, 2, False)],
    ids=["a clear gain", "no gain", "a gain that may be chance"],
)
def test_a_hint_is_tried_a_second_time_only_if_its_gain_is_in_doubt(monkeypatch, helped_rows, rounds, is_used):
    helped = tuple(f"<s>u:{row['prompt']}" for row in ROWS[:helped_rows])
    requests = []

    def sample_for(request):
        requests.append(request)
        prompt = text(request.prompt)
        return saying("yes" if prompt.startswith(helped) and "say yes" in prompt else "no")

    made = tiny.trainer(Auto(), on=tiny.task(says_yes))
    answer_with(monkeypatch, sample_for)
    made.calibrate()
    assert len(requests) == len(ROWS) * (1 + rounds * 3 * 2)
    assert made.step()["auto/route_hint"] == is_used


@pytest.mark.parametrize(("failing_of_four", "tried", "compared"), [(4, 16, 16), (3, 16, 12), (1, 32, 8)])
def test_more_prompts_are_tried_for_a_hint_if_few_fail(monkeypatch, failing_of_four, tried, compared):
    seeds = []

    def sample_for(request):
        seeds.append(request.seed)
        _, _, slot, _ = request.seed
        return saying("no" if slot % 4 < failing_of_four else "yes")

    made = tiny.trainer(Auto(), on=tiny.task(says_yes, [{"prompt": f"{number}?"} for number in range(40)]))
    answer_with(monkeypatch, sample_for)
    made.calibrate()
    assert [index for *_, index in seeds].count(0) == tried
    assert len(seeds) == tried + compared * 3 * 2


def test_a_resumed_run_keeps_its_verdict_on_the_hint_and_does_not_measure_again(monkeypatch, model_folder, tmp_path):
    requests = reader(monkeypatch, "say yes")
    on = tiny.task(says_yes)
    train(model_folder, tmp_path / "whole", on, Auto(), steps=2)
    train(model_folder, tmp_path / "cut", on, Auto(), steps=1)
    requests.clear()
    train(model_folder, tmp_path / "cut", on, Auto(), steps=2)
    assert len(requests) == 2 * 3
    assert essence(tmp_path / "cut") == essence(tmp_path / "whole")


@pytest.mark.parametrize(("column", "route"), [(None, "none"), ("answer", "demonstration")])
def test_where_the_model_takes_turns_bare_answers_are_imitated_only_if_they_are_named(monkeypatch, column, route):
    class Silent:
        def step(self, reply):
            return None

    made = tiny.trainer(Auto(), on=tiny.task("exact", environment=Silent, demonstration_column=column))
    reader(monkeypatch, "nothing")
    assert made.step()[f"auto/route_{route}"] == 1


def test_without_a_reward_it_imitates_or_is_taught():
    imitating = tiny.trainer(Auto(), on=tiny.task(None, ROWS, demonstration_column="shown"))
    batch = imitating.sample()
    assert not batch.sampled
    plain.assert_matches(imitating, batch, lambda: plain_sft(imitating.policy.model, batch.groups))
    assert tiny.trainer(Auto(tiny.model(seed=1)), on=tiny.task(None)).step()["auto/route_teacher"] == 1
    assert tiny.trainer(Auto(hint_column="answer"), on=tiny.task(None)).step()["auto/route_hint"] == 1
    with pytest.raises(UsageError, match="nothing to learn from"):
        tiny.trainer(Auto(), on=tiny.task(None))


@pytest.mark.parametrize(
    ("options", "lr"), [({"lora_rank": 4}, 5e-4), ({"lora_rank": 0}, 5e-5), ({"lr": 0.25}, 0.25), ({"lr": 0.0}, 0.0)]
)
def test_it_chooses_the_learning_rate_unless_one_is_given(options, lr):
    assert tiny.trainer(Auto(), on=tiny.task("exact"), **options).step()["lr"] == lr


@pytest.mark.parametrize("failing_step", [3, 8])
def test_a_run_that_fails_between_sampling_and_learning_resumes_bit_for_bit(
    monkeypatch, model_folder, tmp_path, failing_step
):
    """By then the history and the pause have taken in a batch that the checkpoint does not count."""
    on = tiny.task(by_kind, MIXED, demonstration_column="shown")
    options = {"steps": 11, "save_every": 100, "lr": None}
    train(model_folder, tmp_path / "whole", on, Auto(), **options)
    assert {line["route"] for line in log(tmp_path / "whole", "rollouts")} == {"reward", "demonstration", "none"}
    assert {line["sampled_tokens"] > 0 for line in log(tmp_path / "whole")} == {True, False}

    update = Trainer.update

    def failing_update(trainer, batch):
        if trainer.steps_done + 1 == failing_step:
            raise torch.OutOfMemoryError
        return update(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(Trainer, "update", failing_update)
        train(model_folder, tmp_path / "cut", on, Auto(), **options)
    train(model_folder, tmp_path / "cut", on, Auto(), **options)
    assert essence(tmp_path / "cut") == essence(tmp_path / "whole")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"hint_column": "hnit"}, "'hnit' is not among the columns"),
        ({"success_reward": "exact"}, "success_reward must be 'total' or one of"),
        ({"success_threshold": 0.5}, "without a reward"),
    ],
)
def test_an_option_that_cannot_act_is_refused(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        tiny.trainer(Auto(**options), on=tiny.task(None, ROWS, demonstration_column="shown"))
