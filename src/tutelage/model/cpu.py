"""Speed on a CPU. Other devices, and other precisions, take the plain path beside each function here."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from tutelage.model.patching import replaced_forward

FEW_ROWS = 96


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, so each step would have to map gigabytes of fresh pages."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. With few rows, as in decoding, BLAS is up to twice as fast when the weight is the left factor."""
    if not weight.is_cpu or weight.dtype != torch.float32 or not 1 < inputs.numel() // weight.shape[1] <= FEW_ROWS:
        return nn.functional.linear(inputs, weight, bias)
    product = torch.mm(weight, inputs.flatten(0, -2).T).T.contiguous().view(*inputs.shape[:-1], -1)
    return product if bias is None else product + bias


@contextmanager
def decoding(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The model's plain linear layers use `linear`."""
    with ExitStack() as stack:
        for module in model.modules() if device.type == "cpu" else ():
            if type(module) is nn.Linear and "forward" not in vars(module):
                stack.enter_context(replaced_forward(module, partial(_forward, module)))
        yield


def _forward(module: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, module.weight, module.bias)
