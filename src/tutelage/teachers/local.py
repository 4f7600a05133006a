"""A frozen model in this process."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch

from tutelage.model.head import Vocabulary
from tutelage.model.loading import Source, choose_device, choose_dtype, load_model
from tutelage.model.network import Network
from tutelage.model.options import Precision
from tutelage.model.policy import Policy
from tutelage.model.probe import probe
from tutelage.model.shards import Replica, shard
from tutelage.model.tree import Trace
from tutelage.teachers.base import Reading, read_hidden


class LocalTeacher:
    def __init__(
        self,
        model: Source,
        policy: Policy,
        device: str | None,
        precision: Precision | None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        """What is not given is the student's. Without a device of its own it is sharded if the student is."""
        self._policy = policy
        place = choose_device(device) if device else policy.device
        dtype = choose_dtype(precision or policy.options.precision, place)
        sharded = policy.options.sharded and not device
        loaded = load_model(model, torch.device("cpu") if sharded else place, dtype)
        self.network = Network(loaded, vocabulary or policy.chat.vocabulary, dtype)
        probe(self.network)
        if note := self.network.abilities.note:
            policy.notes.append(f"The teacher {note}")
        self._replica = Replica(self.network, policy.ranks, place) if sharded else None
        self.shards = {name: shard(weight, place) for name, weight in loaded.named_parameters() if sharded}
        self.network = self._replica.network if self._replica else self.network

    def read(self, traces: Sequence[Trace]) -> Reading:
        with self._replica.streamed(self.shards) if self._replica else nullcontext():
            return read_hidden(self._policy, self.network, traces)
