"""Collectors in processes of their own, replaced when they die."""

import logging
import multiprocessing
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from time import monotonic
from typing import TYPE_CHECKING

from tiltyard.errors import GameError, NoPlayersLeft
from tiltyard.launch.channel import Channel
from tiltyard.launch.pools import PoolPlan
from tiltyard.launch.worker import Failure, run_collector

if TYPE_CHECKING:
    from tiltyard.runtime.messages import Orders, Report

logger = logging.getLogger(__name__)

_CLOSING_SECONDS = 5.0


class CollectorError(RuntimeError):
    """An exception in a collector process. Its traceback there is attached as a note."""


class _Worker:
    def __init__(self, index: int, plan: PoolPlan) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.channel = Channel(self.pipe)
        level = logging.getLogger("tiltyard").getEffectiveLevel()
        self.process = context.Process(
            target=run_collector, args=(index, plan, theirs, level), name=f"collector-{index}"
        )
        self.process.start()
        theirs.close()

    def end(self, deadline: float) -> int | None:
        self.channel.close()
        self.process.join(max(deadline - monotonic(), 0))
        self.process.kill()
        self.process.join()
        return self.process.exitcode


class ProcessCrew:
    def __init__(self, plans: Sequence[PoolPlan], should_stop: Callable[[], bool]) -> None:
        self._plans = list(plans)
        self._should_stop = should_stop
        self._deaths: Counter[int] = Counter()
        self._workers: dict[int, _Worker] = {}
        try:
            for index, plan in enumerate(plans):
                self._workers[index] = _Worker(index, plan)
        except BaseException:
            self.close()
            raise

    def receive(self, timeout: float) -> list["Report"]:
        ready = wait([worker.pipe for worker in self._workers.values()], timeout)
        reports = []
        for index, worker in list(self._workers.items()):
            if worker.pipe not in ready:
                continue
            try:
                message = worker.channel.receive()
            except (EOFError, OSError):
                self._replace(index)
                continue
            if isinstance(message, logging.LogRecord):
                logging.getLogger(message.name).handle(message)
            elif isinstance(message, Failure):
                self._fail(index, message)
            else:
                reports.append(message)
        return reports

    def send(self, collector: int, orders: "Orders") -> None:
        if orders.parameters is not None:  # a replacement starts in the present lesson
            self._plans[collector] = replace(self._plans[collector], parameters=orders.parameters)
        with suppress(OSError):  # the next `receive` finds it dead
            self._workers[collector].channel.send(orders)

    def close(self) -> None:
        workers, self._workers = self._workers.values(), {}
        for worker in workers:
            worker.channel.close()  # all at once, so that they close their games side by side
        deadline = monotonic() + _CLOSING_SECONDS
        for worker in workers:
            worker.end(deadline)

    def _replace(self, index: int) -> None:
        status = self._workers.pop(index).end(monotonic() + 1)
        if self._should_stop():
            return  # the signal went to the whole process group
        self._deaths[index] += 1
        limit = self._plans[index].env.max_lifetime_restarts
        death = f"Collector {index} died with exit status {status}"
        if limit < 0 or self._deaths[index] <= limit:
            logger.warning("%s. Starting another, with new players.", death)
            self._workers[index] = _Worker(index, self._plans[index])
        else:
            self._retire(
                GameError(
                    f"{death}, and has had its {limit} restarts. Check that the machine has "
                    "memory to spare, or raise --max-lifetime-restarts."
                )
            )

    def _fail(self, index: int, failure: Failure) -> None:
        error = failure.error or CollectorError(failure.summary)
        error.add_note(f"In collector {index}:\n{failure.traceback}")
        if not isinstance(error, NoPlayersLeft):
            raise error
        self._workers.pop(index).end(monotonic() + _CLOSING_SECONDS)
        self._retire(error)

    def _retire(self, reason: GameError) -> None:
        if not self._workers:
            raise reason
        logger.warning("%s The other collectors go on.", reason)
