"""The folder of one run: who may use it, and its files that belong to no behaviour."""

import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from tiltyard.atomic import TEMPORARY_SUFFIX, rename
from tiltyard.checkpoints import layout
from tiltyard.checkpoints.disk import explaining, write_file, write_json
from tiltyard.checkpoints.ml_agents.files import keep_copy
from tiltyard.checkpoints.seal import Seal, seal_if_whole
from tiltyard.checkpoints.status import TrainingStatus
from tiltyard.errors import CheckpointError
from tiltyard.settings.run import CheckpointSettings, RunSettings

logger = logging.getLogger(__name__)


def best_model(directory: Path, suffix: str = ".onnx") -> Path:
    """Beside the final model, unless that would be the final model of another behaviour."""
    namesake = directory.with_name(f"{directory.name}-best")
    return (directory if namesake.is_dir() else directory.parent) / f"{namesake.name}{suffix}"


class RunFolder:
    """A context manager that applies --resume and --force, and keeps other trainers out."""

    def __init__(self, settings: CheckpointSettings) -> None:
        self._settings = settings
        self.path = settings.run_folder
        self.log_dir = self.path / layout.LOGS
        self.status = TrainingStatus(self.path / layout.STATUS)
        self._lock = FileLock(self.path / layout.LOCK, timeout=0, thread_local=False)
        self._behavior_dirs: dict[str, Path] = {}

    def __enter__(self) -> Self:
        with explaining("open the run folder", self.path):
            if self._settings.resume and not self.path.is_dir():
                raise CheckpointError(
                    f"There is no run to resume in {self.path}. Check --run-id and --results-dir, "
                    "or leave out --resume to start a new run."
                )
            self.log_dir.mkdir(parents=True, exist_ok=True)
            self._keep_others_out()
            try:
                if self._settings.resume:
                    self._resume()
                else:
                    self._require_unused()
                self._keep_copy_of_ml_agents_run()
                if not self._settings.resume:
                    self._start_afresh()
                self._clear_temporary_files()
            except BaseException:
                self._lock.release()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def behavior_dir(self, name: str) -> Path:
        """Where a behaviour's files go. The folder is created."""
        if name not in self._behavior_dirs:
            directory = self.path / layout.file_name(name)
            with explaining("create", directory):
                directory.mkdir(exist_ok=True)
                twins = [n for n, d in self._behavior_dirs.items() if directory.samefile(d)]
            if twins:
                raise CheckpointError(
                    f"The behaviours {twins[0]!r} and {name!r} would share the folder {directory} "
                    "on this disk. Change the Behavior Name of one of them."
                )
            self._behavior_dirs[name] = directory
        return self._behavior_dirs[name]

    def saved_lessons(self) -> dict[str, int]:
        """Each parameter's lesson at the last save. Empty in a new run."""
        return self.status.lessons

    def write_configuration(self, settings: RunSettings) -> None:
        text = yaml.safe_dump(settings.as_written(), sort_keys=False)
        write_file(self.path / layout.CONFIGURATION, text.encode())

    def write_timers(self, tree: Mapping[str, Any]) -> None:
        write_json(self.path / layout.TIMERS, tree)

    def _keep_others_out(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise CheckpointError(
                f"Another trainer is using {self.path}. Stop it first, or choose another --run-id."
            ) from None
        except NotImplementedError:
            logger.warning("%s cannot be locked; do not start a second trainer in it.", self.path)

    def _resume(self) -> None:
        self.status.read()
        newest = max(self._latest_seals(), key=lambda seal: seal.saved_at, default=None)
        # The status file rules, since users edit its lessons, unless a kill left it a save behind.
        if newest and newest.saved_at > self.status.saved_at:
            self.status.take_lessons(newest)
        if any(map(layout.checkpoint_files, layout.behavior_dirs(self.path))):
            return
        if any(self.path.glob("*/*.ckpt*")):
            raise CheckpointError(
                f"Cannot resume {self.path}: it has TensorFlow checkpoints, and only PyTorch's "
                ".pt files can be loaded. Start afresh with a new --run-id."
            )
        if layout.saved_files(self.path) or any(self.path.glob("*.onnx")):
            raise CheckpointError(
                f"Cannot resume {self.path}: it has models, but its .pt checkpoints are gone. "
                "Restore them, or start afresh with a new --run-id."
            )
        logger.warning("Nothing was saved in %s, so the run starts from step 0.", self.path)

    def _latest_seals(self) -> list[Seal]:
        """Raises if a checkpoint is from a newer tiltyard."""
        seals = []
        for directory in layout.behavior_dirs(self.path):
            for path in reversed(layout.checkpoint_files(directory)):
                if seal := seal_if_whole(path):
                    seals.append(seal)
                    break
        return seals

    def _require_unused(self) -> None:
        saved = layout.saved_files(self.path)
        # A run that was shared through git often has its model and curves, but no checkpoint.
        is_used = saved or any(self.path.glob("*.onnx")) or (self.path / layout.STATUS).exists()
        if is_used and not self._settings.force:
            raise CheckpointError(
                f"{self.path} holds an earlier run. Add --resume to continue it, or --force to "
                "replace it, or choose another --run-id."
            )

    def _keep_copy_of_ml_agents_run(self) -> None:
        status = TrainingStatus(self.path / layout.STATUS)
        status.read(quietly=True)
        keep_copy(self.path, status.is_from_ml_agents)

    def _start_afresh(self) -> None:
        if self._settings.inference:
            return  # it saves nothing, so the earlier run stays the one to resume
        if saved := layout.saved_files(self.path):
            self._set_aside(saved)
        (self.path / layout.STATUS).unlink(missing_ok=True)

    def _set_aside(self, saved: list[Path]) -> None:
        """Out of a resume's sight, yet not lost to a --force that was typed from habit."""
        aside = self.path / layout.REPLACED
        if aside.exists():
            shutil.rmtree(aside)
        records = [self.path / n for n in (layout.STATUS, layout.TIMERS, layout.CONFIGURATION)]
        best = [best_model(d, s) for d in layout.behavior_dirs(self.path) for s in (".onnx", ".pt")]
        for path in [*filter(Path.exists, [*records, *best]), *saved]:
            target = aside / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            rename(path, target)
        logger.info("Moved the earlier run to %s, where it stays until the next --force.", aside)

    def _clear_temporary_files(self) -> None:
        for directory in [self.path, self.log_dir, *layout.behavior_dirs(self.path)]:
            if (directory / layout.LOCK).exists() and directory != self.path:
                continue  # another run, with an id such as this/one
            for path in directory.glob(f"*{TEMPORARY_SUFFIX}"):
                with suppress(OSError):
                    path.unlink()
