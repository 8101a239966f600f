"""Which files a path to a model stands for."""

import filecmp
import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tiltyard.checkpoints import layout
from tiltyard.checkpoints.checkpoint import find_newest
from tiltyard.checkpoints.loading import read_checkpoint, read_newest
from tiltyard.checkpoints.run_folder import TrainingStatus
from tiltyard.errors import CheckpointError

logger = logging.getLogger(__name__)

_BEST = re.compile(r"-best(-earlier.*)?\Z")
_VARIANT = re.compile(rf"-\d+\Z|{_BEST.pattern}")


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


def models_of_run(run: Path, chosen: Mapping[str, Path] = {}) -> dict[str, Path]:
    """Each behaviour's latest, unless one is `chosen` for it."""
    names = {directory.name for directory in layout.behavior_dirs(run)}
    finals = {file.stem for file in layout.top_models(run) if not _BEST.search(file.stem)}
    originals = {*names, *finals, run.resolve().name}
    names |= {s for s in finals if not _VARIANT.search(s) or _VARIANT.sub("", s) not in originals}
    return {n: model for n in sorted(names) if (model := chosen.get(n) or _latest(run / n))}


class Candidate(NamedTuple):
    file: Path
    step: int | None
    copies: tuple[Path, ...] = ()  # other files with the same content


def candidates_of(run: Path, behavior: str) -> list[Candidate]:
    """The final, the best and the numbered models, as ONNX files where the run has those.

    `behavior` is spelt as in the files' names.
    """
    directory, status = run / behavior, TrainingStatus(run / layout.STATUS)
    status.read(quietly=True)
    best = status.best(unquote(behavior))
    saves = [
        (
            layout.final_model(directory),
            directory / layout.LATEST,
            status.final_step(unquote(behavior)),
        ),
        (layout.best_model(directory), layout.best_model(directory, ".pt"), best and best.step),
    ]
    numbers = (file.stem.removeprefix(f"{behavior}-") for file in directory.glob("*"))
    for number in sorted({int(each) for each in numbers if each.isdecimal()}, reverse=True):
        saves.append(
            (
                layout.numbered(directory, number, ".onnx"),
                layout.numbered(directory, number, ".pt"),
                number,
            )
        )
    candidates: list[Candidate] = []
    for model, checkpoint, step in saves:
        if file := next(filter(Path.is_file, (model, checkpoint)), None):
            for index, known in enumerate(candidates):
                if filecmp.cmp(file, known.file, shallow=False):
                    candidates[index] = Candidate(
                        known.file, known.step or step, (*known.copies, file)
                    )
                    break
            else:
                candidates.append(Candidate(file, step or None))
    return candidates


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
    """The newest whole save. Failing that, any: loading it will tell what is wrong."""
    status = TrainingStatus(directory.parent / layout.STATUS)
    status.read(quietly=True)
    checkpoint, has_skipped, models = None, False, _model_steps(directory, status)
    try:
        # Those of mlagents-learn do not describe their sensors, so there an ONNX file is safer.
        newest = None if status.is_from_ml_agents else read_newest(directory)
        if newest and not newest.is_from_ml_agents and (found := find_newest(directory)):
            checkpoint, step = found[0], newest.step
    except CheckpointError as error:
        logger.warning("%s", error)
        has_skipped = True
    if checkpoint == directory / layout.LATEST:
        return checkpoint
    if checkpoint:  # a later one that is whole was abandoned by going back, and so was its model
        models = {
            model: later
            for model, later in models.items()
            if later and later > step and not _step_in(layout.numbered(directory, later, ".pt"))
        }
    for model in sorted(models, key=lambda m: -math.inf if (s := models[m]) is None else -s):
        if _is_whole(model):
            if checkpoint or has_skipped:
                logger.warning("%s is the newest whole model, so it plays instead.", model)
            return model
        logger.warning("%s is damaged.", model)
        has_skipped = True
    return checkpoint or next(reversed([*models, *layout.checkpoint_files(directory)]), None)


def _step_in(checkpoint: Path) -> int | None:
    with suppress(CheckpointError):  # it is missing or damaged
        return read_checkpoint(checkpoint).step
    return None


def _model_steps(directory: Path, status: TrainingStatus) -> dict[Path, int | None]:
    """The ONNX files, with the final one first. A run that was killed has an old one, or none."""
    steps: dict[Path, int | None] = {}
    if (final := layout.final_model(directory)).is_file():
        steps[final] = status.final_step(unquote(directory.name))
    for file in directory.glob("*.onnx"):
        if (step := file.stem.removeprefix(f"{directory.name}-")).isdecimal():
            steps[file] = int(step)
    return steps


def _is_whole(model: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    with suppress(DecodeError, OSError):
        return bool(onnx.load(model, format="protobuf", load_external_data=False).graph.output)
    return False
