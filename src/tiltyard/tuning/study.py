"""The loop of a study: which run starts next, and what becomes of each result."""

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic

from tiltyard.checkpoints import layout
from tiltyard.errors import SettingsError, TrainingError
from tiltyard.launch.shared_game import GameAddress, SharedGame
from tiltyard.metrics.console import Progress, ProgressBoard
from tiltyard.metrics.display import Display
from tiltyard.plugins import require_installed
from tiltyard.runtime.machine import usable_cores
from tiltyard.settings.behavior import TUNING, BehaviorSettings
from tiltyard.settings.run import RunSettings
from tiltyard.settings.section import local_path
from tiltyard.tuning import report, search
from tiltyard.tuning.folder import StudyFolder
from tiltyard.tuning.plan import require_behavior
from tiltyard.tuning.record import LEADERS, State, StudyRecord, Trial
from tiltyard.tuning.space import space_for, value_of
from tiltyard.tuning.trial import Connected, Job, Message, Outcome, Report
from tiltyard.tuning.workers import LocalWorker, Worker

logger = logging.getLogger(__name__)

_PATIENCE = 0.2  # seconds between looks at the stop signal
_MOST_SETUP_FAILURES = 3  # in a row
_SUMMARIES = 20  # at least, so that a short trial has a curve
_WHOLE_STUDY = "Study"


def run_study(
    folder: StudyFolder, record: StudyRecord, jobs: int | None, should_stop: Callable[[], bool]
) -> None:
    """To its end or until it is stopped. The record is saved after every change."""
    settings = record.settings
    env, most = settings.env_settings, max(record.trials_wanted, LEADERS * record.reruns_wanted)
    with ExitStack() as stack:
        workers: Sequence[Worker]
        address = None
        if ray_address := settings.distributed_settings.ray_address:
            require_installed("ray", "ray", "--ray-address")
            from tiltyard.tuning.ray import ray_workers

            workers = stack.enter_context(ray_workers(settings, ray_address, jobs, most))
        else:
            if env.uses_editor or env.attach:
                if (jobs or 1) > 1:
                    logger.warning("--jobs is ignored: the trials take turns in the one game.")
                jobs, logs = 1, folder.path / layout.LOGS
                game = SharedGame(env, settings.engine_settings, record.seed, logs)
                address = stack.enter_context(closing(game)).address
            count = min(jobs or 1, most)
            workers = [stack.enter_context(closing(LocalWorker())) for _ in range(count)]
        board = ProgressBoard()
        display = Display(board, "Run")
        stack.callback(display.stop)
        display.start()
        _Study(folder, record, workers, address, board).run(should_stop)


@dataclass
class _Run:
    """A trial, or one of its fresh seeds."""

    trial: Trial
    rerun: int | None = None
    may_be_pruned: bool = False
    is_pruned: bool = False
    started: float = field(default_factory=monotonic)

    @property
    def name(self) -> str:
        seed = "" if self.rerun is None else f", fresh seed {self.rerun + 1}"
        return f"Trial {self.trial.number}{seed}"


class _Study:
    def __init__(
        self,
        folder: StudyFolder,
        record: StudyRecord,
        workers: Sequence[Worker],
        shared_game: GameAddress | None,
        board: ProgressBoard,
    ) -> None:
        self._folder = folder
        self._record = record
        self._workers = workers
        self._shared_game = shared_game
        self._board = board
        self._running: dict[Worker, _Run] = {}
        self._inbox: SimpleQueue[tuple[Worker, Message]] = SimpleQueue()
        self._is_exhausted = False
        self._blameless: list[_Run] = []  # the latest runs, if the setup made them all fail

    def run(self, should_stop: Callable[[], bool]) -> None:
        self._folder.write(self._record)
        self._fill_workers()
        while self._running and not should_stop():
            with suppress(Empty):
                worker, message = self._inbox.get(timeout=_PATIENCE)
                if not should_stop():  # a signal may have ended the worker too
                    self._hear(worker, message)

    def _fill_workers(self) -> None:
        for worker in self._workers:
            while worker not in self._running and (run := self._next_run()):
                try:
                    job = self._job_for(run)
                except SettingsError as error:  # its values do not go together
                    self._end(run, Outcome(failure=str(error)))
                    continue
                self._folder.write(self._record)
                self._running[worker], run.may_be_pruned = run, job.may_be_pruned
                worker.start(job, partial(self._deliver, worker))
                is_search = run.rerun is None
                logger.info("%s starts%s.", run.name, report.in_words(run.trial) * is_search)

    def _deliver(self, worker: Worker, message: Message) -> None:
        self._inbox.put((worker, message))

    def _next_run(self) -> _Run | None:
        record = self._record
        # The first trial finds out the behaviours, and under self-play it becomes the opponent.
        lacks_opponent = record.plays_matches and self._opponent(None) is None
        if self._running and (not record.space or lacks_opponent):
            return None
        taken = {(run.trial.number, run.rerun) for run in self._running.values()}
        for trial in record.trials:
            if trial.state is State.OPEN and (trial.number, None) not in taken:
                trial.curve = {}
                return _Run(trial)
        if len(record.trials) < record.trials_wanted and not self._is_exhausted:
            if (values := search.suggest(record) if record.trials else {}) is not None:
                record.trials.append(Trial(number=len(record.trials), values=values))
                return _Run(record.trials[-1])
            self._is_exhausted = True
            logger.info("Every combination of values has been tried.")
        if len(record.ended) < len(record.trials):
            return None
        return next(
            (run for run in self._reruns() if (run.trial.number, run.rerun) not in taken), None
        )

    def _reruns(self) -> Iterator[_Run]:
        record = self._record
        for rerun in range(record.reruns_wanted):
            for trial in record.leaders:
                if rerun not in trial.reruns:
                    # A weak first trial loses to every leader, and would not tell them apart.
                    if record.rerun_opponent is None:
                        record.rerun_opponent = record.leaders[0].number
                    yield _Run(trial, rerun)

    def _opponent(self, rerun: int | None) -> Path | None:
        record = self._record
        if record.opponent:
            return Path(record.opponent)
        number = record.search_opponent if rerun is None else record.rerun_opponent
        has_one = record.plays_matches and number is not None
        return self._folder.run_folder(number or 0).absolute() if has_one else None

    def _job_for(self, run: _Run) -> Job:
        record, path = self._record, self._folder.run_folder(run.trial.number, run.rerun)
        settings = record.settings_of(run.trial)
        shutil.rmtree(path, ignore_errors=True)  # of an attempt that was cut short
        # All trials of the search meet the same luck. Environment i takes the seed plus i.
        later = 0 if run.rerun is None else (run.rerun + 1) * settings.env_settings.environments
        settings = _for_trial(settings, path, (record.seed + later) % 2**31)
        opponent = self._opponent(run.rerun)
        is_open_to_pruning = run.rerun is None and run.trial.number > 0 and record.prunes
        return Job(
            settings,
            cores=max(usable_cores() // len(self._workers), 1) if self._workers[1:] else None,
            behavior=record.behavior,
            opponent=opponent,
            games=record.games,
            may_be_pruned=is_open_to_pruning and (opponent is not None or not record.plays_matches),
            shared_game=self._shared_game,
        )

    def _hear(self, worker: Worker, message: Message) -> None:
        run, record = self._running[worker], self._record
        if isinstance(message, Progress):
            self._show(run, message)
        elif isinstance(message, Report):
            if run.rerun is None:
                run.trial.curve[message.tenth] = message.score
                run.is_pruned = run.may_be_pruned and search.should_prune(record, run.trial)
            worker.answer(not run.is_pruned)
        elif isinstance(message, logging.LogRecord):
            if run.trial.number == 0 and run.rerun is None:  # the others would only repeat them
                logging.getLogger(message.name).handle(message)
        elif isinstance(message, Connected):
            if not record.space:
                self._choose_space(message)
                self._fill_workers()
        else:
            del self._running[worker]
            self._board.behaviors.pop(run.name, None)
            self._end(run, message)
            self._fill_workers()

    def _choose_space(self, game: Connected) -> None:
        record = self._record
        if record.behavior:
            require_behavior(record.behavior, game.behaviors, "the game")
        settings = record.settings
        for name, trained in game.behaviors.items():
            own = settings.for_behavior(name)
            chosen = {key: getattr(trained, key) for key in TUNING if own.is_auto}
            settings = settings.with_behavior(name, own.replace(**chosen))
        space = space_for(settings, [record.behavior] if record.behavior else list(game.behaviors))
        record.behaviors = {name: settings.as_given()["behaviors"][name] for name in game.behaviors}
        record.space, record.plays_matches = space, game.plays_matches
        record.trials[0].values = {each.name: value_of(settings, each.name) for each in space}
        self._folder.write(record)
        logger.info("%s", report.space_in_words(space))

    def _end(self, run: _Run, outcome: Outcome) -> None:
        record, trial = self._record, run.trial
        self._blameless = [*self._blameless, run] if outcome.blames_setup else []
        if outcome.failure and not record.space:
            raise TrainingError(f"Your own config could not be trained. {outcome.failure}")
        if len(self._blameless) == _MOST_SETUP_FAILURES:
            self._reopen(self._blameless)
            raise TrainingError(
                f"{_MOST_SETUP_FAILURES} runs in a row failed for a reason other than their "
                f"values. Mend it, and add --resume. The last said: {outcome.failure}"
            )
        if run.rerun is not None:
            trial.reruns[run.rerun] = outcome.score
        else:
            trial.score, trial.failure = outcome.score, outcome.failure
            trial.seconds = monotonic() - run.started
            ending = State.PRUNED if run.is_pruned else State.FINISHED
            trial.state = State.FAILED if outcome.failure else ending
            if trial.state is State.FINISHED and record.search_opponent is None:
                record.search_opponent = trial.number
        self._folder.write(record)
        if outcome.score is None:
            logger.warning("%s failed, and is passed over. %s", run.name, outcome.failure)
        else:
            logger.info("%s", report.ending(record, run.name, outcome.score, run.is_pruned))
        report.write_best(self._folder, record)

    def _reopen(self, runs: Sequence[_Run]) -> None:
        for run in runs:
            if run.rerun is None:
                run.trial.state, run.trial.failure = State.OPEN, None
            else:
                run.trial.reruns.pop(run.rerun, None)
        self._folder.write(self._record)

    def _show(self, run: _Run, progress: Progress) -> None:
        record, rows = self._record, self._board.behaviors
        rows.setdefault(_WHOLE_STUDY, Progress(0, 1))
        rows[run.name] = progress
        ended = len(record.ended) + sum(len(trial.reruns) for trial in record.leaders)
        runs = record.trials_wanted + min(LEADERS, record.trials_wanted) * record.reruns_wanted
        steps = sum(row.step for name, row in rows.items() if name != _WHOLE_STUDY)
        best = record.best.score if record.best else None
        rows[_WHOLE_STUDY] = Progress(
            ended * progress.max_steps + steps, runs * progress.max_steps, best and best.value
        )


def _for_trial(settings: RunSettings, path: Path, seed: int) -> RunSettings:
    options, env = settings.checkpoint_settings, settings.env_settings
    source = options.initialize_from
    options = options.replace(
        results_dir=str(path.parent),
        run_id=path.name,
        force=True,
        initialize_from=source
        and str((local_path(options.results_dir) / local_path(source)).absolute()),
    )
    if env.uses_editor or env.attach:
        env = env.replace(num_collectors=1)

    def shortened(behavior: BehaviorSettings) -> BehaviorSettings:
        """With stop_at_reward, all good trials would end on the same score."""
        summary_freq = min(behavior.summary_freq, max(behavior.max_steps // _SUMMARIES, 1))
        return behavior.replace(stop_at_reward=None, keep_checkpoints=1, summary_freq=summary_freq)

    return settings.replace(
        behaviors={name: shortened(each) for name, each in settings.behaviors.items()},
        default_settings=settings.default_settings and shortened(settings.default_settings),
        checkpoint_settings=options,
        env_settings=env.replace(seed=seed),
        distributed_settings=settings.distributed_settings.replace(ray_address=None),
    )
