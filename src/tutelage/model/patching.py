"""Changing what a module does, for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if before is not None:
            vars(module)["forward"] = before


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the module's forward is that of `kind` itself, and of no subclass or wrapper."""
    return type(module) is kind and "forward" not in vars(module)
