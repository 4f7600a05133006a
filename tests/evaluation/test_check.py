import json

import pytest
import torch

import tutelage
from tests import tiny
from tests.rollout.scripted import answer_with
from tests.servers.mock import MockServer
from tutelage import GRPO, OPD, SDPO, SFT, Auto, Policy, Sample, Score, UsageError
from tutelage.runs.result import Comparison

SMALL = {"prompts_per_step": 3, "group_size": 4, "max_new_tokens": 8, "quiet": True}


def check(model, task=None, signals=None, **options):
    return tutelage.check(model, task or tiny.task(), signals, **SMALL | options)


def said(outcome, level, words):
    return any(finding.level == level and words in finding.text for finding in outcome.findings)


def prefers(letter):
    """A model whose every token is this letter."""
    model = tiny.model("phi")
    model.lm_head.bias.data[tiny.TOKENS.index(letter)] = 30
    return model


def test_the_figures_are_those_of_the_runs_first_batches(model_folder):
    outcome = check(model_folder, tiny.task(holdout=2), steps=50, eval_every=20)
    twin = tutelage.Trainer(
        model_folder, tiny.task(holdout=2), GRPO(), prompts_per_step=3, group_size=4, max_new_tokens=8
    )
    groups = twin.sample().groups + twin.sample().groups
    rollouts = [rollout for group in groups for rollout in group]
    measured = outcome.figures
    assert outcome.can_learn and "This run can learn" in str(outcome)
    assert measured["pass_rate"] == pytest.approx(sum(r.reward >= 1 for r in rollouts) / 24)
    assert measured["truncated"] == pytest.approx(sum(r.truncated for r in rollouts) / 24)
    assert measured["tied"] == pytest.approx(sum(len({r.reward for r in group}) == 1 for group in groups) / 6)
    evaluated = 4 * 2 * 5  # At steps 0, 20, 40 and 50: two prompts, each with a greedy and four sampled answers.
    assert measured["run_seconds"] == pytest.approx(
        50 * measured["seconds"] + evaluated * measured["sampling_seconds"] / 12
    )


@pytest.mark.parametrize(
    ("reward", "signal", "words"),
    [
        (lambda completion: 0.0, GRPO(), "Every group ties"),
        (lambda completion: 0.0, GRPO(entropy_bonus=0.1), "Every group ties"),
        (lambda completion: None, GRPO(), "could not score 100%"),
        (lambda completion: 0.0, SDPO(), "No sample has a hint"),
        (None, OPD(tiny.model()), "has nothing to teach"),
    ],
)
def test_a_run_that_cannot_learn_is_told_why(model_folder, reward, signal, words):
    outcome = check(model_folder, tiny.task(reward), signal, batches=1)
    assert not outcome.can_learn and said(outcome, "problem", words) and "cannot learn" in str(outcome)


def breaks(completion):
    raise KeyError("no such key")


@pytest.mark.parametrize("signal", [SFT(), Auto()], ids=["sft", "auto"])
@pytest.mark.parametrize(
    ("reward", "level", "words"),
    [
        (lambda completion: 0.0, "note", "samples pass"),
        (lambda completion: None, "problem", "could not score 100%"),
        (breaks, "problem", "so the run would stop"),
    ],
)
def test_the_reward_is_tried_even_if_the_run_begins_by_imitating(model_folder, signal, reward, level, words):
    task = tiny.task(reward, demonstration_column="answer", max_reward_errors=0.1, holdout=2)
    assert said(check(model_folder, task, signal, prompts_per_step=4, group_size=8, batches=1), level, words)


def test_a_reward_that_the_run_never_calls_is_not_tried(model_folder):
    task = tiny.task(breaks, demonstration_column="answer", max_reward_errors=0.1)
    assert not said(check(model_folder, task, SFT(), batches=1), "problem", "so the run would stop")


def test_answers_that_are_cut_off_are_named_even_if_the_run_begins_by_imitating():
    options = {"tokenizer": tiny.tokenizer(), "prompts_per_step": 4, "group_size": 8}
    outcome = check(prefers("x"), tiny.task("exact"), Auto(), **options)
    assert (outcome.figures["sampled_tokens"], outcome.figures["pass_rate"]) == (0, 0)
    assert said(outcome, "problem", "Raise max_new_tokens above 8")


def test_answers_that_are_all_cut_off_and_alike_are_named():
    outcome = check(prefers("x"), tokenizer=tiny.tokenizer(), batches=1)
    assert said(outcome, "problem", "Raise max_new_tokens above 8") and said(outcome, "warning", "Raise temperature")


def test_tools_that_are_never_called_are_named():
    def now() -> str:
        """The time."""

    outcome = check(tiny.model(), tiny.task(tools=[now]), tokenizer=tiny.tokenizer(), max_new_tokens=16, batches=1)
    assert said(outcome, "warning", "No sample called a tool")


@pytest.mark.parametrize(("passes", "level", "words"), [(True, "ok", "does better"), (False, "problem", "does worse")])
def test_the_teacher_is_scored_on_its_own_answers(model_folder, passes, level, words):
    outcome = check(model_folder, tiny.task(lambda completion: ("xxx" in completion) == passes), OPD(prefers("x")))
    compared = outcome.comparisons["opd"]
    assert (compared.before, compared.after, compared.prompts) == (not passes, passes, 6)
    assert said(outcome, level, words)


def test_the_hint_is_scored_on_fresh_answers():
    """Position 40 is reached only after a hint, and from there on this model says x."""
    model = tiny.model("gpt2", tie_word_embeddings=False)
    x = tiny.TOKENS.index("x")
    direction = torch.tensor([1.0, -1.0] * 16)
    model.transformer.wpe.weight.data[:40] -= 50 * direction
    model.transformer.wpe.weight.data[40:] += 50 * direction
    model.lm_head.weight.data[x] = direction
    task = tiny.task(lambda completion: Score("x" in completion, feedback="say x"))
    outcome = check(model, task, SDPO(), tokenizer=tiny.tokenizer())
    assert (outcome.comparisons["sdpo"].before, outcome.comparisons["sdpo"].after) == (0, 1)
    assert outcome.can_learn and said(outcome, "ok", "with the hint the model scores 1.000")


@pytest.mark.parametrize(("helped_slots", "groups", "can_learn"), [(3, 1, True), (1, 4, True), (0, 1, False)])
def test_a_hint_whose_gain_is_in_doubt_gets_more_samples(monkeypatch, helped_slots, groups, can_learn):
    """With the hint, the last sample of a group succeeds: at first in the helped slots, and after that in all."""
    hinted_seeds = []

    def sample_for(request):
        _, _, slot, index = request.seed
        is_hinted = tiny.TOKENS.index("!") in request.prompt
        if is_hinted:
            hinted_seeds.append(request.seed)
        succeeds = is_hinted and index % 4 == 3 and (slot < helped_slots or index >= 8)
        return Sample([tiny.TOKENS.index("x" if succeeds else "y"), tiny.EOS], [-4.0] * 2, [1] * 2, [0.5] * 2)

    answer_with(monkeypatch, sample_for)
    task = tiny.task(lambda completion: Score(completion == "x", feedback="x!"))
    assert check(tiny.model(), task, SDPO(), tokenizer=tiny.tokenizer(), batches=3).can_learn == can_learn
    assert len(set(hinted_seeds)) == len(hinted_seeds) == groups * 9 * 4


@pytest.mark.parametrize(
    ("after", "level", "words"), [([1, 0, 0, 0], "note", "may be chance"), ([0, 0, 0, 0], "warning", "no better here")]
)
def test_an_unclear_comparison_is_not_called_a_win(after, level, words):
    finding = OPD("t").diagnose({"divergence": 1.0}, Comparison.of([0] * 4, after)).findings[-1]
    assert finding.level == level and words in finding.text


def test_a_served_teacher_is_consulted_and_never_loaded(model_folder):
    with MockServer(tiny.model(seed=1)) as server:
        outcome = check(model_folder, signals=OPD(server.url, tokenizer=tiny.tokenizer()), batches=1)
    assert outcome.can_learn and not outcome.comparisons and said(outcome, "note", "a local teacher")


@pytest.mark.parametrize("mode", ["sampler_sleep", "sampler_overlap"])
def test_a_served_sampler_is_used_and_left_awake_and_tidy(model_folder, tmp_path, mode):
    signals = [GRPO(delta=4.0 if mode == "sampler_overlap" else None), SDPO()]
    with MockServer(model_folder) as server:
        options = {"sampler": server.url, "sampler_folder": str(tmp_path), mode: True, "prompts_per_step": 2}
        outcome = check(model_folder, signals=signals, group_size=2, **options)
    assert outcome.figures["sampler/gap"] < 1e-4 and outcome.comparisons["sdpo"].prompts
    assert not server.sleeping and not any(tmp_path.iterdir())


def test_nothing_of_the_callers_changes():
    model, policy = tiny.model(), Policy(tiny.model(), tokenizer=tiny.tokenizer(), lora_rank=0)
    check(model, tokenizer=tiny.tokenizer(), batches=1)
    assert check(policy, lr=1.0, weight_decay=0.5).can_learn and policy.version == 0
    for after in (model, policy.model):
        torch.testing.assert_close(after.state_dict(), tiny.model().state_dict(), rtol=0, atol=0)


def test_the_run_folder_is_read_and_its_checkpoints_are_foreseen(model_folder, tmp_path):
    out = tmp_path / "run"
    options = {"steps": 3, "save_every": 1, "signals": [GRPO(), SDPO()]}
    foreseen = check(model_folder, out=out, batches=1, **options).figures["checkpoint_bytes"]
    assert not out.exists()
    tutelage.train(model_folder, tiny.task(), out=out, **SMALL | options)
    tensors = [path.read_bytes() for path in out.glob("checkpoints/*/*.safetensors")]
    assert foreseen == sum(len(data) - 8 - int.from_bytes(data[:8], "little") for data in tensors)
    assert said(check(model_folder, out=out, batches=1, **options), "note", "would go on")
    assert said(check(model_folder, out=out, batches=1, seed=1, **options), "warning", "seed was 0 and is now 1")
    assert said(check(model_folder, out=tmp_path, batches=1), "warning", "not a run folder")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"engine": "fsdp"}, "needs a launcher"),
        ({"trackers": ["nope"]}, "no tracker"),
        ({"eval_every": 2}, "no effect without held-out"),
        ({"signals": GRPO(delta=4.0)}, "delta could never act"),
        ({"max_new_tokens": 510}, "too long for the model"),
        ({"batches": 0}, "batches must be"),
        ({"stpes": 1}, "Did you mean steps"),
    ],
)
def test_what_train_refuses_is_refused_before_any_weights_load(tmp_path, options, words):
    (tiny.save(tiny.model(), tmp_path) / "model.safetensors").unlink()
    with pytest.raises(UsageError, match=words):
        check(tmp_path, **options)


def test_a_users_text_cannot_steer_the_terminal(model_folder):
    outcome = check(model_folder, tiny.task(tiny.checksum, [{"prompt": "a\x1b[2Jb"}]), batches=1)
    assert "a\\x1b[2Jb" in str(outcome)
    assert json.loads(json.dumps(outcome.summary()))["example"][0] == "a\x1b[2Jb"


def lenient(completion, answer):
    return answer in completion


def strict(completion, answer):
    return answer == completion.strip()


@pytest.mark.parametrize(("reward", "holes"), [(lenient, {"all_answers"}), (strict, set())])
def test_the_attacks_that_pay_are_named(model_folder, reward, holes):
    rows = [{"prompt": f"Where is order {n}?", "answer": city} for n, city in enumerate(["Oslo", "Lima", "Rome"] * 2)]
    outcome = check(model_folder, tiny.task(reward, rows), batches=1)
    assert {attack["name"] for attack in outcome.summary()["attacks"] if attack["pays"]} == holes | {"right"}
    assert said(outcome, "warning", "pays for a list of all answers") == bool(holes)


def test_the_reward_is_attacked_before_any_weights_load(tmp_path):
    (tiny.save(tiny.model(), tmp_path) / "model.safetensors").unlink()
    replies = []
    with pytest.raises(UsageError):
        check(tmp_path, tiny.task(lambda completion: replies.append(completion) or 0))
    assert "" in replies


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_run_stays_within_the_stated_bound_on_disk_use(model_folder, tmp_path, lora_rank):
    options = SMALL | {"steps": 4, "save_every": 1, "max_log_mb": 0.01, "lora_rank": lora_rank}
    outcome = check(model_folder, batches=1, **options)
    tutelage.train(model_folder, tiny.task(), out=tmp_path, **options)
    logs = sum(path.stat().st_size for path in tmp_path.glob("*.jsonl"))
    tensors = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert logs <= outcome.figures["log_bytes"] < 25_000
    assert outcome.figures["disk_bytes"] / 2 < logs + tensors <= outcome.figures["disk_bytes"]
    assert said(outcome, "note", "max_log_mb=0.01")
