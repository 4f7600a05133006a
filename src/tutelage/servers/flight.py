"""Requests that run in the background."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Flight(Generic[T]):
    """Starts the `jobs` in order, `concurrency` at a time. The first failure fails them all, and no more are started.

    The threads are daemons, unlike an executor's, so an interrupted run does not wait for a slow server.
    """

    def __init__(self, jobs: Sequence[Callable[[], T]], concurrency: int) -> None:
        self._waiting = deque(enumerate(jobs))
        self._results: dict[int, T] = {}
        self._failure: BaseException | None = None
        self._changed = threading.Condition()
        for _ in range(min(concurrency, len(jobs))):
            threading.Thread(target=self._work, daemon=True).start()

    def result(self, index: int) -> T:
        self.wait(index)
        if self._failure is not None:
            raise self._failure
        return self._results[index]

    def wait(self, index: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: index in self._results or self._failure is not None)

    def cancel(self) -> None:
        with self._changed:
            self._waiting.clear()

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._waiting or self._failure is not None:
                    return
                index, job = self._waiting.popleft()
            try:
                self._results[index] = job()
            except BaseException as error:  # Even an exit, or `result` would wait for ever.
                self._failure = self._failure or error
            with self._changed:
                self._changed.notify_all()
