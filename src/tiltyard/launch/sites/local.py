"""Everything on this machine."""

import multiprocessing
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from tiltyard.errors import LearnerLostError, SettingsError, TiltyardError
from tiltyard.launch.crew import HostedCrew
from tiltyard.launch.host import LocalHost
from tiltyard.launch.inline import InlineCrew
from tiltyard.launch.pools import PoolPlan, collector_count
from tiltyard.launch.worker import end_with_parent
from tiltyard.runtime.machine import usable_cores
from tiltyard.settings.run import RunSettings

if TYPE_CHECKING:
    from tiltyard.launch.group import Group
    from tiltyard.runtime.loop import Crew


class LocalSite:
    node = ""
    restarts_learners = False

    def __init__(self, settings: RunSettings) -> None:
        cores = usable_cores()
        self._learners = _learner_count(settings)
        self._overlaps = any(b.overlaps for b in settings.behaviors_by_place.values())
        self.collectors = collector_count(settings.env_settings, cores)
        self.threads = settings.torch_settings.threads or max(cores // self._learners, 1)

    def start_crew(self, plans: Sequence[PoolPlan], should_stop: Callable[[], bool]) -> "Crew":
        if len(plans) == 1 and not self._overlaps:
            return InlineCrew(plans[0])
        return HostedCrew(plans, lambda deliver: [LocalHost(deliver)], should_stop)

    @contextmanager
    def start_learners(self) -> Iterator["Group | None"]:
        if self._learners == 1:
            yield None
            return
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory(prefix="tiltyard-", ignore_cleanup_errors=True) as folder:
            meeting = str(Path(folder, "meeting"))
            processes = [
                context.Process(
                    target=_follow, args=(meeting, rank, self._learners, self.threads), daemon=True
                )
                for rank in range(1, self._learners)
            ]
            for process in processes:
                process.start()
            try:
                yield _meet(meeting, 0, self._learners)
            finally:
                deadline = monotonic() + 1
                for process in processes:
                    process.join(max(deadline - monotonic(), 0))
                    process.kill()
                    process.join()

    def close(self) -> None:
        """Nothing outlasts the crew and the learners."""


def _learner_count(settings: RunSettings) -> int:
    asked, torch_settings = settings.distributed_settings.num_learners, settings.torch_settings
    if (asked or 1) == 1 and not torch_settings.multi_gpu:
        return 1
    import torch  # only now: a lone learner's players start before torch is loaded

    from tiltyard.backends.devices import require_device

    require_device(torch_settings)
    if not (torch_settings.named_device or "").startswith("cuda"):
        return asked or 1
    gpus = torch.cuda.device_count()
    if asked and asked > gpus:
        raise SettingsError(
            f"{asked} learners need a GPU each, but this machine has {gpus}. "
            "Lower --num-learners, or use --cpu."
        )
    return asked or gpus


def _meet(meeting: str, rank: int, size: int) -> "Group":
    from torch.distributed import FileStore

    from tiltyard.launch.group import Group

    return Group(FileStore(meeting, size), "learners", rank, size, "127.0.0.1")


def _follow(meeting: str, rank: int, size: int, threads: int) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # the first learner saves, then dismisses us
        signal.signal(stop, signal.SIG_IGN)
    end_with_parent()
    from tiltyard.launch.learners import run_follower

    try:
        with suppress(LearnerLostError):  # the first learner tells the user
            run_follower(_meet(meeting, rank, size), threads, rank, LocalSite.node)
    except TiltyardError as error:
        sys.exit(f"Error in learner {rank}: {error}")
