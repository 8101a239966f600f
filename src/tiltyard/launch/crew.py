"""Collectors in other processes, near or far, replaced when they die."""

import logging
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from tiltyard.errors import GameError, NoPlayersLeft, SettingsError
from tiltyard.launch.host import Death, Deliver, Host
from tiltyard.launch.pools import PoolPlan
from tiltyard.launch.worker import Failure

if TYPE_CHECKING:
    from tiltyard.runtime.messages import Orders, Report

logger = logging.getLogger(__name__)


class CollectorError(RuntimeError):
    """An exception in a collector process. Its traceback there is attached as a note."""


class HostedCrew:
    def __init__(
        self,
        plans: Sequence[PoolPlan],
        make_hosts: Callable[[Deliver], Sequence[Host]],
        should_stop: Callable[[], bool],
    ) -> None:
        """The hosts take the collectors in turn."""
        _require_picklable(plans[0].side_channels)
        self._plans = dict(enumerate(plans))  # of those that are not retired
        self._should_stop = should_stop
        self._deaths: Counter[int] = Counter()
        self._inbox: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        self._hosts = make_hosts(lambda index, message: self._inbox.put((index, message)))
        try:
            for index, plan in self._plans.items():
                self._host_of(index).start(index, plan)
        except BaseException:
            self.close()
            raise

    def receive(self, timeout: float) -> list["Report"]:
        try:
            mail = [self._inbox.get(timeout=timeout)]
        except Empty:
            return []
        while not self._inbox.empty():
            mail.append(self._inbox.get())
        reports: dict[int, Report] = {}
        for index, message in mail:
            if isinstance(message, logging.LogRecord):
                logging.getLogger(message.name).handle(message)
            elif isinstance(message, Failure):
                self._fail(index, message)
            elif isinstance(message, Death):
                reports.pop(index, None)  # its answer would reach the replacement
                self._replace(index, message)
            else:
                reports[index] = message
        return list(reports.values())

    def send(self, collector: int, orders: "Orders") -> None:
        if collector not in self._plans:
            return
        if orders.assignments:
            self._plans = {i: replace(plan, has_stepped=True) for i, plan in self._plans.items()}
        if orders.parameters is not None:  # a replacement starts in the present lesson
            self._plans[collector] = replace(self._plans[collector], parameters=orders.parameters)
        self._host_of(collector).send(collector, orders)

    def close(self) -> None:
        hosts, self._hosts = self._hosts, []
        for host in hosts:
            host.dismiss()  # all at once, so that they close their games side by side
        for host in hosts:
            host.close()

    def _host_of(self, index: int) -> Host:
        return self._hosts[index % len(self._hosts)]

    def _replace(self, index: int, death: Death) -> None:
        if index not in self._plans or self._should_stop():  # a signal may reach every process
            return
        self._deaths[index] += 1
        limit = self._plans[index].env.max_lifetime_restarts
        if limit < 0 or self._deaths[index] <= limit:
            logger.warning("Collector %d %s. Starting another, with new players.", index, death.how)
            self._host_of(index).start(index, self._plans[index])
            return
        reason = GameError(
            f"Collector {index} {death.how}, and has had its {limit} restarts. Check that its "
            "machine has memory to spare, or raise --max-lifetime-restarts."
        )
        self._retire(index, reason)

    def _fail(self, index: int, failure: Failure) -> None:
        error = failure.error or CollectorError(failure.summary)
        error.add_note(f"In collector {index}:\n{failure.traceback}")
        if not isinstance(error, NoPlayersLeft):
            raise error
        self._retire(index, error)

    def _retire(self, index: int, reason: GameError) -> None:
        del self._plans[index]
        if not self._plans:
            raise reason
        logger.warning("%s The other collectors go on.", reason)


def _require_picklable(factory: object) -> None:
    try:
        pickle.dumps(factory)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SettingsError(
            f"side_channels must reach the collectors' processes, but cannot ({error}). Give a "
            "function at the top level of a module, or use one collector without `threaded`."
        ) from error
