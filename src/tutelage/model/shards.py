"""Weights that are spread over the ranks, and passes without gradient on them. All of it is collective."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers import GradientCheckpointingLayer

from tutelage.errors import require
from tutelage.model.head import Squash
from tutelage.model.network import Network
from tutelage.model.ranks import Ranks


@cache
def mesh(device_type: str) -> DeviceMesh:
    return init_device_mesh(device_type, (dist.get_world_size(),))


def whole(tensor: Tensor) -> Tensor:
    """The value of a tensor, however an engine has sharded it."""
    if isinstance(tensor, DTensor):
        with torch.no_grad():
            return tensor.full_tensor().detach()
    if hasattr(tensor, "ds_id"):
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters([tensor]):
            return tensor.detach().clone()
    return tensor.detach()


def shard(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy of this rank's rows of a tensor that all ranks have."""
    if tensor.ndim == 0:
        return tensor.detach().to(device, copy=True)
    return distribute_tensor(tensor.detach().to(device), mesh(device.type), [Shard(0)], src_data_rank=None).clone()


def like(target: Tensor, value: Tensor) -> Tensor:
    """A whole `value`, laid out as `target` is."""
    return shard(value, target.device) if isinstance(target, DTensor) else value.to(target.device)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The units in which weights are gathered: the model's layers, less those that share weights with anything."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    nested = {inner for layer in layers for inner in layer.modules() if inner is not layer}
    return [layer for layer in layers if layer not in nested and all(uses[id(w)] == 1 for w in layer.parameters())]


class Replica:
    """A twin of a network that has no weights of its own, and borrows them from shards.

    Sampling, teachers and saving all run on a replica, so the engines see nothing but the student's training passes.
    """

    def __init__(self, network: Network, ranks: Ranks, device: torch.device) -> None:
        require(
            isinstance(network.abilities.finish, Squash) and not getattr(network.model, "is_quantized", False),
            f"This {type(network.model).__name__} cannot be sharded: it is quantised, or does more to its logits than "
            "to scale and cap them. Use engine=ddp, or give a teacher a device of its own.",
        )
        self._ranks, self._device = ranks, device
        self._bytes = sum(weight.nbytes for weight in network.parameters())
        hollow = {id(w): nn.Parameter(w.new_empty(0, device=device), requires_grad=False) for w in network.parameters()}
        self.network = copy.deepcopy(network, hollow).to(device)
        self._weights = dict(self.network.model.named_parameters())
        names = {weight: name for name, weight in self._weights.items()}
        self._layers = {layer: [names[w] for w in layer.parameters()] for layer in layers_of(self.network.model)}
        in_layers = {name for layer in self._layers.values() for name in layer}
        self._outside = [name for name in self._weights if name not in in_layers]

    def fits(self, spare_bytes: int) -> bool:
        """Whether every rank has room for all the weights at once, and `spare_bytes` more."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info(self._device)[0]
        else:
            free = psutil.virtual_memory().available // self._ranks.size
        return self._ranks.least(free - spare_bytes) > 1.2 * self._bytes

    @contextmanager
    def gathered(self, shards: Mapping[str, Tensor], *, to_save: bool = False) -> Iterator[Network]:
        """With all these weights in place, so that each rank runs at its own pace.

        With `to_save` only the first rank keeps them, on the host.
        """
        try:
            for name, tensor in shards.items():
                value = whole(tensor)
                if not (to_save and self._ranks.rank):
                    self._weights[name].data = value.cpu() if to_save else value
            yield self.network
        finally:
            self._drop(shards)

    @contextmanager
    def streamed(self, shards: Mapping[str, Tensor]) -> Iterator[Network]:
        """With one layer's weights at a time. A rank that has finished goes on lending its shards until all have."""
        with self.gathered({name: shards[name] for name in self._outside}), ExitStack() as stack:
            for index, (layer, names) in enumerate(self._layers.items()):
                stack.enter_context(layer.register_forward_pre_hook(partial(self._fetch, shards, index)))
                stack.enter_context(layer.register_forward_hook(partial(self._drop, names), always_call=True))
            try:
                yield self.network
            finally:
                self._fetch(shards, len(self._layers))

    def _fetch(self, shards: Mapping[str, Tensor], wanted: int, *_: object) -> None:
        """The ranks gather the lowest layer that any of them wants, until it is this rank's turn."""
        layers = list(self._layers.values())
        while (index := self._ranks.least(wanted)) < len(layers):
            values = {name: whole(shards[name]) for name in layers[index]}
            if index == wanted:
                for name, value in values.items():
                    self._weights[name].data = value
                return

    def _drop(self, names: Iterable[str], *_: object) -> None:
        for name in names:
            self._weights[name].data = self._weights[name].new_empty(0, device=self._device)
