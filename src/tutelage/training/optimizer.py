"""The optimiser's step."""

import math

import torch

from tutelage.model.policy import Policy
from tutelage.training.options import OptimizerOptions


class Optimizer:
    def __init__(self, policy: Policy, options: OptimizerOptions) -> None:
        self._weights, self._max_norm = list(policy.trained().values()), options.max_grad_norm
        self.lr = options.lr if options.lr is not None else 1e-4 if policy.uses_lora else 1e-5
        kind = torch.optim.AdamW if options.optimizer == "adamw" else torch.optim.SGD
        self.inner = kind(self._weights, lr=self.lr, weight_decay=options.weight_decay, fused=True)

    def step(self, lr: float) -> float:
        """Apply the gradient unless it is not finite. Returns its norm before clipping."""
        for weight in self._weights:
            if weight.grad is None:  # An expert that no token chose has a gradient too: zero.
                weight.grad = torch.zeros_like(weight)
        total = torch.nn.utils.get_total_norm([weight.grad for weight in self._weights if weight.grad is not None])
        norm = float(total)
        if math.isfinite(norm):
            if self._max_norm is not None and norm > self._max_norm:
                torch.nn.utils.clip_grads_with_norm_(self._weights, self._max_norm, total)
            self.inner.param_groups[0]["lr"] = lr
            self.inner.step()
        self.inner.zero_grad()
        return norm
