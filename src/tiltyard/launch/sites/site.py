"""The seam between a run and the machines under it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from tiltyard.launch.pools import PoolPlan

if TYPE_CHECKING:
    from tiltyard.launch.group import Group
    from tiltyard.runtime.loop import Crew


class Site(Protocol):
    """The process that has the site is the coordinator, and the first learner."""

    node: str  # this machine's name in summaries; empty if it is the only one
    collectors: int
    threads: int  # of the first learner
    local_rank: int  # which of this machine's GPUs is the first learner's
    restarts_learners: bool

    def start_crew(self, plans: Sequence[PoolPlan], should_stop: Callable[[], bool]) -> "Crew": ...

    def start_learners(
        self, should_stop: Callable[[], bool]
    ) -> AbstractContextManager["Group | None"]:
        """None if there are no others. A stop while they start raises KeyboardInterrupt."""

    def close(self) -> None: ...
