"""One opening of a run: its folder, games and learners, which stay up until it is closed."""

import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from tiltyard.checkpoints import layout
from tiltyard.checkpoints.folder import RunFolder
from tiltyard.checkpoints.initial import check_initial_sources
from tiltyard.checkpoints.status import TrainingStatus
from tiltyard.curriculum.league import League
from tiltyard.curriculum.lessons import Curriculum
from tiltyard.launch.pools import PoolPlan
from tiltyard.launch.sites.site import Site
from tiltyard.metrics.summary import Summary
from tiltyard.metrics.timers import Timers
from tiltyard.settings.parameters import read_files
from tiltyard.settings.run import RunSettings
from tiltyard.unity.channels import ChannelFactory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hooks:
    """What the caller adds to a run."""

    should_stop: Callable[[], bool]
    listeners: Sequence[Callable[[Summary], object]] = ()
    side_channels: ChannelFactory | None = None


class Session:
    def __init__(
        self, settings: RunSettings, site: Site, hooks: Hooks, played: RunSettings | None
    ) -> None:
        """It takes over the site. `played` are the last session's settings, if there was one."""
        self._played = played
        self.restarts_learners = site.restarts_learners
        with ExitStack() as stack:
            stack.callback(site.close)
            self._open(settings, site, hooks, stack)
            self._stack = stack.pop_all()

    def connect(self) -> None:
        from tiltyard.launch.learners import own_thread_counts
        from tiltyard.runtime.loop import connect

        with own_thread_counts():
            connect(self.coordinator, self._crew)

    def train(self, steps: int | None) -> None:
        from tiltyard.launch.learners import own_thread_counts
        from tiltyard.runtime.loop import train

        with own_thread_counts():
            train(self.coordinator, self._crew, steps)

    def close(self) -> None:
        self._stack.close()

    def _open(self, settings: RunSettings, site: Site, hooks: Hooks, stack: ExitStack) -> None:
        env, options, timers = settings.env_settings, settings.checkpoint_settings, Timers()
        seed = secrets.randbelow(10000) if env.seed == -1 else env.seed
        check_initial_sources(settings)
        read_files(settings.environment_parameters)
        folder = stack.enter_context(RunFolder(options))
        # An earlier run's record stays until its checkpoints have been found to fit.
        if not (folder.path / layout.CONFIGURATION).exists():
            folder.write_configuration(settings)
        if self._played and not options.inference:
            _forget_another_game(folder.status, self._played, settings)
        parameters = settings.with_sampler_seeds(seed).environment_parameters or {}
        curriculum = Curriculum(parameters, folder.saved_lessons(), options.lesson)
        logger.info("The run's seed is %d.", seed)
        curriculum.announce()
        plan = PoolPlan(
            env,
            settings.engine_settings,
            range(env.environments),
            seed,
            folder.log_dir,
            curriculum.samplers(),
            logging.getLogger("tiltyard").getEffectiveLevel(),
            side_channels=hooks.side_channels,
        )
        count = site.collectors
        plans = [replace(plan, env_ids=plan.env_ids[index::count]) for index in range(count)]
        self._crew = stack.enter_context(closing(site.start_crew(plans, hooks.should_stop)))
        group = stack.enter_context(site.start_learners(hooks.should_stop))

        # These take seconds to import, which the players need as well to start.
        from tiltyard.backends.devices import require_device
        from tiltyard.launch.learners import leading, own_thread_counts
        from tiltyard.metrics.reporter import Reporter
        from tiltyard.runtime.coordinator import Coordinator
        from tiltyard.runtime.rehearsal import rehearse
        from tiltyard.runtime.run import Run

        seat, followers = stack.enter_context(leading(group, site.threads, site.local_rank))
        reporter = stack.enter_context(Reporter(timers, options.resume, hooks.listeners))
        require_device(settings.torch_settings)
        with own_thread_counts():
            rehearse(settings, seat.lanes)
        run = Run(
            settings, seed, folder, curriculum, League(seed), reporter, timers, seat, followers
        )
        self.coordinator = Coordinator(run, count, site.node, hooks.should_stop)


def _forget_another_game(status: TrainingStatus, old: RunSettings, new: RunSettings) -> None:
    were, are = old.environment_parameters or {}, new.environment_parameters or {}
    games = {(each.env_settings.env_path, each.env_settings.env_args) for each in (old, new)}
    if were != are or len(games) > 1:
        status.forget_best_rewards()
        status.restart_lessons(name for name in are if are[name] != were.get(name))
        status.write()
