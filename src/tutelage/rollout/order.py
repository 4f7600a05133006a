"""The order in which rows are trained on."""

import numpy as np


class Order:
    """Every epoch is a fresh shuffle. `position`, the number of rows taken so far, is all the state there is."""

    def __init__(self, rows: int, seed: int) -> None:
        self.position = 0
        self._rows, self._seed = rows, seed
        self._epoch, self._shuffle = -1, np.arange(0)

    def take(self) -> int:
        epoch, offset = divmod(self.position, self._rows)
        if epoch != self._epoch:
            self._epoch, self._shuffle = epoch, np.random.default_rng([self._seed, epoch]).permutation(self._rows)
        self.position += 1
        return int(self._shuffle[offset])
