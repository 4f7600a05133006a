"""Every signal on an agent's rollouts, against a plain recomputation of each call."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch

from tests import plain, tiny
from tests.rollout.agents.players import once, tangled, text, twice
from tests.servers.mock import MockServer
from tests.teachers.test_foreign import REVERSED
from tutelage import GRPO, OPD, SDPO, Auto, Mixture, Signal, Term
from tutelage.teachers.own import SelfTeacher


@pytest.fixture
def sampled():
    """A trainer, its batch, and the model that sampled it. The trainer's weights have moved on since."""
    with ExitStack() as stack:

        def make(signals, agent=tangled, *, on=None, **options):
            options = {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 6} | options
            trainer = stack.enter_context(tiny.trainer(signals, on=on or tiny.task(agent=agent), **options))
            start = copy.deepcopy(trainer.policy.model)
            batch = trainer.sample()
            assert not any(rollout.failure for rollout in batch.rollouts)
            tiny.stir(trainer, 0.01)
            return trainer, batch, start

        yield make


def own_prompts(rollout):
    return [call.prompt_ids for call in rollout.calls]


def with_new_roots(rollout, root_for):
    """The prompt of each call, with the part that began its conversation replaced."""
    prompts = []
    for call in rollout.calls:
        root = call
        while root.parent is not None:
            root = rollout.calls[root.parent]
        prompts.append(root_for(root) + call.prompt_ids[len(root.prompt_ids) :])
    return prompts


def encoded(string):
    return tiny.tokenizer().encode(string, add_special_tokens=False)


def assert_distils(signal, trainer, batch, teacher, prompts_of, weighted=False):
    arguments = trainer.policy.model, teacher, prompts_of, batch.rollouts, trainer.options
    return plain.assert_matches(trainer, batch, lambda: plain.distillation(signal, *arguments, weighted=weighted))


@pytest.mark.parametrize(
    ("signal", "options"),
    [
        (GRPO(beta=0.1, entropy_bonus=0.01), {}),
        (GRPO(ratio="sequence", aggregation="sequence"), {"micro_batch_tokens": 1, "top_k": 40, "temperature": 0.8}),
        (GRPO(ratio="sequence", aggregation="constant"), {"micro_batch_tokens": 60, "lora_rank": 4}),
        (GRPO(), {"architecture": "lfm2"}),
    ],
)
def test_grpo_equals_the_plain_recomputation(sampled, signal, options):
    trainer, batch, start = sampled(signal, **options)
    assert {(rollout.turns, len(rollout.branches)) for rollout in batch.rollouts} <= {(5, 4), (6, 5)}
    for rollout in batch.rollouts:
        recomputed = plain.sampling_logprobs(plain.distributions(start, rollout, trainer.options.temperature), rollout)
        assert (recomputed - torch.tensor(rollout.logprobs)).abs().max() < 1e-4
    model = trainer.policy.model
    plain.assert_matches(trainer, batch, lambda: plain.grpo(signal, model, batch.groups, trainer.options, start))


def test_opd_equals_the_plain_recomputation(sampled):
    def for_teacher(root):
        return encoded("<s>s:be wise</s>" + text(root.prompt_ids).removeprefix("<s>").removeprefix("s:help</s>"))

    trainer, batch, _ = sampled(signal := OPD(tiny.model(seed=1), system_prompt="be wise", aggregation="sequence"))
    metrics = assert_distils(signal, trainer, batch, signal.teacher, lambda r: with_new_roots(r, for_teacher))
    assert metrics["trained_tokens"] == sum(len(call.completion_ids) for r in batch.rollouts for call in r.calls)


@pytest.mark.parametrize("top_k_of", ["teacher", "student"])
def test_a_served_teacher_gives_the_same(sampled, top_k_of):
    teacher = tiny.model(seed=1, vocab_size=tiny.VOCABULARY)
    with MockServer(teacher, tiny.tokenizer(), kind="sglang") as server:
        signal = OPD(server.url, tokenizer=tiny.tokenizer(), top_k=5, top_k_of=top_k_of)
        trainer, batch, _ = sampled(signal, prompts_per_step=1, group_size=2)
        assert_distils(signal, trainer, batch, teacher, own_prompts)


def test_a_teacher_with_another_tokenizer_reads_each_call_in_its_own(sampled):
    theirs = tiny.tokenizer(tokens=REVERSED)
    teacher = tiny.model(seed=1, vocab_size=tiny.VOCABULARY)
    trainer, batch, _ = sampled(OPD(teacher, tokenizer=theirs))
    trainer.backward(batch)
    compared = 0
    for rollout in batch.rollouts:
        marks = rollout.annotations["signals"]["opd"]["teacher_logprobs"]
        for call in rollout.calls:
            prompt = theirs.apply_chat_template(call.prompt.messages, add_generation_prompt=True)["input_ids"]
            ids = [tiny.EOS if id_ in tiny.STOPS else REVERSED.index(tiny.TOKENS[id_]) for id_ in call.completion_ids]
            if min(ids) >= tiny.EOS:
                expected = plain.at(plain.distribution(teacher, prompt, ids), ids)
                assert marks[call.span] == pytest.approx(expected.tolist(), abs=2e-4)
                compared += call.parent is not None
    assert compared > 10


def test_a_teacher_skips_what_is_beyond_its_context(sampled, notices):
    trainer, batch, _ = sampled(OPD(tiny.model(seed=1, max_position_embeddings=26)))
    assert trainer.backward(batch)["trained_tokens"] == 0
    assert "6 of the agent's rollouts are longer than the teacher's context" in notices[-1]


def test_sdpo_shows_the_hint_in_every_conversation(sampled):
    def prompts_of(rollout):
        def hinted(root):
            return encoded(text(root.prompt_ids).removesuffix("</s>a:") + f" {rollout.feedback}</s>a:")

        return with_new_roots(rollout, hinted) if rollout.feedback else None

    signal = SDPO(use_sibling=False, template="{question} {hint}", feedback_template="{text}")
    trainer, batch, start = sampled(signal)
    assert 0 < assert_distils(signal, trainer, batch, start, prompts_of, weighted=True)["sdpo/hinted"] < 1
    for rollout in filter(prompts_of, batch.rollouts):
        pairs = zip(rollout.calls, prompts_of(rollout), strict=True)
        roots = [ids if call.parent is None else None for call, ids in pairs]
        assert rollout.annotations["call_hint_prompt_ids"] == roots


def test_auto_routes_an_agents_groups(sampled):
    def reward(completion, answer):
        return tiny.checksum(completion) if int(answer) % 4 else 0.0

    trainer, batch, _ = sampled(Auto(tiny.model(seed=1)), on=tiny.task(reward, agent=twice), prompts_per_step=4)
    metrics = trainer.update(batch)
    assert metrics["auto/route_reward"] > 0 and metrics["auto/route_teacher"] > 0 and metrics["grad_norm"] > 0


def test_auto_tries_its_hint_on_the_agent(sampled):
    prompts = []

    def reward(completion, completion_ids):
        return tiny.with_feedback("x", "7")

    task = tiny.task(reward, rows=tiny.ROWS[:2], agent=once)
    with tiny.trainer(Auto(), on=task) as trainer:
        groups = trainer.group_sampler.groups

        def watched(*arguments, **options):
            found = groups(*arguments, **options)
            prompts.append([{"say 7" in text(rollout.prompt_ids) for rollout in group} for group in found])
            return found

        trainer.group_sampler.groups = watched
        trainer.calibrate()
    assert prompts == [[{False}] * 2, [{False}, {True}, {True}] * 2]


@dataclass
class Whispering(Signal):
    """A signal that was written without agents in mind."""

    def start(self, policy):
        self._teacher = SelfTeacher(policy)

    def annotate(self, update):
        def loss(tokens):
            return plain.divergence(tokens.student.distribution.exp(), tokens.teacher.distribution.exp(), 1)

        return [Term(update.weights(), loss, self._teacher, lambda rollout: [*encoded("psst"), *rollout.prompt_ids])]


def test_a_users_teacher_prompt_stands_for_the_first_conversation_alone(sampled):
    trainer, batch, start = sampled(Whispering(), twice)
    assert_distils(OPD(start), trainer, batch, start, lambda r: [encoded("psst") + ids for ids in own_prompts(r)])
    trainer, batch, _ = sampled(Whispering(), prompts_per_step=1)
    with pytest.raises(ValueError, match="call_prompt"):
        trainer.backward(batch)


def test_a_mixture_holds_tasks_with_and_without_an_agent(sampled):
    mixture = Mixture({"agent": tiny.task(agent=twice), "plain": tiny.task()})
    trainer, batch, _ = sampled(GRPO(), on=mixture, prompts_per_step=4)
    assert {(rollout.example.task, rollout.turns) for rollout in batch.rollouts} == {("agent", 2), ("plain", 1)}
    plain.assert_grpo_matches(trainer, batch)


def test_a_server_samples_for_an_agent(sampled, model_folder):
    with MockServer(model_folder) as server:
        trainer, batch, _ = sampled(GRPO(), student=model_folder, sampler=server.url, prompts_per_step=1)
        start = tiny.model()
        for rollout in batch.rollouts:
            expected = plain.at(plain.distributions(start, rollout), rollout.completion_ids).tolist()
            assert rollout.logprobs == pytest.approx(expected, abs=1e-4)
            assert rollout.sampler_weights == pytest.approx([1] * rollout.length, abs=1e-3)
        assert trainer.update(batch)["grad_norm"] > 0
        trainer.close()
