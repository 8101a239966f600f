"""The role that decides what must be decided once, and the one loop of every run."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Protocol

from tiltyard.algorithms.auto import GameFacts
from tiltyard.errors import CheckpointError, LearnerLostError
from tiltyard.metrics import tags
from tiltyard.metrics.console import one_line
from tiltyard.runtime import sizing
from tiltyard.runtime.behavior import BehaviorTrainer, Run, prepare_behavior
from tiltyard.runtime.checkpointing import Checkpointer
from tiltyard.runtime.machine import usable_cores
from tiltyard.runtime.messages import CollectedData, CollectorCommand, CollectorReport
from tiltyard.runtime.monitor import Monitor, Nodes
from tiltyard.runtime.progress import Tracker
from tiltyard.settings.run import RunSettings
from tiltyard.specs import BehaviorKey

logger = logging.getLogger(__name__)

# As mlagents-learn words it, since users' launchers wait for this line.
INTERRUPTED = "Learning was interrupted. Please wait while the graph is generated."
_PATIENCE = 0.2  # seconds between looks at the stop signal


@dataclass
class _CollectorState:
    """What one collector has been told, and what it has told."""

    versions: dict[str, int | None] = field(default_factory=dict)  # None until it is assigned
    lineups: dict[str, int] = field(default_factory=dict)
    agents: dict[str, tuple[int, int]] = field(default_factory=dict)  # and the longest open episode
    owes_parameters: bool = False
    owes_reset: bool = False


class Coordinator:
    def __init__(
        self,
        run: Run,
        collectors: int,
        node: str,
        should_stop: Callable[[], bool],
        tracker: Tracker,
        on_begin: Callable[[], None],
    ) -> None:
        self._run = run
        self.settings = run.settings
        self._collectors = collectors
        self._is_signalled = should_stop
        self._on_begin = on_begin
        self.trainers: dict[str, BehaviorTrainer] = {}
        self._teams: dict[str, set[int]] = {}
        self._states: dict[int, _CollectorState] = {}
        self._crowded: set[str] = set()
        self._has_changed_lesson = False
        self._span: int | None = None
        self._game_steps = 0
        self._game_speed = 0.0
        self._summaries = 0
        self._period = 0
        self.saving = Checkpointer(run, self.trainers.values(), lambda: self.settings)
        self._tracker = tracker
        tracker.follow(run, self.trainers)
        self._nodes = Nodes(node, run.workers)
        self._nodes.ping()
        self._monitor = Monitor(run, collectors, self._nodes)

    @property
    def is_done(self) -> bool:
        finished = [
            trainer.is_finished or trainer.wants_pause for trainer in self.trainers.values()
        ]
        return self._should_stop() or (bool(finished) and all(finished))

    @property
    def lessons(self) -> dict[str, int]:
        return self._run.curriculum.lessons

    @property
    def update_is_due(self) -> bool:
        return any(trainer.update_is_due for trainer in self.trainers.values())

    @property
    def update_may_overlap(self) -> bool:
        """Whether collectors may play on during the updates that are due."""
        return all(c.settings.overlaps for c in self.trainers.values() if c.update_is_due)

    def pause_after(self, steps: int | None) -> None:
        """Be done when every behaviour has made this many more steps. None is no pause."""
        self._span = steps
        for trainer in self.trainers.values():
            trainer.pause_step = None if steps is None else trainer.stats.step + steps

    def retune(self, settings: RunSettings) -> None:
        """They differ from the present ones only in hyperparameters that shape nothing."""
        for name, trainer in self.trainers.items():
            settings = settings.with_behavior(name)
            trainer.retune(settings.for_behavior(name))
        self.settings = settings
        self.saving.write_configuration()

    def reset_games(self) -> None:
        for known in self._states.values():
            known.owes_reset = True

    def absorb(self, report: CollectorReport) -> None:
        started = perf_counter()
        if report.is_first:  # it may replace a collector, and start from the first lesson
            self._states[report.collector] = _CollectorState(
                owes_parameters=self._has_changed_lesson
            )
        known = self._states[report.collector]
        self._nodes.add_report(report)
        self._game_steps += report.game_steps
        self._game_speed = report.game_speed or self._game_speed
        if report.new_behaviors:
            self._add_behaviors(report)
        for key in report.new_behaviors:
            known.versions.setdefault(key.name, None)
        for name, statistic in report.statistics:
            if not self.trainers[name].best.playing:
                self.trainers[name].stats.add_from_game(*statistic)
        for name, collected in report.collected.items():
            known.agents[name] = collected.agents, collected.longest_open_episode
            self._receive(name, collected)
        self._follow_curriculum()
        self._follow_league(report)
        self._run.timers.merge(report.timers, parallel=self._collectors > 1)
        if not report.new_behaviors:
            self._monitor.add_learning(perf_counter() - started)
        self._monitor.add_report(report)
        if report.editor_stopped:
            logger.info(INTERRUPTED)
            self.saving.in_mid_run(final=True)
            for trainer in self.trainers.values():
                trainer.diagnosis.restart()

    def learn(self) -> None:
        """Run the updates and saves that are due."""
        due = [trainer for trainer in self.trainers.values() if trainer.update_is_due]
        if due and not self._should_stop():
            self._follow_summaries()  # before the update moves the weights that earned a best score
            started = perf_counter()
            for trainer in due:
                self.saving.is_updating = True
                trainer.chief.update(trainer.stats.step, self._carry_on)
                self.saving.is_updating = False
                trainer.feed()
            self._follow_curriculum()
            self._monitor.add_learning(perf_counter() - started)
            self._monitor.after_update(self.trainers.values())
        self._nodes.ping()
        self.saving.whatever_is_due()
        self._follow_summaries()
        self._tracker.update()

    def command_for(self, collector: int) -> CollectorCommand:
        known, command = self._states[collector], CollectorCommand(period=self._period)
        for name, version in known.versions.items():
            trainer = self.trainers[name]
            chief, learner = trainer.chief, trainer.chief.learner
            if version is None:
                plan = learner.plan.placement.policy_plan(learner.algorithm.model)
                command.assignments[name] = sizing.assignment(
                    plan, trainer.settings, self._collectors, trainer.is_training
                )
            command.weights[name] = trainer.weights(version)
            opponents = trainer.self_play and trainer.self_play.opponents
            if opponents and known.lineups.get(name) != opponents.lineups:
                command.lineups[name] = {team: p.weights for team, p in opponents.lineup.items()}
                known.lineups[name] = opponents.lineups
            command.quotas[name] = -(-trainer.quota() // self._collectors)
            known.versions[name] = chief.version
            command.max_steps_ahead[name] = sizing.max_steps_ahead(
                trainer.settings, self._collectors, trainer.backlog
            )
        if known.owes_parameters:
            command.parameters = self._run.curriculum.samplers()
        command.reset, known.owes_parameters, known.owes_reset = known.owes_reset, False, False
        return command

    def finish(self, has_failed: bool = False) -> None:
        if self.trainers and (has_failed or self._should_stop()):
            logger.info(INTERRUPTED)
        self.saving.at_the_end()
        for trainer in () if self.saving.is_updating else self.trainers.values():
            trainer.chief.compare_learners()
        if self.trainers and self._span is None:
            self._monitor.suggest_auto()
            for name in sorted(self._run.curriculum.behaviors - self.trainers.keys()):
                logger.warning("A lesson waited for %r, but no such behaviour appeared.", name)

    def _should_stop(self) -> bool:
        return self._is_signalled() or self._nodes.stop_requested

    def _add_behaviors(self, report: CollectorReport) -> None:
        """All are known to be trainable before the run folder changes."""
        run, new_behaviors = replace(self._run, settings=self.settings), report.new_behaviors
        env = run.settings.env_settings
        at_once = min(env.environments, usable_cores()) if env.is_unity else self._collectors
        speed = self._game_speed * at_once
        specs = {
            key.name: spec for key, spec in new_behaviors.items() if key.name not in self.trainers
        }
        machines = self._nodes.with_learners
        prepared = {
            name: prepare_behavior(
                name,
                spec,
                run,
                machines,
                GameFacts(name in report.grouped, spec.has_images_or_goals, speed),
            )
            for name, spec in specs.items()
        }
        is_first = not self.trainers
        run.folder.begin()
        for name, each in prepared.items():
            self.trainers[name] = trainer = BehaviorTrainer(name, each, run)
            self.saving.try_export(trainer)
            trainer.pause_step = None if self._span is None else trainer.stats.step + self._span
            self.settings = self.settings.with_behavior(name, each.written)
        if is_first:  # later ones are listed at the next save
            self.saving.write_configuration()
            if run.is_in_another_game:
                self.saving.write_status()
            self._on_begin()
        for key in new_behaviors:
            self._greet(key)

    def _greet(self, key: BehaviorKey) -> None:
        name = key.name
        teams = self._teams.setdefault(name, set())
        if key.team not in teams:
            logger.info("Connected new brain: %s?team=%d", one_line(name), key.team)
            teams.add(key.team)
            if self_play := self.trainers[name].self_play:
                self._run.league.join(key, self_play.opponents)
            elif len(teams) == 2:
                logger.warning("%r has several teams, which all share one policy.", name)

    def _receive(self, name: str, collected: CollectedData) -> None:
        trainer, stats = self.trainers[name], self.trainers[name].stats
        open_ones = [known.agents.get(name, (0, 0)) for known in self._states.values()]
        stats.agents = sum(agents for agents, _ in open_ones)
        stats.longest_open_episode = max(longest for _, longest in open_ones)
        trainer.diagnosis.count_agents(stats.agents, stats.longest_open_episode)
        if trainer.best.playing:
            if collected.rollout:
                trainer.best.judge(collected.rollout, stats.agents, stats.longest_open_episode)
            if not trainer.best.playing:
                self._period += 1
                trainer.end_judging(self._period)
            return
        if collected.entropy is not None:
            trainer.stats.statistics.add(tags.ENTROPY, collected.entropy)
        if collected.ghosts is not None:
            trainer.receive_ghosts(collected.ghosts)
        if collected.rollout is None:
            return
        trainer.receive(collected.rollout)
        self.saving.has_unsaved_work = True
        if trainer.is_training and name not in self._crowded:
            warning = sizing.crowding(name, stats.agents, trainer.settings)
            if warning:
                self._crowded.add(name)
                logger.warning("%s", warning)

    def _follow_curriculum(self) -> None:
        progress = {name: trainer.progress for name, trainer in self.trainers.items()}
        if change := self._run.curriculum.advance(progress, self._game_steps):
            self._has_changed_lesson = True
            for known in self._states.values():
                known.owes_parameters = True
                known.owes_reset |= change.require_reset
            if change.is_new_lesson:
                self.saving.in_mid_run()
                self._period += 1
                for trainer in self.trainers.values():
                    if trainer.best.playing:
                        trainer.end_judging(self._period)
                    trainer.best.forget()
                    trainer.chief.start_lesson()
                    trainer.start_period(self._period)
                self.saving.write_status()

    def _follow_league(self, report: CollectorReport) -> None:
        league = self._run.league
        league.hear(report.teams, report.game_steps / self.settings.env_settings.environments)
        if league.advance({name: trainer.stats.step for name, trainer in self.trainers.items()}):
            self.reset_games()

    def _carry_on(self) -> bool:
        """Also asked between gradient steps, since one update can take many minutes."""
        self.saving.within_an_update()
        self._tracker.update()
        return not self._should_stop()

    def _follow_summaries(self) -> None:
        summaries = sum(trainer.stats.summaries for trainer in self.trainers.values())
        if summaries > self._summaries:
            self._summaries = summaries
            self.saving.consider_best_models()
            for line in self._nodes.summary():
                logger.info("%s", line)


class CollectorGroup(Protocol):
    """A run's collectors."""

    def receive(self, timeout: float) -> list[CollectorReport]:
        """Return the reports that are ready, at most one from each. Each needs one answer."""

    def send(self, collector: int, command: CollectorCommand) -> None: ...

    def close(self) -> None: ...


def connect(coordinator: Coordinator, collectors: CollectorGroup) -> None:
    """Wait until the game has shown a behaviour."""
    coordinator.pause_after(0)
    _serve(coordinator, collectors)


def train(coordinator: Coordinator, collectors: CollectorGroup, steps: int | None) -> None:
    """Run for so many steps, or to the end. Whatever ends it, the work so far is saved."""
    coordinator.pause_after(steps)
    try:
        _serve(coordinator, collectors)
    except BaseException:
        try:
            coordinator.finish(has_failed=True)
        except CheckpointError as error:  # the first failure is the one to raise
            logger.error("%s", error)
        except LearnerLostError:
            pass  # only its share of a replay buffer is missing from the save
        raise
    coordinator.finish()


def _serve(coordinator: Coordinator, collectors: CollectorGroup) -> None:
    while not coordinator.is_done:
        reports = collectors.receive(0 if coordinator.update_is_due else _PATIENCE)
        for report in reports:
            coordinator.absorb(report)
        waits_for_update = not coordinator.update_may_overlap
        if waits_for_update:
            coordinator.learn()
        for report in reports:
            collectors.send(report.collector, coordinator.command_for(report.collector))
        if not waits_for_update:
            coordinator.learn()
