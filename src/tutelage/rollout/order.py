"""The order in which rows are trained on."""

import numpy as np


class Order:
    """Every epoch is a fresh shuffle. `position`, the number of rows taken so far, is all the state there is."""

    def __init__(self, rows: int, seed: int) -> None:
        self.position = 0
        self._rows, self._seed = rows, seed
        self._epoch, self._shuffle = -1, np.arange(0)

    def upcoming(self, count: int) -> list[int]:
        """The next rows. Whoever takes them moves `position` on."""
        return [self._row(position) for position in range(self.position, self.position + count)]

    def _row(self, position: int) -> int:
        epoch, offset = divmod(position, self._rows)
        if epoch != self._epoch:
            self._epoch, self._shuffle = epoch, np.random.default_rng([self._seed, epoch]).permutation(self._rows)
        return int(self._shuffle[offset])
