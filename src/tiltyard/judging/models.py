"""Which files a path to a model stands for."""

import re
from contextlib import suppress
from pathlib import Path

from tiltyard.checkpoints import layout
from tiltyard.checkpoints.seal import read_sealed
from tiltyard.errors import CheckpointError

_VARIANT = re.compile(r"-(\d+|best)\Z")


def find_models(path: Path) -> dict[str, Path]:
    """A file for each behaviour, by the behaviour's name as files spell it."""
    if path.is_file():
        return {_behavior_of(path): path}
    if not path.is_dir():
        raise CheckpointError(
            f"{path} does not exist. Give a run folder, a checkpoint (.pt) or an ONNX file."
        )
    if models := models_of_run(path):
        return models
    if model := _latest(path.resolve()):  # one behaviour's folder
        return {path.resolve().name: model}
    raise CheckpointError(
        f"{path} holds no model. Give the folder of one run that has saved, such as "
        "results/RUN_ID, or a checkpoint (.pt) or an ONNX file."
    )


def models_of_run(run: Path) -> dict[str, Path]:
    """Each behaviour's latest."""
    names = {directory.name for directory in layout.behavior_dirs(run)}
    finals = {file.stem for file in run.glob("*.onnx")}
    originals = {*names, *finals, run.resolve().name}
    names |= {s for s in finals if not _VARIANT.search(s) or _VARIANT.sub("", s) not in originals}
    return {name: model for name in sorted(names) if (model := _latest(run / name))}


def run_around(path: Path) -> Path | None:
    """The run folder that `path` is, or lies in."""
    path = path.resolve()
    places = [path, *path.parents[: 1 if path.is_dir() else 2]]
    return next((run for run in places if (run / layout.CONFIGURATION).is_file()), None)


def by_behavior(models: dict[str, Path], behavior: str) -> Path | None:
    """mlagents-learn does not escape names."""
    return models.get(layout.file_name(behavior)) or models.get(behavior)


def _behavior_of(file: Path) -> str:
    if file.name in (layout.LATEST, layout.PREVIOUS):
        return file.resolve().parent.name
    return file.stem if file.with_suffix("").is_dir() else _VARIANT.sub("", file.stem)


def _latest(directory: Path) -> Path | None:
    """Our checkpoint comes first, since a run that was killed has an older final model, or none.

    One of mlagents-learn does not describe its sensors, so there the ONNX file is safer.
    """
    for checkpoint in (directory / layout.LATEST, directory / layout.PREVIOUS):
        with suppress(CheckpointError):  # it is missing or damaged
            if read_sealed(checkpoint)[1].saved_at:  # which is 0 for mlagents-learn
                return checkpoint
    if layout.final_model(directory).is_file():
        return layout.final_model(directory)
    steps = (file.stem.removeprefix(f"{directory.name}-") for file in directory.glob("*.onnx"))
    last = max((int(step) for step in steps if step.isdecimal()), default=None)
    return None if last is None else layout.numbered(directory, last, ".onnx")
