"""What can be read from a next-token distribution: log-probabilities of shape [tokens, vocabulary]."""

import torch
from torch import Tensor


def entropy(distribution: Tensor) -> Tensor:
    return -(distribution.exp() * distribution).sum(-1)


def truncated_logprobs(distribution: Tensor, ids: Tensor, candidates: Tensor) -> Tensor:
    """log p(id), renormalised over `candidates` tokens: the id itself and the likeliest others.

    With the weights that sampled, these are the tokens that top-k and top-p kept. With later weights the sampled
    token stays among them, so its probability never drops to zero.
    """
    others = distribution.detach().scatter(1, ids[:, None], torch.inf).topk(int(candidates.max())).indices
    kept = distribution.gather(1, others)
    beyond = torch.arange(kept.shape[1], device=kept.device) >= candidates[:, None]
    return kept[:, 0] - kept.masked_fill(beyond, -torch.inf).logsumexp(-1)
