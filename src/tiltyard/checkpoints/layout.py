"""The names of the files in a run folder."""

import hashlib
import re
from pathlib import Path

CONFIGURATION = "configuration.yaml"
LOGS = "run_logs"
STATUS = Path(LOGS, "training_status.json")
TIMERS = Path(LOGS, "timers.json")
LOCK = Path(LOGS, "trainer.lock")
REPLACED = Path(LOGS, "replaced_run")

LATEST = "checkpoint.pt"
PREVIOUS = "checkpoint.previous.pt"
REPLAY = "last_replay_buffer.npz"

_ILLEGAL = re.compile(
    r"""[<>:"/\\|?*\x00-\x1f\x7f-\x9f\ud800-\udfff]
    | [. ]\Z  # Windows drops these, and ".." leads out
    | \.(?=onnx\Z)  # the name of another behaviour's model
    | %(?=[0-9a-f]{2})  # so that no two names are escaped alike
    | \A(?=(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³])\ *(\.|\Z)).  # devices on Windows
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


def behavior_dirs(run: Path) -> list[Path]:
    return sorted(path for path in run.glob("*") if path.is_dir() and path.name != LOGS)


def trained_dir(run: Path, behavior: str) -> Path:
    """Where its checkpoints are. mlagents-learn does not escape a name as we do."""
    ours = run / file_name(behavior)
    if checkpoint_files(ours):
        return ours
    return next((each for each in behavior_dirs(run) if each.name == behavior), ours)


def checkpoint_files(directory: Path) -> list[Path]:
    """Those that exist, with checkpoint.pt last."""
    files = [*_numbered_files(directory, ".pt"), directory / PREVIOUS, directory / LATEST]
    return [path for path in files if path.is_file()]


def saved_files(run: Path) -> list[Path]:
    """What training has left in a run folder, by us or by mlagents-learn. Logs do not count."""
    files = []
    for directory in behavior_dirs(run):
        files += [
            *_numbered_files(directory, ".onnx"),
            final_model(directory),
            directory / REPLAY,
            *checkpoint_files(directory),
        ]
    return [path for path in files if path.is_file()]


def _numbered_files(directory: Path, suffix: str) -> list[Path]:
    pattern = re.compile(rf"{re.escape(directory.name)}-\d+{re.escape(suffix)}")
    return sorted(path for path in directory.glob(f"*{suffix}") if pattern.fullmatch(path.name))


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
