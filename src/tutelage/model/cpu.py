"""Speed on a CPU. Other devices, and other precisions, take the plain path beside each function here."""

import ctypes
import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from tutelage.model.patching import is_plain, replaced_forwards

FEW_ROWS = 256
PANEL_SIZES = range(48, 15, -1)


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, so each step would have to map gigabytes of fresh pages."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


class Product:
    """`F.linear` with a given weight and bias.

    With few rows, as in decoding and the head, MKL is up to twice as fast on a batch of narrow panels, which are views of the weight.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        sizes = PANEL_SIZES if _suits(weight) and torch.backends.mkl.is_available() else ()
        size = next((size for size in sizes if len(weight) % size == 0), None)
        self._panels = weight.unflatten(0, (-1, size)).mT if size else None

    def __call__(self, inputs: Tensor) -> Tensor:
        *rows, width = inputs.shape
        if self._panels is None or not 0 < inputs.numel() <= FEW_ROWS * width:
            return nn.functional.linear(inputs, self._weight, self._bias)
        repeated = (inputs if rows[:-1] == [1] else inputs.reshape(-1, width)).expand(self._panels.shape[0], -1, -1)
        product = torch.bmm(repeated, self._panels).transpose(0, 1).reshape(*rows, -1)
        return product if self._bias is None else product.add_(self._bias)


def decoding(model: nn.Module) -> AbstractContextManager[None]:
    """For passes without gradient: linear layers use `Product`, and adapters skip peft's bookkeeping."""
    return replaced_forwards({module: forward for module in model.modules() if (forward := _quick_forward(module))})


def _quick_forward(module: Any) -> Callable[[Tensor], Tensor] | None:
    if is_plain(module, nn.Linear) and _suits(module.weight):
        return Product(module.weight, module.bias)
    if not is_plain(module, lora.Linear) or module.lora_variant or module.merged or module.disable_adapters:
        return None
    name, *others = module.active_adapters
    if others or name not in module.lora_A or module.lora_B[name].bias is not None:
        return None
    down, up = module.lora_A[name].weight, module.lora_B[name].weight
    if not all(map(_suits, (module.base_layer.weight, down, up))):
        return None
    return partial(_adapted, module.base_layer, down, up * module.scaling[name])


def _adapted(base: nn.Module, down: Tensor, up: Tensor, inputs: Tensor) -> Tensor:
    return torch.add(base(inputs), nn.functional.linear(nn.functional.linear(inputs, down), up))


def _suits(weight: Tensor) -> bool:
    """A float32 matrix that will not be cast, and no placeholder for one that is gathered later."""
    return weight.is_cpu and weight.dtype == torch.float32 and weight.ndim == 2 and not torch.is_autocast_enabled("cpu")
