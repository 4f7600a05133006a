import math

import pytest
import torch

from tutelage.losses import policy
from tutelage.losses.advantages import advantages
from tutelage.losses.distributions import truncated_logprobs


@pytest.mark.parametrize(
    ("delta", "advantage", "r", "loss", "slope"),
    [
        (2, -1, 5, 2, 0),
        (2, -1, 1.5, 1.5, 1.5),
        (2, -1, 0.5, 0.8, 0),
        (2, 1, 5, -1.2, 0),
        (2, 1, 0.5, -0.5, -0.5),
        (4, 1, 1.5, -1.2, 0),
        (4, -1, 10, 4, 0),
        (None, -1, 5, 5, 5),
    ],
)
def test_two_sided_clipping(delta, advantage, r, loss, slope):
    logprob = torch.tensor([math.log(r)], requires_grad=True)
    value = policy.clipped(policy.ratio(logprob), torch.tensor([float(advantage)]), 0.2, 0.2, delta)
    value.backward()
    assert (value.item(), logprob.grad.item()) == pytest.approx((loss, slope), abs=1e-4)


def test_the_kl_is_weighted_by_each_tokens_own_ratio():
    value = policy.reference_kl(torch.tensor([0.5, -0.5]).exp(), torch.tensor([1.0, 0.0]))
    assert value.mean().item() == pytest.approx(0.5921, abs=1e-4)


def test_the_kl_has_the_gradient_of_the_reverse_kl():
    logits = torch.zeros(2, requires_grad=True)
    lp = logits.log_softmax(-1)
    each = policy.reference_kl(policy.ratio(lp - lp.detach()), torch.tensor([0.9, 0.1]).log() - lp)
    (0.5 * each).sum().backward()
    assert logits.grad[0].item() == pytest.approx(-0.5493, abs=1e-4)


@pytest.mark.parametrize("log_ratio", [0.0, 100.0])
def test_nothing_overflows_far_from_the_reference(log_ratio):
    lp = torch.tensor([-100.0], requires_grad=True)
    r = policy.ratio(lp - lp.detach() + log_ratio)
    value = policy.reference_kl(r, 0 - lp) + policy.clipped(r, -torch.ones(1), 0.2, 0.2, 4.0)
    value.backward()
    assert value.isfinite() and lp.grad.item() == (0 if log_ratio else -99)


@pytest.mark.parametrize(
    ("rewards", "scale", "expected"),
    [
        ([1, 0, 0, 0], "group", [1.4997, -0.4999, -0.4999, -0.4999]),
        ([0.3] * 7 + [1.0], "group", [-0.3534] * 7 + [2.4739]),
        ([-1, -2, -3, None], "none", [1, 0, -1, 0]),
    ],
)
def test_advantages(rewards, scale, expected):
    assert advantages([rewards], scale)[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("rewards", [[0.1] * 3, [0.7] * 8, [1.0], [1.0, None], [None, None]])
def test_groups_without_a_difference_have_advantages_of_exactly_zero(rewards, scale):
    assert advantages([rewards, [0.0, 1.0]], scale)[0] == [0] * len(rewards)


def test_batch_scaling_keeps_the_mean_per_group():
    assert advantages([[0, 2], [4, 6]], "batch") == [pytest.approx([-0.38728, 0.38728], abs=1e-4)] * 2


def test_truncation_renormalises_and_keeps_the_sampled_token():
    distribution = torch.tensor([[0.5, 0.3, 0.2]] * 3).log()
    values = truncated_logprobs(distribution, torch.tensor([0, 2, 1]), torch.tensor([2, 2, 3]))
    assert values.exp().tolist() == pytest.approx([0.5 / 0.8, 0.2 / 0.7, 0.3])
