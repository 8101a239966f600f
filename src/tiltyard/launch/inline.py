"""One collector, taking turns with the learner in the trainer's own process."""

from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING

from tiltyard.launch.pools import PoolPlan

if TYPE_CHECKING:
    from tiltyard.runtime.collector import Collector
    from tiltyard.runtime.messages import Orders, Report


class InlineCrew:
    def __init__(self, plan: PoolPlan) -> None:
        self._seed = plan.seed
        self._pool = plan.open()

    @cached_property
    def _collector(self) -> "Collector":
        from tiltyard.runtime.collector import Collector  # once the players are starting

        return Collector(0, self._pool, self._seed)

    def receive(self, timeout: float) -> list["Report"]:
        collector, deadline = self._collector, monotonic() + timeout
        while not collector.report_is_due:
            if monotonic() > deadline:
                return []
            collector.play(timeout)
        return [collector.take_report()]

    def send(self, collector: int, orders: "Orders") -> None:
        self._collector.obey(orders)

    def close(self) -> None:
        self._pool.close()
