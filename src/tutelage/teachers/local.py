"""A frozen model in this process."""

from collections.abc import Sequence

from tutelage.model.head import Vocabulary
from tutelage.model.loading import Source, choose_device, choose_dtype, load_model
from tutelage.model.network import Network
from tutelage.model.options import Precision
from tutelage.model.policy import Policy
from tutelage.model.probe import probe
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
        """Without a device, a precision or a vocabulary of its own, it takes the student's."""
        self._policy = policy
        place = choose_device(device) if device else policy.network.device
        dtype = choose_dtype(precision or policy.options.precision, place)
        self.network = Network(load_model(model, place, dtype), vocabulary or policy.chat.vocabulary, dtype)
        probe(self.network)
        if note := self.network.abilities.note:
            policy.notes.append(f"The teacher {note}")

    def read(self, traces: Sequence[Trace]) -> Reading:
        return read_hidden(self.network, traces, self._policy.micro_batch_tokens)
