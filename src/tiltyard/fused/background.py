"""Gradient steps that other threads go on making while the game plays."""

from collections.abc import Callable

from tiltyard.metrics.statistics import Statistics
from tiltyard.networks.model import Model

# Weights x rows. A save waits for these steps, which then take a second or two.
MOST_WORK_LEFT = 4 * 10**10


class BackgroundSteps:
    """Whatever reads the model waits for them. When that happens changes no result."""

    def __init__(self, model: Model, statistics: Statistics) -> None:
        self._wait: Callable[[], None] | None = None
        self._afterwards: list[Callable[[], None]] = []
        model.before_reading, statistics.before_drain = self.wait, self.finish

    def begin(self, wait: Callable[[], None]) -> None:
        """`wait` returns when the steps are made. The last ones must be finished."""
        self._wait = wait

    def then(self, action: Callable[[], None]) -> None:
        """Do it when the steps are finished, which is at once if there are none."""
        if self._wait:
            self._afterwards.append(action)
        else:
            action()

    def wait(self) -> None:
        if self._wait:
            self._wait()

    def finish(self) -> None:
        self.wait()
        actions, self._afterwards, self._wait = self._afterwards, [], None
        for action in actions:
            action()
