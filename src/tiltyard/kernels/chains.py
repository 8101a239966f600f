"""Python tasks that are worked through side by side, or bit by bit on a thread that has time.

The work is a run of rounds, each of a few chains of tasks. The chains of a round do not depend on
each other, so the result does not depend on the threads.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from threading import Lock
from time import perf_counter

from tiltyard.kernels.threads import ThreadPool

Task = Callable[[], None]
Round = Sequence[list[Task]]


class Chains:
    def __init__(self, pool: ThreadPool) -> None:
        self._pool, self._lock = pool, Lock()
        self._is_awaited = False
        self._seconds: dict[int, float] = {}  # that each chain took, when it was last run whole
        self._failure: Exception | None = None
        self.take(iter([]))

    def take(self, rounds: Iterator[Round]) -> None:
        """Each round is asked for when the one before is done."""
        with self._lock:
            self._rounds, self._begun = rounds, 0
            self._round: Round = []

    def start(self) -> None:
        """Go on with one other thread, which sees to the pool's other work between two tasks."""
        self._pool.start(self._do_one_task)

    def finish(self, rounds: int) -> None:
        """Return when so many rounds are done."""
        self._is_awaited = True
        with self._lock:
            self._is_awaited = False
            if self._failure:
                raise self._failure
            while self._begun - any(self._round) < rounds and self._has_tasks():
                # This thread takes the longest, which leaves the others time for other work.
                waiting = [index for index, chain in enumerate(self._round) if chain]
                waiting.sort(key=lambda index: -self._seconds.get(index, 0))
                self._pool.share([partial(self._do_chain, index) for index in waiting])

    def _has_tasks(self) -> bool:
        if not any(self._round):
            self._round = next(self._rounds, [])
            self._begun += 1
        return any(self._round)

    def _do_chain(self, index: int) -> None:
        chain, started = self._round[index], perf_counter()
        while chain:
            chain.pop(0)()
        self._seconds[index] = perf_counter() - started

    def _do_one_task(self) -> None:
        if self._is_awaited or not self._lock.acquire(blocking=False):
            return
        try:
            if self._failure or not self._has_tasks():
                return
            next(filter(None, self._round)).pop(0)()
        except Exception as error:
            self._failure = error
        finally:
            self._lock.release()
        self.start()
