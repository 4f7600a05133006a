"""The trainer's side of a served sampler, and whole runs that depend on a server."""

import copy
import json
import shutil
from contextlib import ExitStack, closing

import pytest
import torch
from safetensors.torch import load_file

from tests import plain, tiny
from tests.api.runs import log
from tests.rollout.served_ranks import CASES, run
from tests.servers.mock import WORK, MockServer
from tests.training.engines.launch import launch
from tutelage import GRPO, OPD, Auto, ServerError, UsageError

pytest_plugins = ["tests.servers.fixtures"]
PUSHES = ("/v1/load_lora_adapter", "/collective_rpc")
both_kinds = pytest.mark.parametrize("lora_rank", [0, 4])


@pytest.fixture
def server(sampler_server):
    return sampler_server


@pytest.fixture
def served(server, model_folder):
    with ExitStack() as stack:

        def make(signals=None, **options):
            settings = {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 4, "lr": 0.01} | options
            trainer = tiny.trainer(signals or GRPO(), student=model_folder, sampler=server.url, **settings)
            return stack.enter_context(closing(trainer))

        yield make


def twin_of(trainer):
    twin = copy.deepcopy(trainer.policy.model).eval()
    twin.set_attn_implementation("eager")
    return twin


def logprobs(model, rollout):
    return plain.at(plain.distribution(model, rollout.prompt_ids, rollout.completion_ids), rollout.completion_ids)


@torch.no_grad()
def distance(model, batch):
    """How far from `model` the server's log-probabilities are, and those that ratios are taken against."""
    recorded = ((r, values) for r in batch.rollouts for values in (r.annotations["sampler_logprobs"], r.logprobs))
    return max(float((logprobs(model, r) - torch.tensor(values)).abs().max()) for r, values in recorded)


def lines(folder, name):
    records = map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())
    return [{key: value for key, value in record.items() if not key.endswith("seconds")} for record in records]


def weights(folder):
    (path,) = (folder / "model").glob("*.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())])


def assert_same_run(first, second):
    assert all(lines(first, name) == lines(second, name) for name in ("metrics", "rollouts"))
    assert torch.equal(weights(first), weights(second))


@both_kinds
def test_every_batch_is_drawn_from_the_latest_weights(server, served, tmp_path, lora_rank):
    trainer = served(lora_rank=lora_rank, sampler_folder=str(tmp_path))
    for step in range(1, 4):
        before, batch = twin_of(trainer), trainer.sample()
        assert trainer.update(batch)["sampler/gap"] < 1e-5
        assert distance(before, batch) < 1e-4 < 0.01 < distance(twin_of(trainer), batch)
        assert len(server.bodies(*PUSHES)) == len(server.bodies("/reset_prefix_cache")) == step
        assert len(list(tmp_path.iterdir())) == (1 if lora_rank else 0)  # The server reads only an adapter again.
    trainer.close()
    assert not list(tmp_path.iterdir())


def test_a_hundred_pushes_leave_both_bases_as_they_were(server, served):
    trainer = served(lora_rank=2, lora_targets=("q_proj",), prompts_per_step=1, group_size=2, max_new_tokens=1)
    frozen = [w for w in trainer.policy.model.parameters() if not w.requires_grad] + list(server.model.parameters())
    before = [weight.clone() for weight in frozen]
    for push in range(100):
        tiny.stir(trainer, 0.003, seed=push)
        batch = trainer.sample()
    assert len(server.bodies(*PUSHES)) == 100 and distance(twin_of(trainer), batch) < 1e-4
    assert all(map(torch.equal, frozen, before))


def test_importance_weights_and_the_gap_follow_the_formula(server, served):
    server.ignore_pushes = True
    trainer = served(sampler_clip=1.2, sampler_max_gap=10)
    tiny.stir(trainer, 0.02)
    batch, twin = trainer.sample(), twin_of(trainer)
    advantages = plain.advantages(batch.groups, "group")
    own = torch.cat([logprobs(twin, r) for r in batch.rollouts])
    gaps = (own - torch.cat([logprobs(server.model, r) for r in batch.rollouts])).detach()
    assert gaps.exp().min() < 0.9 and gaps.exp().max() > 1.3
    spread = torch.tensor([advantages[r] for r in batch.rollouts for _ in r.completion_ids])
    loss = -(gaps.exp().clamp(max=1.2) * (own - own.detach()).exp() * spread).mean()
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(twin.parameters()))])
    assert trainer.backward(batch)["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert plain.relative_error(plain.gradient(trainer), expected) < 1e-4
    assert trainer.update(batch)["sampler/gap"] == pytest.approx(gaps.abs().mean().item(), rel=1e-4)


@pytest.mark.parametrize("options", [{"temperature": 0.5}, {"top_k": 2}, {"top_p": 0.5, "temperature": 2.0}])
def test_both_sides_describe_the_distribution_that_was_sampled_from(server, served, options):
    with pytest.raises(UsageError, match="--logprobs-mode processed_logprobs"):
        served(**options)
    server.logprobs_mode = "processed_logprobs"
    trainer = served(**options)
    batch = trainer.sample()
    assert all(weight == pytest.approx(1, abs=1e-4) for r in batch.rollouts for weight in r.sampler_weights)
    expected = plain.grpo(GRPO(), twin_of(trainer), batch.groups, trainer.options).item()
    assert trainer.backward(batch)["loss"] == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_what_the_environment_says_has_no_gap_and_no_weight(served):
    class Echo:
        def step(self, reply):
            return "go on"

    trainer = served(on=tiny.task(environment=Echo, max_turns=2), max_new_tokens=30, prompts_per_step=1)
    batch = trainer.sample()
    assert any(rollout.mask for rollout in batch.rollouts)
    assert all(weight == pytest.approx(1, abs=1e-4) for r in batch.rollouts for weight in r.sampler_weights)
    assert trainer.update(batch)["sampler/gap"] < 1e-5


@pytest.mark.parametrize("steps", [1, 3], ids=["in the last evaluation", "in training"])
def test_stale_weights_stop_the_run_which_then_resumes(server, model_folder, tmp_path, steps):
    server.ignore_pushes = True
    with pytest.raises(UsageError, match="stale or other weights"):
        run(model_folder, tmp_path, server.url, steps, lora_rank=0, sampler_max_gap=0.1)
    assert len(lines(tmp_path, "metrics")) == 1 and not (tmp_path / "summary.json").exists()
    server.ignore_pushes = False
    run(model_folder, tmp_path, server.url, steps, lora_rank=0)
    assert [line["step"] for line in lines(tmp_path, "metrics")] == list(range(1, steps + 1))


def test_the_server_sleeps_except_while_it_samples(server, served):
    trainer = served(sampler_sleep=True, lora_rank=4)
    assert server.sleeping
    for _ in range(2):
        server.requests.clear()
        batch = trainer.sample()
        assert server.sleeping
        trainer.update(batch)
        paths = [path for path, _ in server.requests if path not in ("/is_sleeping", "/v1/models")]
        order = ["/wake_up", PUSHES[0], "/reset_prefix_cache", *[WORK[0]] * 6, "/sleep"]
        assert [path for path in paths if path != "/v1/unload_lora_adapter"] == order
    trainer.close()
    assert not server.sleeping


@both_kinds
def test_with_overlap_a_batch_is_one_step_stale(served, lora_rank):
    signal = GRPO(delta=1.25)
    trainer = served(signal, sampler_overlap=True, lora_rank=lora_rank, lr=0.03)
    trainer.sample()  # Drawn from the adapter as it was before `tiny.trainer` stirred it.
    history, capped = [twin_of(trainer)] * 2, 0
    for _ in range(4):
        batch = trainer.sample()
        assert distance(history[-2], batch) < 1e-4
        expected = plain.grpo(signal, history[-1], batch.groups, trainer.options).item()
        metrics = trainer.update(batch)
        assert metrics["loss"] == pytest.approx(expected, rel=1e-4, abs=1e-5)
        history, capped = [*history, twin_of(trainer)], capped + metrics["grpo/clip_delta"]
    assert capped > 0


def test_an_update_runs_while_the_next_batch_is_in_flight(server, served):
    def reward(completion):
        server.gate.clear()
        while server.arrived.acquire(blocking=False):
            pass
        return tiny.checksum(completion)

    trainer = served(on=tiny.task(reward), sampler_overlap=True, steps=2)
    batch = trainer.sample()
    assert server.arrived.acquire(timeout=60)
    assert trainer.update(batch)["grad_norm"] > 0 and not server.gate.is_set()
    server.gate.set()
    assert trainer.step()["sampler/gap"] < 1e-5


def test_delta_needs_overlap_or_several_updates(server, model_folder, tmp_path):
    with pytest.raises(UsageError, match="delta"):
        run(model_folder, tmp_path, server.url, 1, GRPO(delta=2.0))
    run(model_folder, tmp_path, server.url, 1, GRPO(delta=2.0), sampler_overlap=True)


@both_kinds
@pytest.mark.parametrize("overlap", [False, True])
def test_a_run_resumes_to_the_bit_on_a_fresh_server(server, model_folder, tmp_path, lora_rank, overlap):
    options = {"signals": GRPO(replace_tied=1), "lora_rank": lora_rank, "sampler_overlap": overlap}
    run(model_folder, tmp_path / "whole", server.url, 4, eval_every=1, **options)
    for steps in (2, 4):
        with MockServer(model_folder) as fresh:
            run(model_folder, tmp_path / "parts", fresh.url, steps, **options)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_auto_pauses_a_server_that_samples_ahead_and_resumes_to_the_bit(server, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tutelage.signals.pauses._LONG_PAUSE", 8)
    options = {"signals": Auto(), "reward": "exact", "sampler_overlap": True, "lr": 0.01}
    run(model_folder, tmp_path / "whole", server.url, 10, **options)
    for steps in (9, 10):
        with MockServer(model_folder) as fresh:
            run(model_folder, tmp_path / "parts", fresh.url, steps, **options)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert [line["step"] for line in log(tmp_path / "whole") if line["sampled_tokens"]] == [1, 10]


@pytest.mark.parametrize(("role", "overlap"), [("teacher", False), ("teacher", True), ("sampler", True)])
def test_a_server_that_stays_down_ends_a_run_that_resumes_elsewhere(
    model_folder, teacher_folder, tmp_path, monkeypatch, capfd, no_pauses, role, overlap
):
    monkeypatch.setenv("TUTELAGE_TEACHER_API_KEY", "sesame-1")
    monkeypatch.setenv("TUTELAGE_SAMPLER_API_KEY", "sesame-2")

    def attempt(out, fails_after=None):
        with MockServer(teacher_folder, key="sesame-1") as teacher, MockServer(model_folder, key="sesame-2") as sampler:

            def callback(metrics):
                (teacher if role == "teacher" else sampler).down = metrics["step"] == fails_after or sampler.down

            signal = OPD(teacher.url, retries=1)
            run(model_folder, tmp_path / out, sampler.url, 4, signal, 0, sampler_overlap=overlap, callback=callback)

    attempt("whole")
    with pytest.raises(ServerError, match=f"The {role} at .* cannot be reached") as caught:
        attempt("parts", fails_after=2)
    said = "".join(capfd.readouterr())
    assert "checkpoint at step 2" in said and "sesame" not in said + str(caught.value)
    attempt("parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert not any(b"sesame" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_one_server_cannot_be_both_sampler_and_teacher(server, served):
    with pytest.raises(UsageError, match="both sampler and teacher"):
        served(OPD(f"{server.url}/v1"))


def test_two_ranks_make_the_run_of_one(model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path / "student")
    with ExitStack() as stack:
        urls = [stack.enter_context(MockServer(model_folder)).url for _ in CASES]
        status, output = launch("-m", "tests.rollout.served_ranks", tmp_path, *urls)
    assert status == 0, output
    for engine, options in CASES.items():
        with MockServer(model_folder) as fresh:
            alone = run(model_folder, tmp_path / f"alone-{engine}", fresh.url, **options).folder
        sampled = [[line["completion_ids"] for line in lines(out, "rollouts")] for out in (tmp_path / engine, alone)]
        assert sampled[0] == sampled[1] and len(sampled[0]) == 18
        assert plain.relative_error(weights(tmp_path / engine), weights(alone)) < 1e-4
