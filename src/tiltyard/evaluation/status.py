"""What state runs are in, from their folders alone. Nothing here writes, or imports torch."""

import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from tiltyard.checkpoints import layout
from tiltyard.checkpoints.checkpoint import find_newest
from tiltyard.checkpoints.owner import Owner
from tiltyard.checkpoints.progress import (
    BehaviorRecord,
    Best,
    Ending,
    LessonRecord,
    RunRecord,
    read_record,
)
from tiltyard.checkpoints.run_folder import TrainingStatus
from tiltyard.errors import CheckpointError, SettingsError
from tiltyard.evaluation.runs import saved_settings
from tiltyard.metrics import tags
from tiltyard.metrics.console import one_line
from tiltyard.settings.run import RunSettings

logger = logging.getLogger(__name__)

_LONGEST_SILENCE = 120.0  # seconds, of a trainer whose process cannot be seen from here
_LONGEST_PAUSE = 60.0  # seconds without a step, after which it no longer counts as training


class State(StrEnum):
    TRAINING = "training"
    WAITING = "waiting"  # for the game to connect
    IDLE = "idle"  # no steps come
    INFERENCE = "inference"
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"
    KILLED = "killed"
    UNKNOWN = "unknown"


_ALIVE = (State.TRAINING, State.WAITING, State.IDLE, State.INFERENCE)


@dataclass(frozen=True)
class RunStatus:
    path: Path
    state: State
    record: RunRecord

    @property
    def is_alive(self) -> bool | None:
        return None if self.state is State.UNKNOWN else self.state in _ALIVE


def find_runs(path: Path) -> list[Path]:
    """`path` if it is a run, and all the runs below it."""
    runs = []
    for folder, folders, files in os.walk(path):
        if layout.LOGS in folders or layout.CONFIGURATION in files:
            runs.append(Path(folder))
        folders[:] = sorted(name for name in folders if name != layout.LOGS)
    return runs


def status_of(run: Path) -> RunStatus:
    # In this order: a trainer writes its ending first, and gives the folder up afterwards.
    owner = Owner.of(run)
    is_alive = owner.is_alive if owner else False
    status, record = TrainingStatus(run / layout.STATUS), None
    try:
        status.read(quietly=True)
        record = read_record(run / layout.PROGRESS)
    except CheckpointError as error:
        logger.warning("%s Its curves are used instead.", error)
    is_owners = bool(owner and record and (record.updated_at or 0) >= owner.opened_at)
    if record is None or (status.is_from_ml_agents and not is_owners):
        record = _record_from_curves(run, status)
    if owner and is_alive is not False:
        heard_at = max(owner.opened_at, record.updated_at or 0)
        if is_alive or time.time() - heard_at < _LONGEST_SILENCE:
            state = _state_of_living(owner, record, is_owners)
        else:
            state = State.UNKNOWN
    elif record.ending:
        state = State(record.ending)
    else:
        state = State.KILLED if record.started_at or owner else State.UNKNOWN
    if state is not State.TRAINING:
        for behavior in record.behaviors.values():
            behavior.steps_per_second = None
    return RunStatus(run, state, record)


def _state_of_living(owner: Owner, record: RunRecord, is_owners: bool) -> State:
    if owner.inference:
        return State.INFERENCE
    if not is_owners:
        return State.WAITING
    if record.ending:
        return State(record.ending)
    is_idle = time.time() - (record.stepped_at or 0) > _LONGEST_PAUSE
    return State.IDLE if is_idle else State.TRAINING


def _record_from_curves(run: Path, status: TrainingStatus) -> RunRecord:
    """mlagents-learn and our first release keep no record, so this is as old as a summary."""
    settings, record, has_ended = None, RunRecord(), True
    with suppress(SettingsError):
        settings = saved_settings(run)
    files = []
    for directory in layout.behavior_dirs(run):
        if own := [*layout.event_files(directory), *layout.checkpoint_files(directory)]:
            files += own
            behavior = _behavior_from_curves(directory, status, settings)
            record.behaviors[one_line(directory.name)] = behavior
            # Only the last save of a run notes a final checkpoint.
            has_ended &= (status.final_step(directory.name) or -1) >= behavior.step
    with suppress(OSError):  # a living trainer prunes its checkpoints
        record.updated_at = max((file.stat().st_mtime for file in files), default=None)
    behaviors = record.behaviors.values()
    if behaviors and all(each.max_steps and each.step >= each.max_steps for each in behaviors):
        record.ending, record.reason = Ending.FINISHED, "It reached max_steps."
    elif behaviors and has_ended:
        record.ending, record.reason = Ending.STOPPED, "It ended before max_steps."
    parameters = (settings.environment_parameters if settings else None) or {}
    for name, number in status.lessons.items():
        lessons = parameters[name].curriculum if name in parameters else ()
        if len(lessons) != 1:
            title = one_line(lessons[number].name) if number < len(lessons) else None
            record.lessons[one_line(name)] = LessonRecord(
                number=number, name=title, lessons=len(lessons) or None
            )
    return record


def _behavior_from_curves(
    directory: Path, status: TrainingStatus, settings: RunSettings | None
) -> BehaviorRecord:
    from tiltyard.evaluation.curves import read_curves  # TensorBoard is slow to import

    name, points = directory.name, {}
    for subject, curve in read_curves(directory).items():
        points[subject.tag] = dict(zip(map(int, curve.steps), curve.values.tolist(), strict=True))
    of_group, ratings = points.get(tags.GROUP_CUMULATIVE_REWARD, {}), points.get(tags.ELO, {})
    own = points.get(tags.CUMULATIVE_REWARD, {})
    rewards = {step: reward + of_group.get(step, 0) for step, reward in own.items()}
    numbers = (file.stem.rpartition("-")[2] for file in layout.checkpoint_files(directory))
    saved = [int(number) for number in numbers if number.isdecimal()]
    if not (saved or rewards):  # only then, since a checkpoint may be large
        with suppress(CheckpointError):
            saved = [found[1].step] if (found := find_newest(directory)) else []
    record = BehaviorRecord(
        step=max([status.final_step(name) or 0, *saved, *rewards]),
        reward=next(reversed(rewards.values()), None),
        reward_step=max(rewards, default=None),
        elo=next(reversed(ratings.values()), None),
        history=list((ratings or rewards).items()),
    )
    if record.elo is None or status.final_step(name) == record.step:
        record.elo = status.elo(name) or record.elo
    with suppress(SettingsError):
        record.max_steps = settings.for_behavior(name).max_steps if settings else None
    if (model := layout.final_model(directory)).exists():
        record.model = one_line(model.name)
    if (best := status.best(name)) and (model := layout.best_model(directory)).exists():
        path = one_line(model.relative_to(directory.parent).as_posix())
        record.best = Best(score=best.reward, step=best.step or None, model=path)
    elif scores := (rewards if record.elo is None else ratings):
        step = max(scores, key=scores.__getitem__)
        record.best = Best(score=scores[step], step=step)
    return record
