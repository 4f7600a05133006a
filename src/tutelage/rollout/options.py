"""Options for the size of a batch."""

from dataclasses import dataclass

from tutelage.errors import require
from tutelage.sampling.options import SamplingOptions


@dataclass(kw_only=True)
class BatchOptions(SamplingOptions):
    prompts_per_step: int = 8
    """Prompts in a sampled batch."""
    group_size: int = 8
    """Samples for each prompt."""
    updates_per_batch: int = 1
    """Optimiser updates for each sampled batch, each on a share of its groups."""
    eval_samples: int = 4
    """Samples for each held-out prompt, besides the greedy one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("prompts_per_step", "group_size", "updates_per_batch", "eval_samples")
        require(
            self.updates_per_batch <= self.prompts_per_step,
            f"updates_per_batch={self.updates_per_batch} needs a group for each update, but a batch has only "
            f"{self.prompts_per_step}. Raise prompts_per_step or lower updates_per_batch.",
        )
