"""A run folder: whether this command may use it, and every write to it."""

import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml
from filelock import FileLock, Timeout

from tiltyard.checkpoints import layout, owner, replacement
from tiltyard.checkpoints.checkpoint import Checkpoint, Footer, encode, find_newest, footer_if_whole
from tiltyard.checkpoints.replacement import keep_copy
from tiltyard.checkpoints.replay import is_replay_of, read_replay, write_replay
from tiltyard.errors import CheckpointError
from tiltyard.experience.rollout import Rollout
from tiltyard.files import (
    TEMPORARY_SUFFIX,
    attempt_each,
    explaining,
    keep_unreadable,
    unused,
    write_file,
    write_json,
)
from tiltyard.settings.run import CheckpointSettings, RunSettings
from tiltyard.settings.section import composed
from tiltyard.version import __version__

logger = logging.getLogger(__name__)

Entry = dict[str, Any]


class Score(NamedTuple):
    """Of a best model."""

    reward: float
    step: int
    episodes: int  # that the reward is the mean of


class RunFolder:
    """A context manager that keeps other trainers out. An earlier run is left alone until `begin`.

    Entering it again after `begin` resumes the run.
    """

    def __init__(
        self, settings: CheckpointSettings, siblings: Iterable[CheckpointSettings] = ()
    ) -> None:
        """`siblings` are the later runs of --num-runs, which --force replaces with this one."""
        self._siblings = tuple(siblings)
        settings.require_usable_run_id()
        self.path = settings.run_folder
        self.may_save = not settings.inference
        self.has_begun = self.has_replaced = False
        self.status = TrainingStatus(self.path / layout.STATUS)
        self._settings = settings
        self._lock = FileLock(self.path / layout.LOCK, timeout=0, thread_local=False)
        self._holds_earlier_run = False
        self._written: set[Path] = set()  # by `write_keeping_earlier`
        self._behavior_dirs: dict[str, dict[str, Path]] = defaultdict(dict)  # by folded name

    def __enter__(self) -> Self:
        with explaining("open the run folder", self.path):
            for run in (self._settings, *self._siblings):
                _require_no_study(run)
            if self._settings.resume and not self.path.is_dir():
                raise CheckpointError(
                    f"There is no run to resume in {self.path}. Check --run-id and --results-dir, "
                    "or leave out --resume to start a new run."
                )
            (self.path / layout.LOGS).mkdir(parents=True, exist_ok=True)
            self._keep_others_out()
            try:
                owner.claim(self.path, inference=not self.may_save)
                self._open()
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        owner.give_up(self.path)
        self._lock.release()

    @property
    def resumes(self) -> bool:
        return self._settings.resume or self.has_begun

    @property
    def may_record(self) -> bool:
        """Whether this command may write in `log_dir` yet."""
        return self.has_begun or not self._holds_earlier_run

    @property
    def log_dir(self) -> Path:
        return self._own_or_apart(self.path / layout.LOGS)

    def statistics_dir(self, behavior: str) -> Path:
        return self._own_or_apart(self.behavior_dir(behavior))

    def behavior_dir(self, name: str) -> Path:
        """Where a behaviour's files go. The folder is created."""
        alike = self._behavior_dirs[composed(name).casefold()]
        if name not in alike:
            directory = self.path / layout.file_name(name)
            with explaining("create", directory):
                directory.mkdir(exist_ok=True)
                twins = [other for other in alike if directory.samefile(alike[other])]
            if twins:
                raise CheckpointError(
                    f"The behaviours {twins[0]!r} and {name!r} would share the folder {directory} "
                    "on this disk. Change the Behavior Name of one of them."
                )
            if self.may_save:
                _require_room_for_names(directory)
            alike[name] = directory
        return alike[name]

    def begin(self) -> None:
        """The game has connected, and can be trained. Only now is an earlier run replaced."""
        if self.may_save and not self.has_begun:
            if self._settings.resume:
                replacement.show_curves(self.path)
            elif self._holds_earlier_run:
                replacement.replace_run(self.path)
                self.has_replaced = True
            # Or a later --resume would pass their old runs off as new seeds.
            for sibling in self._siblings:
                if sibling.force and sibling.run_folder.is_dir():
                    with RunFolder(sibling) as folder:
                        folder.begin()
        self.has_begun = True

    def write_configuration(self, settings: RunSettings) -> None:
        if self._holds_earlier_run and not (self.may_save and self.has_begun):
            return
        text = yaml.safe_dump(settings.as_saved(), sort_keys=False)
        earlier = self.path / layout.EARLIER_CONFIGURATION
        self.write_keeping_earlier(self.path / layout.CONFIGURATION, text.encode(), earlier)

    def write_status_and_timers(self, timers: Mapping[str, Any]) -> None:
        writes = [partial(write_json, self.log_dir / layout.TIMERS.name, timers)]
        attempt_each(
            [self.status.write, *writes] if self.may_save and self.status.saved_at else writes
        )

    def write_keeping_earlier(self, path: Path, data: bytes, earlier: Path | None = None) -> None:
        """What was there before this command is first copied to NAME-earlier, or to `earlier`."""
        with explaining("read", path):
            old = path.read_bytes() if path.exists() else None
        if old == data:
            return
        if old is not None and path not in self._written:
            kept = unused(earlier or path.with_stem(f"{path.stem}-earlier"))
            write_file(kept, old)
            logger.info("The earlier %s is kept as %s.", path.name, kept)
        self._written.add(path)
        write_file(path, data)

    def _own_or_apart(self, directory: Path) -> Path:
        """Inference must not add to the records of a training."""
        is_apart = self._holds_earlier_run and not self.may_save
        return directory / layout.INFERENCE if is_apart else directory

    def _keep_others_out(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise CheckpointError(
                f"Another trainer is using {self.path}. Stop it first, or choose another --run-id."
            ) from None
        except NotImplementedError:
            logger.warning("%s cannot be locked; do not start a second trainer in it.", self.path)

    def _open(self) -> None:
        replacement.undo_unfinished_replacement(self.path)
        if not self.has_begun:
            self._holds_earlier_run = layout.holds_run(self.path)
        if self._settings.resume or (self.has_begun and self.may_save):
            self._resume()
        elif self._holds_earlier_run and not self._settings.force:
            raise CheckpointError(
                f"{self.path} holds an earlier run. Add --resume to continue it, or --force to "
                "replace it, or choose another --run-id."
            )
        self.log_dir.mkdir(exist_ok=True)
        if self.may_save or not self._holds_earlier_run:
            theirs = TrainingStatus(self.path / layout.STATUS)
            theirs.read(quietly=True)
            keep_copy(self.path, theirs.is_from_ml_agents)
            self._clear_temporary_files()

    def _resume(self) -> None:
        self.status.read()
        footers = [found[1] for d in layout.behavior_dirs(self.path) if (found := find_newest(d))]
        newest = max(footers, key=lambda footer: footer.saved_at, default=None)
        # The status file rules, since users edit its lessons, unless a kill left it a save behind.
        if newest and newest.saved_at > self.status.saved_at:
            self.status.take_lessons(newest)
        if self.has_begun or any(map(layout.checkpoint_files, layout.behavior_dirs(self.path))):
            return
        if any(self.path.glob("*/*.ckpt*")):
            raise CheckpointError(
                f"Cannot resume {self.path}: it has TensorFlow checkpoints, and only PyTorch's "
                ".pt files can be loaded. Start afresh with a new --run-id."
            )
        if layout.saved_files(self.path) or layout.top_models(self.path):
            raise CheckpointError(
                f"Cannot resume {self.path}: it has models, but its .pt checkpoints are gone. "
                "Restore them, or start afresh with a new --run-id."
            )
        logger.warning("Nothing was saved in %s, so the run starts from step 0.", self.path)

    def _clear_temporary_files(self) -> None:
        for directory in [self.path, self.path / layout.LOGS, *layout.behavior_dirs(self.path)]:
            if (directory / layout.LOCK).exists() and directory != self.path:
                continue  # another run, with an id such as this/one
            for path in directory.glob(f"*{TEMPORARY_SUFFIX}"):
                with suppress(OSError):
                    path.unlink()


def _require_no_study(run: CheckpointSettings) -> None:
    """A run that shares its folder with one already can still be resumed."""
    path = run.run_folder
    if (path / layout.STUDY).exists() and not (run.resume and layout.holds_run(path)):
        raise CheckpointError(
            f"{path} holds a study of `tiltyard tune`, which not even --force replaces with a run. "
            "Choose another --run-id, or continue the study with `tiltyard tune --resume`."
        )


def _require_room_for_names(directory: Path) -> None:
    """Windows limits a path to 260 characters, which would otherwise show at the first save."""
    names = (layout.numbered(directory, 10**9, ".onnx").name, layout.REPLAY)
    probe = directory / (max(names, key=len) + TEMPORARY_SUFFIX)
    try:
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise CheckpointError(
            f"Cannot save in {directory}: {error.strerror}. Check the folder's permissions. Its "
            f"files' paths would have up to {len(str(probe.absolute()))} characters; if that is "
            "above 259 on Windows, shorten --results-dir, --run-id or the Behavior Name."
        ) from error


class CheckpointStore:
    """A save tries every file, and then raises a CheckpointError for those that failed.

    It notes itself in the folder's status, which the caller writes afterwards. A `model` is None
    for an actor that has no ONNX form.
    """

    def __init__(self, folder: RunFolder, behavior: str, keep: int) -> None:
        self._folder = folder
        self._status = folder.status
        self.directory = folder.behavior_dir(behavior)
        self._behavior = behavior
        self._keep = keep
        self._is_new = not layout.checkpoint_files(self.directory)
        self.replay_is_unreadable = False

    def save(
        self,
        checkpoint: Checkpoint,
        model: bytes | None = None,
        reward: float | None = None,
        *,
        is_due: bool = False,
        final: bool = False,
        goes_on: bool = False,
    ) -> None:
        """Write checkpoint.pt. One that `is_due` by checkpoint_interval or is `final` also gets a
        numbered pair. A final one of a run that `goes_on` takes no other pair's place."""
        if reward is None:  # no episode has ended since a resume
            reward = self._status.reward_at(self._behavior, checkpoint.step)
        is_kept = self._keep_previous()
        data, footer = encode(checkpoint)  # only now, so that the two are never in memory together
        keep = self._keep + (self._keep > 0 and final and goes_on and not is_due)
        writes: list[Callable[[], None]] = [partial(self._save_latest, data, footer, is_kept)]
        if is_due or final:
            writes.append(partial(self._save_pair, footer.step, data, model, reward, keep, is_due))
        if final:
            writes.append(partial(self._save_final, footer.step, model, reward))
        if checkpoint.elo is not None:
            self._status.set_elo(self._behavior, checkpoint.elo)
        attempt_each(writes)

    def save_best(self, checkpoint: Checkpoint, model: bytes | None, score: Score) -> Path:
        """Its checkpoint is kept too, so that it can play again after a resume."""
        data, _ = encode(checkpoint)
        path = layout.best_model(self.directory, ".pt" if model is None else ".onnx")
        self._folder.write_keeping_earlier(path, model or data)
        self.note_best(score)
        write_file(self.directory / layout.BEST, data)
        return path

    def note_best(self, score: Score | None) -> None:
        self._status.set_best(self._behavior, score)

    def best(self) -> Score | None:
        """None also if the best model was deleted."""
        paths = (layout.best_model(self.directory, suffix) for suffix in (".onnx", ".pt"))
        return self._status.best(self._behavior) if any(map(Path.exists, paths)) else None

    def save_replay(self, rollouts: Iterable[Rollout], lessons: Mapping[str, int]) -> None:
        if self.replay_is_unreadable:
            keep_unreadable(self.directory / layout.REPLAY)
            self.replay_is_unreadable = False
        write_replay(self.directory / layout.REPLAY, rollouts, lessons)

    def replay_is_of(self, lessons: Mapping[str, int]) -> bool:
        return is_replay_of(self.directory / layout.REPLAY, lessons)

    def load_replay(self) -> Iterator[Rollout]:
        """As much as can be read: training can always collect more."""
        try:
            yield from read_replay(self.directory / layout.REPLAY)
        except CheckpointError as error:
            logger.warning("%s The rest of it is left out.", error)
            self.replay_is_unreadable = True

    def _keep_previous(self) -> bool:
        """False if checkpoint.pt must stay, as it may be a file that we cannot read."""
        latest = self.directory / layout.LATEST
        try:
            if not (latest.exists() and footer_if_whole(latest)):
                keep_unreadable(latest)
                return True
        except CheckpointError:
            return False
        try:
            # A copy, not a rename, so that checkpoint.pt exists at every moment.
            with explaining("read", latest):
                write_file(self.directory / layout.PREVIOUS, latest.read_bytes())
        except CheckpointError as error:
            logger.warning("%s", error)
        return True

    def _save_latest(self, data: bytes, footer: Footer, may_replace: bool) -> None:
        latest, stand_in = self.directory / layout.LATEST, self.directory / layout.NEXT
        try:
            if not may_replace:
                raise CheckpointError(f"Cannot read {latest}. Close any program that has it open.")
            write_file(latest, data)
        except CheckpointError as error:
            write_file(stand_in, data)
            logger.warning("%s Saved %s instead, which --resume finds.", error, stand_in.name)
        else:
            with suppress(OSError):  # it is the older of the two, so it would be passed over
                stand_in.unlink()
        self._status.take_lessons(footer)

    def _save_pair(
        self,
        step: int,
        data: bytes,
        model: bytes | None,
        reward: float | None,
        keep: int,
        is_due: bool,
    ) -> None:
        state = layout.numbered(self.directory, step, ".pt")
        files = {state: data} | ({} if model is None else {state.with_suffix(".onnx"): model})
        *_, shown = files
        listed = entry(step, shown, state, reward)
        try:
            attempt_each(partial(write_file, *file) for file in files.items())
        except CheckpointError:  # half a pair takes no whole one's place, and is the first to go
            if any(map(Path.exists, files)):
                self._status.list_checkpoint(self._behavior, listed, keep=0, is_due=False)
            raise
        logger.info("%s %s", "Saved" if model is None else "Exported", shown)
        for old_step in self._status.list_checkpoint(self._behavior, listed, keep, is_due):
            self._delete_pair(old_step)

    def _save_final(self, step: int, model: bytes | None, reward: float | None) -> None:
        final = layout.final_model(self.directory)
        state = layout.numbered(self.directory, step, ".pt")
        if model is None:
            with explaining("delete", final):
                if not self._is_new:  # a copy from before a resume would pass for this one
                    final.unlink(missing_ok=True)
        else:
            # With no checkpoint behind it, a model of this name would be lost for good.
            (self._folder.write_keeping_earlier if self._is_new else write_file)(final, model)
            logger.info("Copied %s to %s.", state.with_suffix(".onnx"), final)
        listed = entry(step, state if model is None else final, state, reward)
        self._status.set_final(self._behavior, listed)

    def _delete_pair(self, step: int) -> None:
        # By step, never by the listed paths, which may lead into the run that this is a copy of.
        for suffix in (".pt", ".onnx"):
            path = layout.numbered(self.directory, step, suffix)
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                logger.warning("Cannot delete the old checkpoint %s: %s.", path, error.strerror)


def entry(step: int, model: Path, state: Path, reward: float | None) -> Entry:
    return {
        "steps": step,
        "file_path": str(model),
        "reward": float(reward) if reward is not None and math.isfinite(reward) else None,
        "creation_time": time.time(),
        "auxillary_file_paths": [str(state)],  # spelt as ML-Agents does
    }


class TrainingStatus:
    """Behaviours, parameters and `metadata` share the top level, and may share a name."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._sections: dict[str, dict[str, Any]] = {}
        self._is_unreadable = False

    def read(self, quietly: bool = False) -> None:
        if not self._path.exists():
            return
        with explaining("read", self._path):
            data = self._path.read_bytes()
        try:
            sections = json.loads(data)
            for section in sections.values():
                numbers = [listed["steps"] for listed in section.get("checkpoints", [])]
                numbers.append(section.get("lesson_num", 0))
                if not all(isinstance(number, int) and number >= 0 for number in numbers):
                    raise ValueError("steps and lesson_num must be whole numbers from 0")
            float(sections.get("metadata", {}).get("saved_at", 0))
        except (ValueError, AttributeError, KeyError, TypeError, RecursionError) as error:
            logger.log(
                logging.DEBUG if quietly else logging.WARNING,
                "%s is damaged (%s). Lessons come from the checkpoints instead, and the numbered "
                "checkpoints saved so far will not be pruned.",
                self._path,
                error,
            )
            self._is_unreadable = True
        else:
            self._sections = sections

    def write(self) -> None:
        if self._is_unreadable:
            keep_unreadable(self._path)
            self._is_unreadable = False
        self._section("metadata").update(stats_format_version="0.3.0", tiltyard_version=__version__)
        write_json(self._path, self._sections)

    @property
    def is_from_ml_agents(self) -> bool:
        """Whether that trainer wrote it last."""
        metadata = self._sections.get("metadata", {})
        return "mlagents_version" in metadata and "tiltyard_version" not in metadata

    @property
    def saved_at(self) -> float:
        """The time of the checkpoint that the lessons came with."""
        return float(self._sections.get("metadata", {}).get("saved_at", 0))

    @property
    def lessons(self) -> dict[str, int]:
        sections = self._sections.items()
        return {name: keys["lesson_num"] for name, keys in sections if "lesson_num" in keys}

    def take_lessons(self, footer: Footer) -> None:
        self._section("metadata")["saved_at"] = footer.saved_at
        for parameter, lesson in footer.lessons.items():
            self._section(parameter)["lesson_num"] = lesson

    def list_checkpoint(self, behavior: str, new: Entry, keep: int, is_due: bool) -> list[int]:
        """Return the steps of those that drop off the list. With `keep` at 0, none do.

        Those that were saved at a stop go before those that were due by checkpoint_interval.
        """
        section = self._section(behavior)
        same = [old for old in section.get("checkpoints", []) if old["steps"] == new["steps"]]
        entries = [old for old in section.get("checkpoints", []) if old not in same]
        if not is_due and all(old.get("at_stop") for old in same):
            new = new | {"at_stop": True}
        in_order = sorted(entries, key=lambda old: not old.get("at_stop"))
        dropped = in_order[: max(len(entries) + 1 - keep, 0)] if keep > 0 else []
        section["checkpoints"] = [*(old for old in entries if old not in dropped), new]
        return [old["steps"] for old in dropped]

    def reward_at(self, behavior: str, step: int) -> float | None:
        listed = self._sections.get(behavior, {}).get("checkpoints", [])
        reward = next((each.get("reward") for each in listed if each["steps"] == step), None)
        return reward if isinstance(reward, float) else None

    def final_step(self, behavior: str) -> int | None:
        final = self._sections.get(behavior, {}).get("final_checkpoint")
        step = final.get("steps") if isinstance(final, dict) else None
        return step if isinstance(step, int) else None

    def set_final(self, behavior: str, final: Entry) -> None:
        self._section(behavior)["final_checkpoint"] = final

    def elo(self, behavior: str) -> float | None:
        return self._number(behavior, "elo")

    def set_elo(self, behavior: str, elo: float) -> None:
        self._section(behavior)["elo"] = float(elo)

    def best_reward(self, behavior: str) -> float | None:
        return self._number(behavior, "best_reward")

    def best(self, behavior: str) -> Score | None:
        reward, step, episodes = (self._number(behavior, f"best_{key}") for key in Score._fields)
        return None if reward is None else Score(reward, int(step or 0), int(episodes or 0))

    def set_best(self, behavior: str, score: Score | None) -> None:
        values = score._asdict() if score else {"reward": None}
        self._section(behavior).update({f"best_{key}": value for key, value in values.items()})

    def forget_best_rewards(self) -> None:
        """The game has changed, so later scores do not compare with them."""
        for section in self._sections.values():
            if "best_reward" in section:
                section["best_reward"] = None

    def restart_lessons(self, parameters: Iterable[str]) -> None:
        for parameter in parameters:
            self._section(parameter)["lesson_num"] = 0

    def _number(self, behavior: str, key: str) -> float | None:
        value = self._sections.get(behavior, {}).get(key)
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None

    def _section(self, name: str) -> dict[str, Any]:
        return self._sections.setdefault(name, {})
