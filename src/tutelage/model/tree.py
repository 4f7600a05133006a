"""The token tree: sequences merged wherever they begin alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Trace:
    """A prompt, and the completion that a model is to score after it."""

    prompt: list[int]
    completion: list[int]

    @property
    def inputs(self) -> list[int]:
        """What the model reads. The last token is only predicted."""
        return self.prompt + self.completion[:-1]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion) - 1


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order, so that node k is on the path to node q exactly when k <= q < ends[k]."""

    ids: Ints
    positions: Ints
    ends: Ints
    paths: list[Ints]
    """The nodes of each sequence, in the order that the sequences were given."""

    @classmethod
    def of(cls, sequences: Sequence[list[int]]) -> Self:
        ids, positions, ends = np.zeros((3, sum(map(len, sequences))), dtype=np.int64)
        paths = [ids[:0]] * len(sequences)
        size, previous, path = 0, list[int](), ids[:0]
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared = shared_length(previous, sequence)
            new = np.arange(size, size + len(sequence) - shared)
            ids[new], positions[new] = sequence[shared:], np.arange(shared, len(sequence))
            size += len(new)
            paths[index] = path = np.concatenate([path[:shared], new])
            ends[path] = size
            previous = sequence
        return cls(ids[:size], positions[:size], ends[:size], paths)

    def __len__(self) -> int:
        return len(self.ids)

    def ancestors(self, node: int) -> Ints:
        return np.flatnonzero(self.ends[:node] > node)

    def prefixes(self) -> list[int]:
        """For each node, a name for the tokens up to and including it, which is the same in every tree."""
        path, names = [0], []
        for id_, position in zip(self.ids.tolist(), self.positions.tolist(), strict=True):
            path[position + 1 :] = [extended(path[position], id_)]
            names.append(path[-1])
        return names


def extended(prefix: int, id_: int) -> int:
    """The name of a prefix with one more token, which is a hash."""
    return hash((prefix, id_))


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def pack(traces: Sequence[Trace], budget: int) -> list[list[int]]:
    """Deal the indices of `traces` into trees of at most `budget` nodes.

    Traces with one prompt stay together unless they alone exceed the budget. A single trace is never split. The largest
    tree sets the peak of memory, so trees are evened out where that takes no more of them, and hardly more nodes.
    """
    trees, nodes = _fill(traces, budget)
    if len(trees) > 1 and (even := math.ceil(1.2 * nodes / len(trees))) < budget:
        evened, evened_nodes = _fill(traces, even)
        if len(evened) == len(trees) and evened_nodes <= 1.02 * nodes:
            return evened
    return trees


def _fill(traces: Sequence[Trace], budget: int) -> tuple[list[list[int]], int]:
    """Fill one tree after the other. Also returns how many nodes they have in all."""
    inputs = [trace.inputs for trace in traces]
    order = sorted(range(len(traces)), key=lambda index: (traces[index].prompt, traces[index].completion))

    def growth(tree: list[int], added: list[int]) -> int:
        before = [inputs[tree[-1]] if tree else [], *(inputs[index] for index in added)]
        return sum(len(inputs[i]) - shared_length(last, inputs[i]) for i, last in zip(added, before, strict=False))

    trees: list[list[int]] = []
    sizes: list[int] = []
    for _, members in groupby(order, key=lambda index: traces[index].prompt):
        group = list(members)
        for unit in [group] if growth([], group) <= budget else [[index] for index in group]:
            if not trees or sizes[-1] + growth(trees[-1], unit) > budget:
                trees.append([])
                sizes.append(0)
            sizes[-1] += growth(trees[-1], unit)
            trees[-1] += unit
    return trees, sum(sizes)
