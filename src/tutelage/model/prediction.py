"""A model's view of a chunk of sampled tokens."""

from functools import cached_property

from torch import Tensor


class Prediction:
    """Computes what is asked of it, once. Both tensors are after temperature and before top-k and top-p."""

    def __init__(self, logits: Tensor, ids: Tensor, temperature: float) -> None:
        self._logits, self._ids, self._temperature = logits, ids, temperature

    @cached_property
    def distribution(self) -> Tensor:
        """Log-probabilities, [tokens, vocabulary]."""
        return (self._logits if self._temperature == 1 else self._logits / self._temperature).log_softmax(-1)

    @cached_property
    def logprobs(self) -> Tensor:
        """Of the sampled tokens, [tokens]."""
        return self.distribution.gather(1, self._ids[:, None])[:, 0]
