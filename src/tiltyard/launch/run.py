"""A run from its start to its end, through any losses of learners and changes of game."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tiltyard.checkpoints.loading import check_initial_sources
from tiltyard.checkpoints.run_folder import RunFolder, TrainingStatus
from tiltyard.checkpoints.unity_project import require_export_folder
from tiltyard.curriculum import Curriculum
from tiltyard.errors import LearnerLostError, SettingsError
from tiltyard.launch.launcher import Launcher, launched_rank
from tiltyard.launch.libraries import loaded_libraries
from tiltyard.launch.local import LocalLauncher
from tiltyard.launch.pools import PoolFactory, PoolPlan
from tiltyard.launch.signals import StopRequest
from tiltyard.metrics.log_file import LogFile
from tiltyard.metrics.timers import Timers
from tiltyard.metrics.trackers.processes import Senders
from tiltyard.metrics.writers import Summary, Writers
from tiltyard.plugins import require_installed
from tiltyard.runtime.progress import Tracker
from tiltyard.settings.game import seed_of
from tiltyard.settings.load import resumed_settings
from tiltyard.settings.parameters import read_files
from tiltyard.settings.run import CheckpointSettings, RunSettings
from tiltyard.unity.side_channels import ChannelFactory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hooks:
    """What the caller adds to a run."""

    should_stop: Callable[[], bool]
    listeners: Sequence[Callable[[Summary], object]] = ()
    side_channels: ChannelFactory | None = None
    shared_game: PoolFactory | None = None


class Session:
    def __init__(
        self,
        settings: RunSettings,
        folder: RunFolder,
        launcher: Launcher,
        hooks: Hooks,
        played: RunSettings | None,
        tracker: Tracker,
        senders: Senders,
    ) -> None:
        """It takes over the launcher. `played` are the settings of the game before, if any."""
        self._played = played
        self._tracker = tracker
        self._senders = senders
        self.restarts_learners = launcher.restarts_learners
        with ExitStack() as stack:
            stack.callback(launcher.close)
            self._open(settings, folder, launcher, hooks, stack)
            self._stack = stack.pop_all()

    def connect(self) -> None:
        from tiltyard.launch.process_group import limited_threads
        from tiltyard.runtime.coordinator import connect

        with limited_threads():
            connect(self.coordinator, self._collectors)

    def train(self, steps: int | None) -> None:
        from tiltyard.launch.process_group import limited_threads
        from tiltyard.runtime.coordinator import train

        with limited_threads():
            train(self.coordinator, self._collectors, steps)

    def close(self) -> None:
        with self._stack, suppress(LearnerLostError):  # with a share of the replay buffer
            self.coordinator.saving.at_closing()

    def _open(
        self,
        settings: RunSettings,
        folder: RunFolder,
        launcher: Launcher,
        hooks: Hooks,
        stack: ExitStack,
    ) -> None:
        env, options, timers = settings.env_settings, settings.checkpoint_settings, Timers()
        seed = seed_of(env)
        check_initial_sources(settings)
        read_files(settings.environment_parameters)
        require_export_folder(options)
        stack.enter_context(folder)
        stack.enter_context(self._tracker.session())
        if options.resume:
            settings = resumed_settings(settings, logs_differences=not folder.has_begun)
        if not folder.has_begun:
            folder.write_configuration(settings)
        is_in_another_game = self._played is not None and _game(self._played) != _game(settings)
        if self._played and is_in_another_game and folder.may_save:
            _forget_another_game(folder.status, self._played, settings)
        parameters = settings.with_sampler_seeds(seed).environment_parameters or {}
        curriculum = Curriculum(parameters, folder.status.lessons, options.lesson)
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
            measures_game=any(each.is_auto for each in settings.behaviors_by_place.values()),
            shared_game=hooks.shared_game,
        )
        count = launcher.collectors
        plans = [replace(plan, env_ids=plan.env_ids[index::count]) for index in range(count)]
        self._collectors = stack.enter_context(
            closing(launcher.start_collectors(plans, hooks.should_stop))
        )
        group = stack.enter_context(launcher.start_learners(hooks.should_stop))

        # These take seconds to import, which the players need as well to start.
        stack.enter_context(loaded_libraries())
        from tiltyard.launch.process_group import as_chief, limited_threads
        from tiltyard.metrics.reporter import Reporter
        from tiltyard.networks.devices import require_device
        from tiltyard.runtime.behavior import Run
        from tiltyard.runtime.coordinator import Coordinator
        from tiltyard.runtime.placement import warm_up
        from tiltyard.runtime.self_play import League

        rank_context, workers = stack.enter_context(
            as_chief(group, launcher.threads, launcher.local_rank)
        )
        reporter = stack.enter_context(Reporter(timers, hooks.listeners))
        require_device(settings.torch_settings)
        with limited_threads():
            warm_up(settings, rank_context.thread_pool)
        run = Run(
            settings,
            seed,
            folder,
            curriculum,
            League(seed),
            reporter,
            timers,
            rank_context,
            workers,
            is_in_another_game,
        )
        self.coordinator = Coordinator(
            run, count, launcher.node, hooks.should_stop, self._tracker, self._senders.start
        )


def _game(settings: RunSettings) -> object:
    env = settings.env_settings
    return env.env_path, env.env_args, settings.environment_parameters or {}


def _forget_another_game(status: TrainingStatus, old: RunSettings, new: RunSettings) -> None:
    were, are = old.environment_parameters or {}, new.environment_parameters or {}
    status.forget_best_rewards()
    status.restart_lessons(name for name in are if are[name] != were.get(name))


def run_training(settings: RunSettings, log: LogFile | None = None) -> list[Path]:
    """Returns the folders of the runs that trained to their end. `log` may hold earlier lines."""
    finished: list[Path] = []
    with StopRequest() as should_stop:
        if run_if_worker(settings, should_stop):
            return finished
        runs = _runs(settings)
        for number, each in enumerate(runs, 1):
            if len(runs) > 1:
                name = each.checkpoint_settings.run_id
                logger.info("Starting run %d of %d, %s.", number, len(runs), name)
            later = [run.checkpoint_settings for run in runs[number:]]
            with closing(Training(each, Hooks(should_stop), later, log)) as training:
                training.train(None)
            if should_stop():
                break
            if not each.checkpoint_settings.inference:
                finished.append(each.checkpoint_settings.run_folder)
    return finished


def run_if_worker(settings: RunSettings, should_stop: StopRequest) -> bool:
    """For any rank of a launcher but the first, this is the whole run, and returns True."""
    rank = launched_rank(os.environ)
    if rank and settings.checkpoint_settings.num_runs > 1:
        raise SettingsError(
            "--num-runs cannot be used under a launcher. Launch each run by itself."
        )
    if not rank or rank.rank == 0:
        return False
    from tiltyard.launch.torchrun import TorchrunLauncher

    TorchrunLauncher(settings, rank).run_as_worker(should_stop)
    return True


class Training:
    def __init__(
        self,
        settings: RunSettings,
        hooks: Hooks,
        later_runs: Sequence[CheckpointSettings] = (),
        log: LogFile | None = None,
    ) -> None:
        self.settings = settings
        self._writers = Writers(settings.stats_writers)
        self._senders = Senders(settings)
        self._hooks = replace(hooks, listeners=[self._writers.write, *hooks.listeners])
        self._folder = RunFolder(settings.checkpoint_settings, later_runs)
        self._log = log or LogFile()
        self._tracker = Tracker(self._folder, self._log, hooks.should_stop)
        self._session: Session | None = None
        self._has_opened = False
        self._restarts = 0
        self._played: RunSettings | None = None

    @property
    def session(self) -> Session:
        """It is opened when needed, and resumes the run if an earlier one has begun it."""
        if self._session is None:
            settings = self.settings
            if self._folder.has_begun:
                options = settings.checkpoint_settings.replace(
                    resume=True, force=False, lesson=None
                )
                settings = settings.replace(checkpoint_settings=options)
            launcher = _open_launcher(settings, is_restart=self._restarts > 0)
            with self._log:
                self._session = Session(
                    settings,
                    self._folder,
                    launcher,
                    self._hooks,
                    self._played,
                    self._tracker,
                    self._senders,
                )
            if not self._has_opened:
                self._has_opened = True
                self._writers.open(settings.checkpoint_settings.run_folder)
        return self._session

    @property
    def is_open(self) -> bool:
        return self._session is not None

    def connect(self) -> None:
        try:
            with self._log:
                self.session.connect()
        except BaseException as error:
            self.end_session(error)
            raise

    def retune(self, settings: RunSettings) -> None:
        self.settings = settings
        if self._session:
            coordinator = self._session.coordinator
            coordinator.retune(
                settings.replace(checkpoint_settings=coordinator.settings.checkpoint_settings)
            )

    def train(self, steps: int | None) -> None:
        """After a failure the work is saved and the games are closed, but one may train on."""
        while True:
            session = self.session
            try:
                with self._log:
                    return session.train(steps)
            except BaseException as error:
                restarts = isinstance(error, LearnerLostError) and self._may_restart(session)
                self.end_session(error, goes_on=restarts)
                if not restarts:
                    raise
            self._restarts += 1
            with self._log:
                logger.warning(
                    "A learner was lost. Starting them all again from the last checkpoint.",
                    extra={"restarted": "learners"},
                )

    def change_game(self, settings: RunSettings) -> None:
        self.end_session(goes_on=True)
        if self.settings.checkpoint_settings.resume:  # even if this process has played nothing
            self._played = self._played or self.settings
        self.settings = settings

    def end_session(self, failure: BaseException | None = None, goes_on: bool = False) -> None:
        session, self._session = self._session, None
        if session:
            if session.coordinator.trainers:
                self._played = session.coordinator.settings
            self._tracker.failure, self._tracker.goes_on = failure, goes_on
            with self._log:
                session.close()

    def close(self) -> None:
        try:
            self.end_session()
        finally:
            self._writers.close()
            self._senders.close(self._hooks.should_stop)

    def _may_restart(self, session: Session) -> bool:
        is_spent = self._restarts == self.settings.env_settings.max_lifetime_restarts
        return session.restarts_learners and not is_spent and not self._hooks.should_stop()


def with_later_seed(settings: RunSettings, by: int) -> RunSettings:
    env = settings.env_settings
    if env.seed == -1:
        return settings
    return settings.replace(env_settings=env.replace(seed=(env.seed + by) % 2**31))


def _runs(settings: RunSettings) -> list[RunSettings]:
    options = settings.checkpoint_settings
    if options.num_runs == 1:
        return [settings]
    runs, env = options.runs, settings.env_settings
    settings = settings.replace(env_settings=env.replace(seed=seed_of(env)))
    # A resume needs the first run only: the others may not have been reached.
    runs[1:] = [run.replace(resume=run.resume and run.run_folder.is_dir()) for run in runs[1:]]
    for run in runs:
        if run.run_folder.is_dir() and not (run.resume or run.force):
            with RunFolder(run):
                pass  # it refuses a folder that is in use now, instead of hours from now
    # Environment i of a run takes the run's seed plus i.
    return [
        with_later_seed(settings, number * env.environments).replace(checkpoint_settings=run)
        for number, run in enumerate(runs)
    ]


def _open_launcher(settings: RunSettings, is_restart: bool) -> Launcher:
    if rank := launched_rank(os.environ):
        from tiltyard.launch.torchrun import TorchrunLauncher

        return TorchrunLauncher(settings, rank)
    if address := settings.distributed_settings.ray_address:
        require_installed("ray", "ray", "--ray-address")
        from tiltyard.launch.ray import RayLauncher

        return RayLauncher(settings, address, is_restart)
    return LocalLauncher(settings)
