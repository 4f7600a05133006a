"""Policy-gradient objectives. Every tensor is [tokens]; r is the probability ratio and A the advantage."""

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0
"""Log-ratios are capped here before they are exponentiated, so that nothing overflows."""


def ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def with_value(surrogate: Tensor, value: Tensor) -> Tensor:
    """Has the gradient of `surrogate` and the value of `value`."""
    return surrogate - surrogate.detach() + value.detach()


def clipped(r: Tensor, advantage: Tensor, low: float, high: float, delta: float | None) -> Tensor:
    """-min(min(r, delta) A, clip(r, 1 - low, 1 + high) A), for delta above 1 + high."""
    return -advantage * torch.where(advantage > 0, r.clamp(max=1 + high), r.clamp(1 - low, delta))


def cispo(r: Tensor, advantage: Tensor, logprobs: Tensor, cap: float) -> Tensor:
    """-sg(min(r, cap)) A log p."""
    return -r.detach().clamp(max=cap) * advantage * logprobs


def sapo(r: Tensor, advantage: Tensor, tau_positive: float, tau_negative: float) -> Tensor:
    """-A (4 / tau) sigmoid(tau (r - 1)), with tau chosen by the sign of A."""
    tau = torch.where(advantage > 0, tau_positive, tau_negative)
    return -advantage * 4 / tau * torch.sigmoid(tau * (r - 1))


def k3(d: Tensor) -> Tensor:
    """exp(d) - d - 1, an estimate of KL(p || q) from d = log q - log p at a sample of p."""
    d = d.clamp(max=MAX_LOG_RATIO)
    return d.expm1() - d


def reference_kl(r: Tensor, d: Tensor) -> Tensor:
    """r k3(d), whose gradient -d grad r is in expectation that of KL(policy || reference).

    Plain k3 would have the gradient of the KL in the other direction. Differentiating the product would cancel two
    terms of size exp(d), so the gradient is written out.
    """
    return with_value(-d.detach() * r, r * k3(d))
