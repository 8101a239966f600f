"""Running the independent parts of a gradient side by side."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from threading import local
from typing import Generic, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")

# Waking a thread takes about as long as this many multiply-adds of a forward pass, with the
# backward pass that goes with them.
_WORTH_A_THREAD = 3_000_000
_OPENBLAS_THREADS = "OPENBLAS_NUM_THREADS"  # which it reads as it loads
_ACCELERATE = "/System/Library/Frameworks/Accelerate.framework/Accelerate"


class ThreadPool:
    def __init__(self, cores: int) -> None:
        self.cores = cores
        self._threads = ThreadPoolExecutor(max(cores - 1, 1), "tiltyard-learner", _limit_accelerate)

    def count_for(self, multiply_adds: int) -> int:
        """How many threads this much work deserves."""
        return max(min(self.cores, multiply_adds // _WORTH_A_THREAD), 1)

    def run(self, tasks: Sequence[Callable[[], T]], multiply_adds: int) -> list[T]:
        """The tasks must release the interpreter lock for most of their time."""
        if self.count_for(multiply_adds) == 1:
            return [task() for task in tasks]
        return self.share(tasks)

    def over_rows(
        self, task: Callable[[slice], T], rows: int, multiply_adds: int, most_parts: int
    ) -> list[T]:
        """As `run`, with a part of the rows for each thread that the work deserves."""
        count = max(min(self.count_for(multiply_adds), rows, most_parts), 1)
        edges = pairwise(rows * index // count for index in range(count + 1))
        return self.share([partial(task, slice(*each)) for each in edges])

    def share(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """As `run`, for tasks that are always worth a thread. This one takes the first."""
        if self.cores == 1:
            return [task() for task in tasks]
        others = {index: self._threads.submit(tasks[index]) for index in range(1, len(tasks))}
        results = {0: tasks[0]()}
        for index in reversed(others):
            if others[index].cancel():  # no other thread has been free for it yet
                results[index] = tasks[index]()
        return [
            results[index] if index in results else others[index].result()
            for index in range(len(tasks))
        ]

    def start(self, task: Callable[..., None], *arguments: object) -> None:
        """Run it on another thread, once one is free."""
        self._threads.submit(task, *arguments)

    def close(self) -> None:
        self._threads.shutdown()


class PerThread(local, Generic[T]):
    """Each thread finds a `value` of its own, such as room to work in."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.value = make()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """A pool spreads the work. BLAS's own threads would spin on the cores that players need."""
    loaded = ThreadpoolController().select(user_api="blas")
    counts = {each["filepath"]: each["num_threads"] for each in loaded.info()}
    # Numba takes SciPy's BLAS, which is slow to load, and only when a product is large enough.
    setting, os.environ[_OPENBLAS_THREADS] = os.environ.get(_OPENBLAS_THREADS), "1"
    loaded.limit(limits=1)
    _limit_accelerate()
    try:
        yield
    finally:
        _limit_accelerate(to_one_thread=False)
        os.environ.pop(_OPENBLAS_THREADS, None)
        if setting is not None:
            os.environ[_OPENBLAS_THREADS] = setting
        usual = max(counts.values(), default=1)
        for library in ThreadpoolController().select(user_api="blas").lib_controllers:
            library.set_num_threads(counts.get(library.filepath, usual))


def _limit_accelerate(to_one_thread: bool = True) -> None:
    """threadpoolctl does not know Apple's BLAS, whose setting is each calling thread's own."""
    if sys.platform == "darwin":
        with suppress(AttributeError):  # before macOS 15
            ctypes.CDLL(_ACCELERATE).BLASSetThreading(int(to_one_thread))
