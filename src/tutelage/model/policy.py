"""The model in training."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from peft import PeftModel
from torch import Tensor, nn

from tutelage.errors import UsageError, require
from tutelage.model.adapters import make_trainable
from tutelage.model.chat import Chat
from tutelage.model.loading import Source, choose_device, choose_dtype, load_model, name_of
from tutelage.model.network import Network
from tutelage.model.options import ModelOptions
from tutelage.model.probe import probe

T = TypeVar("T")
Snapshot = dict[str, Tensor]
"""A float32 copy of the trained weights. Frozen weights, such as the base under LoRA, are shared, not copied."""


class Policy:
    """The student: a causal language model, its tokenizer, and the choice of weights to train.

    `model` is a Hub name, a folder or a loaded model, which is then trained in place. The options are those of
    `ModelOptions`.
    """

    def __init__(self, model: Source, *, tokenizer: Any = None, **options: Any) -> None:
        self.options = settings = ModelOptions.from_dict(options)
        self.name = name_of(model)
        self.chat = tokenizer if isinstance(tokenizer, Chat) else Chat(model, tokenizer)
        device = choose_device(settings.device)
        dtype = choose_dtype(settings.precision, device)
        loaded = load_model(model, device, torch.float32 if settings.lora_rank == 0 else dtype, settings.quantize)
        self.model = make_trainable(loaded, settings)
        """The transformers or peft model."""
        self.network = Network(self.model, self.chat.vocabulary, dtype, checkpointing=settings.activation_checkpointing)
        require(
            self.network.checkpointed or not settings.activation_checkpointing,
            f"{type(loaded).__name__} does not support activation_checkpointing. Leave it off.",
        )
        probe(self.network)
        self.version = 0
        """Counts the optimiser's updates."""
        self.micro_batch_tokens = settings.micro_batch_tokens or (1024 if device.type == "cpu" else 4096)
        cache_bytes = torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else 2**31
        self.cache_tokens = settings.cache_tokens or min(2**22, cache_bytes // self.network.abilities.cache_bytes)
        self.notes = [note] if (note := self.network.abilities.note) else []
        """Sentences for the user, which whoever shows them removes."""

    @property
    def tokenizer(self) -> Any:
        return self.chat.tokenizer

    @property
    def uses_lora(self) -> bool:
        return hasattr(self.model, "peft_config")

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def snapshot(self) -> Snapshot:
        return {name: weight.detach().clone() for name, weight in self.trained().items()}

    @contextmanager
    def using(self, snapshot: Snapshot) -> Iterator[None]:
        """Run with the snapshot in place of the trained weights, without copying either."""
        weights = self.trained()
        own = {name: weight.data for name, weight in weights.items()}
        try:
            for name, weight in weights.items():
                weight.data = snapshot[name]
            yield
        finally:
            for name, weight in weights.items():
                weight.data = own[name]

    def within_memory(self, work: Callable[[], T], *, longest: int, sampling: bool = False) -> T:
        """Run `work` again with half the token budget for as long as the device runs out of memory.

        `longest` is the longest sequence, below which a budget changes nothing.
        """
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not _out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the failed attempt's tensors.
            if torch.accelerator.is_available():
                torch.accelerator.empty_cache()
            if sampling and self.cache_tokens > longest:
                self.cache_tokens //= 2
                self.notes.append(f"Out of memory while sampling; trying again with cache_tokens={self.cache_tokens}.")
            elif self.micro_batch_tokens > longest:
                self.micro_batch_tokens //= 2
                self.notes.append(f"Out of memory; trying again with micro_batch_tokens={self.micro_batch_tokens}.")
            else:
                raise UsageError(
                    f"The device runs out of memory on a single sequence of {longest} tokens. "
                    "Use activation_checkpointing, LoRA or quantize, or lower max_new_tokens."
                )

    def save(self, folder: str | Path) -> None:
        """Write the model, or only the adapter under LoRA, so that `AutoModelForCausalLM.from_pretrained` loads it."""
        model = self.model
        if isinstance(model, PeftModel) and not self.name:  # An adapter would point to a base that is nowhere.
            model = copy.deepcopy(model).merge_and_unload()
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def _out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA has an exception of its own for this."""
    wordings = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in wordings)
