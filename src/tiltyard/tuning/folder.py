"""A study's folder: whether this command may use it, and where its files are."""

import json
import logging
import shutil
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from tiltyard.checkpoints import layout
from tiltyard.errors import CheckpointError
from tiltyard.files import explaining, rename, write_file
from tiltyard.tuning.record import StudyRecord

logger = logging.getLogger(__name__)

BEST = "best.yaml"
TABLE = "trials.csv"
PICTURE = "importance.png"
TRIALS = "trials"
_REPLACED = Path(layout.LOGS, "replaced_study")


class StudyFolder:
    """A context manager that keeps other studies and trainers out."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / layout.LOCK, timeout=0)

    def __enter__(self) -> Self:
        # A study stays one even if a run has got into its folder.
        is_taken = layout.holds_run(self.path) or (self.path / TRIALS).exists()
        if is_taken and not (self.path / layout.STUDY).exists():
            raise CheckpointError(f"{self.path} holds a run, not a study. Choose another --run-id.")
        with explaining("open the study's folder", self.path):
            (self.path / layout.LOGS).mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise CheckpointError(
                    f"Another process is using {self.path}. Stop it first, or choose another "
                    "--run-id."
                ) from None
            except NotImplementedError:
                logger.warning("%s cannot be locked; do not start a second study in it.", self.path)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def read(self) -> StudyRecord:
        path = self.path / layout.STUDY
        if not path.is_file():
            raise CheckpointError(
                f"There is no study to resume in {self.path}. Check --run-id and --results-dir, or "
                "leave out --resume to start a new one."
            )
        with explaining("read", path):
            text = path.read_bytes()
        try:
            return StudyRecord.model_validate(json.loads(text))
        except ValueError:
            raise CheckpointError(
                f"{path} is damaged, or is from a later tiltyard. Restore it or update tiltyard, "
                "or else choose another --run-id."
            ) from None

    def write(self, record: StudyRecord) -> None:
        """The whole file is replaced at once, so a kill leaves the old one or the new one."""
        write_file(self.path / layout.STUDY, record.model_dump_json(indent=1).encode())

    def make_room(self, force: bool) -> None:
        """For a new study. One that is replaced is kept until the next one is."""
        if not (self.path / layout.STUDY).exists():
            return
        try:
            if not self.read().ended:
                return
        except CheckpointError:
            pass  # it may be worth something all the same
        if not force:
            raise CheckpointError(
                f"{self.path} holds an earlier study. Add --resume to continue it, or --force to "
                "replace it, or choose another --run-id."
            )
        kept = self.path / _REPLACED
        with explaining("replace the study in", self.path):
            shutil.rmtree(kept, ignore_errors=True)
            kept.mkdir(exist_ok=True)
            for name in (TRIALS, BEST, TABLE, PICTURE, layout.STUDY):
                if (self.path / name).exists():
                    rename(self.path / name, kept / name)
        logger.info("The earlier study is kept in %s.", kept)

    def run_folder(self, trial: int, rerun: int | None = None) -> Path:
        """The fresh seeds of a trial are named as those of --num-runs are."""
        return self.path / TRIALS / (f"{trial}" if rerun is None else f"{trial}-{rerun}")
