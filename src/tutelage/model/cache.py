"""Decoding on the token tree.

Keys and values lie on three shelves, allocated once: what all prompts share, the rest of each prompt, and each
sample's own tokens. A step reads each entry of a shelf once, for all the samples that can see it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count

import numpy as np
import torch
from torch import Tensor

from tutelage.model.attention import Scoring, TreeLayout, View
from tutelage.model.network import Network
from tutelage.model.tree import Tree, shared_length


class _Shelf:
    """Keys and values as [slots, heads, length, width], for each attention call of a forward."""

    def __init__(self, slots: int, length: int) -> None:
        self.slots, self.length = slots, length
        self.layers: list[tuple[Tensor, Tensor]] = []

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if index == len(self.layers):
            shape = (self.slots, key.shape[1], self.length)
            self.layers.append((key.new_zeros(*shape, key.shape[3]), value.new_zeros(*shape, value.shape[3])))
        return self.layers[index]


class _Reader:
    """Multiplies each row by its slot of a shelf, with the rows that share a slot stacked into one product."""

    def __init__(self, shelf: _Shelf, slots: list[int], length: int, device: torch.device) -> None:
        self.shelf, self.length, self.used = shelf, length, max(slots) + 1
        self._direct = slots == list(range(len(slots)))
        seats = [count() for _ in range(self.used)]
        seat = [next(seats[slot]) for slot in slots]
        grid = np.zeros((self.used, max(seat) + 1), dtype=np.int64)
        grid[slots, seat] = np.arange(len(slots))
        places = np.array(slots) * grid.shape[1] + seat
        # Until a sample finishes, the rows already lie as the grid has them.
        in_order = np.array_equal(grid.ravel(), np.arange(len(slots)))
        self._moves = None if in_order else [torch.as_tensor(array, device=device) for array in (grid.ravel(), places)]

    def multiply(self, rows: Tensor, states: Tensor) -> Tensor:
        """[rows, heads, group, a] times [slots, heads, a, b] gives [rows, heads, group, b]."""
        if self._direct:
            return rows @ states
        _, heads, group, width = rows.shape
        seated = rows.index_select(0, self._moves[0]) if self._moves else rows
        stacked = seated.view(self.used, -1, heads, group, width).transpose(1, 2).reshape(self.used, heads, -1, width)
        product = (stacked @ states).view(self.used, heads, -1, group, states.shape[3]).transpose(1, 2).flatten(0, 1)
        return product.index_select(0, self._moves[1]) if self._moves else product

    def states(self, layer: int, which: int) -> Tensor:
        return self.shelf.layers[layer][which][: self.used, :, : self.length]


@dataclass
class _Row:
    slot: int
    prompt_length: int
    decoded: int = 0


class TreeDecoder:
    """Decodes many samples in step. Prompts join while there is room, and finished samples leave."""

    def __init__(self, network: Network, prompts: Sequence[list[int]], samples: int, steps: int, budget: int) -> None:
        """Make room, within `budget` tokens, for `samples` rows of `steps` tokens after each of the `prompts`."""
        self._network, self._device = network, network.device
        # Each prompt keeps its last token to itself, so that admitting it always computes something.
        common = len(reduce(lambda a, b: a[: shared_length(a, b)], (prompt[:-1] for prompt in prompts)))
        rest = max(map(len, prompts)) - common
        slots = max(1, min(len(prompts), (budget - common) // (rest + samples * steps)))
        self.capacity = max(1, min(slots * samples, (budget - common - slots * rest) // steps))
        self._common, self._prompts, self._own = _Shelf(1, common), _Shelf(slots, rest), _Shelf(self.capacity, steps)
        self._rows: list[_Row] = []
        self._readers: list[_Reader] = []
        self._layer = count()

    @property
    def bytes_per_token(self) -> int:
        return sum(states[0, :, 0].nbytes for layer in self._prompts.layers for states in layer)

    def room(self) -> tuple[int, int]:
        """How many more prompts and rows fit."""
        return len(self._free_slots()), self.capacity - len(self._rows)

    def admit(self, prompts: Sequence[list[int]], samples: Sequence[int]) -> Tensor:
        """Append `samples[i]` rows for prompt i, and return the state that predicts each one's first token."""
        tree, slots = Tree.of(prompts), self._free_slots()[: len(prompts)]
        start = self._common.length if self._common.layers else 0
        prefill = _Prefill(tree, start, self._common, self._prompts, slots, self._device)
        ids, positions = (torch.from_numpy(array[start:]).to(self._device) for array in (tree.ids, tree.positions))
        hidden = self._network.run_layout(prefill, ids, positions)
        for prompt, slot, rows in zip(prompts, slots, samples, strict=True):
            self._rows += [_Row(slot, len(prompt)) for _ in range(rows)]
        self._readers = []
        return hidden[torch.from_numpy(np.repeat([path[-1] - start for path in tree.paths], samples))]

    def retire(self, finished: Sequence[bool]) -> list[int]:
        """Drop the finished rows. Returns the former index of each row that stays; the last rows fill the gaps."""
        order = list(range(finished.count(False)))
        gaps = [row for row in order if finished[row]]
        movers = [row for row in range(len(order), len(finished)) if not finished[row]]
        for gap, mover in zip(gaps, movers, strict=True):
            order[gap] = mover
        if gaps:
            length = max(self._rows[mover].decoded for mover in movers)
            target, source = (torch.tensor(rows, device=self._device) for rows in (gaps, movers))
            for states in (states for layer in self._own.layers for states in layer):
                states[target, :, :length] = states[source, :, :length]
        if len(order) < len(finished):
            self._rows, self._readers = [self._rows[row] for row in order], []
        return order

    def step(self, ids: Tensor) -> Tensor:
        """Append one token to every row, and return the states that predict the next."""
        if not self._readers:
            self._arrange()
        self._readers[-1].length = max(row.decoded for row in self._rows) + 1
        self._layer = count()
        hidden = self._network.run_layout(self, ids, self._prompt_lengths + self._decoded)
        self._decoded += 1
        for row in self._rows:
            row.decoded += 1
        return hidden

    def attend(self, query: Tensor, key: Tensor, value: Tensor, view: View, scoring: Scoring) -> Tensor:
        layer = next(self._layer)
        for states, new in zip(self._own.layer(layer, key, value), (key, value), strict=True):
            states[self._indices, :, self._decoded] = new[0].transpose(0, 1)
        view.biases = view.biases or [self._bias(view)]
        rows = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
        products = torch.cat([reader.multiply(rows, reader.states(layer, 0).mT) for reader in self._readers], -1)
        weights = scoring.weights(products[:, :, :, None], view.biases[0])[:, :, :, 0].to(value.dtype)
        shares = zip(self._readers, weights.split([reader.length for reader in self._readers], -1), strict=True)
        output = reduce(torch.add, (reader.multiply(share, reader.states(layer, 1)) for reader, share in shares))
        return output.flatten(1, 2)[None].contiguous()

    def _free_slots(self) -> list[int]:
        return sorted(set(range(self._prompts.slots)) - {row.slot for row in self._rows})

    def _arrange(self) -> None:
        rows, device, common = self._rows, self._device, self._common.length
        self._readers = [
            *([_Reader(self._common, [0] * len(rows), common, device)] if common else []),
            _Reader(self._prompts, [row.slot for row in rows], max(row.prompt_length for row in rows) - common, device),
            _Reader(self._own, list(range(len(rows))), 0, device),
        ]
        self._indices = torch.arange(len(rows), device=device)
        self._prompt_lengths = torch.tensor([row.prompt_length for row in rows], device=device)
        self._decoded = torch.tensor([row.decoded for row in rows], device=device)

    def _bias(self, view: View) -> Tensor:
        lengths, decoded = self._prompt_lengths[:, None], self._decoded[:, None]
        in_prompt = torch.arange(self._common.length + self._readers[-2].length, device=self._device)
        in_own = torch.arange(self._readers[-1].length, device=self._device)
        positions = torch.cat([in_prompt.expand(len(lengths), -1), lengths + in_own], 1)
        written = torch.cat([in_prompt < lengths, in_own <= decoded], 1)
        return view.bias(written, lengths + decoded, positions, torch.float32)[:, None, None, None]


class _Prefill:
    """Attention over a tree of prompts that also shelves their keys and values."""

    def __init__(
        self, tree: Tree, start: int, common: _Shelf, prompts: _Shelf, slots: list[int], device: torch.device
    ) -> None:
        self._layout, self._start = TreeLayout(tree, device, start=start), start
        self._common, self._prompts, self._layer = common, prompts, count()
        rests = [path[common.length :] for path in tree.paths]
        self._nodes = torch.from_numpy(np.concatenate(rests)).to(device)
        self._slots = torch.from_numpy(np.repeat(slots, [len(rest) for rest in rests])).to(device)
        self._offsets = torch.from_numpy(np.concatenate([np.arange(len(rest)) for rest in rests])).to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, view: View, scoring: Scoring) -> Tensor:
        layer = next(self._layer)
        shelves = zip(self._common.layer(layer, key, value), self._prompts.layer(layer, key, value), strict=True)
        whole = []
        for (common, prompts), new in zip(shelves, (key, value), strict=True):
            if self._start:
                new = torch.cat([common, new], 2)
            else:
                common.copy_(new[:, :, : self._common.length])
            prompts[self._slots, :, self._offsets] = new[0, :, self._nodes].transpose(0, 1)
            whole.append(new)
        return self._layout.attend(query, whole[0], whole[1], view, scoring)
