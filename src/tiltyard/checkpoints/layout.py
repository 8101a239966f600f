"""The names of the files in a run folder, and which of its files are the run's own."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from tiltyard.files import TEMPORARY_SUFFIX
from tiltyard.settings.run import CONFIGURATION as CONFIGURATION
from tiltyard.settings.run import WINDOWS_DEVICE

LOGS = "run_logs"
STATUS = Path(LOGS, "training_status.json")
TIMERS = Path(LOGS, "timers.json")
PROGRESS = Path(LOGS, "progress.json")
LOG = Path(LOGS, "train.log")
LOCK = Path(LOGS, "trainer.lock")
OWNER = Path(LOGS, "trainer.pid")  # like the lock, it belongs to a process and not to a run
TRACKERS = Path(LOGS, "trackers")
REPLACED = Path(LOGS, "replaced_run")
REPLACING = Path(LOGS, "replacing")
EARLIER_CONFIGURATION = Path(LOGS, "configuration-earlier.yaml")
STUDY = "study.json"  # in the folder of `tiltyard tune`, which is no run
INFERENCE = "inference"  # under the logs and under each behaviour

LATEST = "checkpoint.pt"
PREVIOUS = "checkpoint.previous.pt"
NEXT = "checkpoint.next.pt"  # stands in while checkpoint.pt cannot be written
BEST = "checkpoint.best.pt"
REPLAY = "last_replay_buffer.npz"
STATS = "stats.csv"
EVENTS = "events.out.tfevents."
HIDDEN_EVENTS = "events.out.replaced."  # TensorBoard draws any file with "tfevents" in its name

# What macOS, Unity and Windows put beside a file.
_COMPANION = re.compile(r"\A\._|\.meta\Z|Zone\.Identifier\Z")
_EARLIER = re.compile(r"-earlier(-\d+)?\Z")

_ILLEGAL = re.compile(
    rf"""[<>:"/\\|?*\x00-\x1f\x7f-\x9f\ud800-\udfff]
    | [. ]\Z  # Windows drops these, and ".." leads out
    | \.(?=onnx\Z)  # the name of another behaviour's model
    | %(?=[0-9a-f]{{2}})  # so that no two names are escaped alike
    | \A(?={WINDOWS_DEVICE}).
    | \A(?=(run_logs|configuration\.yaml)\Z).
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LONGEST_NAME = 80  # bytes; it stands twice in a path, and Windows allows 260 characters in all


def file_name(behavior: str) -> str:
    """A behaviour's name as one path component that is legal on every system."""
    name = _ILLEGAL.sub(lambda found: "".join(f"%{b:02X}" for b in _utf8(found[0])), behavior)
    if 0 < len(name.encode()) <= _LONGEST_NAME:
        return name
    digest = hashlib.sha256(_utf8(behavior)).hexdigest()[:12]
    return f"{name.encode()[: _LONGEST_NAME - 13].decode(errors='ignore')}~{digest}"


def numbered(directory: Path, step: int, suffix: str) -> Path:
    return directory / f"{directory.name}-{step}{suffix}"


def final_model(directory: Path) -> Path:
    return directory.with_name(f"{directory.name}.onnx")


def best_model(directory: Path, suffix: str = ".onnx") -> Path:
    """Beside the final model, unless that would be the final model of another behaviour."""
    namesake = directory.with_name(f"{directory.name}-best")
    return (directory if namesake.is_dir() else directory.parent) / f"{namesake.name}{suffix}"


def behavior_dirs(run: Path) -> list[Path]:
    return sorted(path for path in run.glob("*") if path.is_dir() and path.name != LOGS)


def trained_dir(run: Path, behavior: str) -> Path:
    """Where its checkpoints are. mlagents-learn does not escape a name as we do."""
    ours = run / file_name(behavior)
    if checkpoint_files(ours):
        return ours
    return next((each for each in behavior_dirs(run) if each.name == behavior), ours)


def checkpoint_files(directory: Path) -> list[Path]:
    """Those that a resume may load, with checkpoint.pt last."""
    named = (directory / name for name in (PREVIOUS, NEXT, LATEST))
    return _files([*_numbered_files(directory, ".pt"), *named])


def event_files(directory: Path, prefix: str = EVENTS) -> list[Path]:
    others = (".pt", ".onnx", TEMPORARY_SUFFIX)  # a behaviour may be named like an event file
    return _files(
        path for path in sorted(directory.glob(f"{prefix}*")) if path.suffix not in others
    )


def top_models(run: Path) -> list[Path]:
    """The ONNX files directly in a run folder, but for those that were kept from earlier."""
    return _files(path for path in sorted(run.glob("*.onnx")) if not _EARLIER.search(path.stem))


def saved_files(run: Path) -> list[Path]:
    """What training has saved in a run folder, by us or by mlagents-learn."""
    return [path for directory in behavior_dirs(run) for path in files_of_behavior(directory)]


def files_of_behavior(directory: Path) -> list[Path]:
    """Its models, checkpoints and replay buffer, in its folder and beside it."""
    return _files(
        [
            *_numbered_files(directory, ".onnx"),
            final_model(directory),
            *(best_model(directory, suffix) for suffix in (".onnx", ".pt")),
            *(directory / name for name in (BEST, REPLAY)),
            *checkpoint_files(directory),
        ]
    )


def record_files(run: Path) -> list[Path]:
    """The settings, statistics, status and log that go with the saved files."""
    files = [run / name for name in (CONFIGURATION, STATUS, TIMERS, PROGRESS, LOG)]
    files += (run / LOGS).glob(f"{EARLIER_CONFIGURATION.stem}*.yaml")
    files += (run / TRACKERS).glob("*.json")
    for behavior in behavior_dirs(run):
        for directory in (behavior, behavior / INFERENCE):
            files += [directory / STATS, *event_files(directory)]
    return _files(files)


def holds_run(run: Path) -> bool:
    """A run that was shared through git often has its model and curves, but no checkpoint."""
    return bool(saved_files(run) or top_models(run)) or (run / STATUS).exists()


def _files(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path.is_file() and not _COMPANION.search(path.name)]


def _numbered_files(directory: Path, suffix: str) -> list[Path]:
    pattern = re.compile(rf"{re.escape(directory.name)}-\d+{re.escape(suffix)}")
    return sorted(path for path in directory.glob(f"*{suffix}") if pattern.fullmatch(path.name))


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
